"""A natural language inference model, which says whether one sentence follows from another."""

import json
from collections.abc import Sequence

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from envs.core.errors import UserError
from rewards.entailment import RELATIONS, Relation

_MAX_TOKENS, _PAIRS_A_PASS = 256, 16


class Entailment:
    def __init__(self, folder: str, device: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
        self._model = AutoModelForSequenceClassification.from_pretrained(folder, dtype="float32").to(device).eval()
        self._labels = [label.lower() for _, label in sorted(self._model.config.id2label.items())]
        if sorted(self._labels) != sorted(RELATIONS):
            raise UserError(
                f"env.scorers.entailment.model: {folder} is no model of entailment. Its labels must be "
                f"{', '.join(RELATIONS)}."
            )

    def __call__(self, texts: Sequence[str]) -> list[Relation]:
        """Return the relation of each premise and hypothesis, which come as a JSON list."""
        found: dict[str, Relation] = {}
        by_length = sorted(texts, key=len)  # Padding costs as much as text.
        for start in range(0, len(texts), _PAIRS_A_PASS):
            batch = by_length[start : start + _PAIRS_A_PASS]
            premises, hypotheses = map(list, zip(*map(json.loads, batch), strict=True))
            tokens = self._tokenizer(
                premises, hypotheses, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
            )
            best = self._model(**tokens.to(self._model.device)).logits.argmax(-1).tolist()
            found |= {text: self._labels[index] for text, index in zip(batch, best, strict=True)}
        return [found[text] for text in texts]
