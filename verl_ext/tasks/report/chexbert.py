"""Label a report's pathologies with CheXbert, which is BERT with a linear head for each pathology."""

from collections.abc import Sequence

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from envs.report import settings
from rewards.reports.reading import NO_FINDING, PATHOLOGIES, Reading, Status

_MAX_PIECES = 512
_CLASSES: tuple[Status | None, ...] = (None, "present", "absent", "uncertain")


class CheXbert(torch.nn.Module):
    def __init__(self, chosen: settings.CheXbert, device: torch.device) -> None:
        super().__init__()
        self._tokenizer = AutoTokenizer.from_pretrained(chosen.bert)
        self.bert = BertModel(BertConfig.from_pretrained(chosen.bert))
        self.linear_heads = torch.nn.ModuleList(
            torch.nn.Linear(self.bert.config.hidden_size, 2 if name == NO_FINDING else len(_CLASSES))
            for name in PATHOLOGIES
        )
        stored = torch.load(chosen.weights, map_location="cpu", weights_only=True)["model_state_dict"]
        weights = {name.removeprefix("module."): tensor for name, tensor in stored.items()}
        weights.pop("bert.embeddings.position_ids", None)  # Some releases of transformers saved this constant.
        self.load_state_dict(weights, strict=True)
        self.to(device).eval()

    def read(self, texts: Sequence[str]) -> list[Reading]:
        batch = self._tokenizer(list(texts), padding=True, truncation=True, max_length=_MAX_PIECES, return_tensors="pt")
        first = self.bert(**batch.to(self.bert.device)).last_hidden_state[:, 0]
        rows = torch.stack([head(first).argmax(-1) for head in self.linear_heads], dim=1).tolist()
        labelled = (zip(PATHOLOGIES, map(_CLASSES.__getitem__, row), strict=True) for row in rows)
        return [Reading(labels={name: status for name, status in each if status}) for each in labelled]
