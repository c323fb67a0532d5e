"""The frozen models that read a chest X-ray report."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers import AutoTokenizer, BertConfig, BertModel

from envs.report import env
from rewards.reports.reading import NO_FINDING, PATHOLOGIES, Entity, Reading, Status
from verl_ext.compat import transformers_patches
from verl_ext.models.checks import as_user_error

_MAX_PIECES = 512
_CLASSES: tuple[Status | None, ...] = (None, "present", "absent", "uncertain")

_TOKENS_AT_ONCE = 400
"""A longer text is read in pieces. RadGraph scores every pair of spans, so its memory grows quadratically."""
_TOKEN = re.compile(r"\w+|[^\w\s]+")
_STATUSES: dict[str, Status] = {
    "definitely present": "present",
    "definitely absent": "absent",
    "uncertain": "uncertain",
}
_FIRST_MODELS_LABELS = {
    "ANAT-DP": "Anatomy::definitely present",
    "OBS-DP": "Observation::definitely present",
    "OBS-DA": "Observation::definitely absent",
    "OBS-U": "Observation::uncertain",
}


def load(name: str, chosen: Any, device: str) -> Callable[[Sequence[str]], list[Reading]]:
    with as_user_error(f"Point env.scorers.{name}.weights at a whole copy. {chosen.weights} will not load"):
        model = (RadGraph if name == "radgraph" else CheXbert)(chosen, torch.device(device))
        model.read(["There is no pleural effusion."])  # One can load, and then fail.
    return model.read


class CheXbert(torch.nn.Module):
    """A labeller of a report's pathologies: BERT, with a linear head for each pathology."""

    def __init__(self, chosen: env.CheXbert, device: torch.device) -> None:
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


class RadGraph:
    """An extractor of a report's entities, by the `radgraph` package."""

    def __init__(self, chosen: env.RadGraph, device: torch.device) -> None:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            import radgraph

            transformers_patches.mend_radgraph_tokenizer()
            cuda = -1 if device.type == "cpu" else device.index
            self._model = radgraph.RadGraph(model_type=chosen.model_type, cuda=cuda, model_cache_dir=chosen.weights)
        self._tokenizer = transformers_patches.radgraph_tokenizer(self._model)

    def read(self, texts: Sequence[str]) -> list[Reading]:
        return [Reading(tuple(each for piece in _pieces(text) for each in self._entities(piece))) for text in texts]

    def _entities(self, text: str) -> list[Entity]:
        """Return one text's entities. In a batch the package drops a text that it cannot read, shifting the rest."""
        # It takes a backslash and an n for white space, and fails on a text that leaves no word piece.
        if not self._tokenizer.tokenize(re.sub(r"\\(?:n|f|u2122)", " ", text)):
            return []
        with warnings.catch_warnings(action="ignore"):
            return entities_of(self._model([text])["0"])


def entities_of(annotation: Mapping[str, Any]) -> list[Entity]:
    listed, found = annotation["entities"], []
    for each in listed.values():
        kind, _, status = _FIRST_MODELS_LABELS.get(each["label"], each["label"]).rpartition("::")
        relations = tuple((relation, listed[target]["tokens"]) for relation, target in each["relations"])
        found.append(Entity(each["tokens"], kind.lower(), _STATUSES[status], relations))
    return found


def _pieces(text: str) -> Iterator[str]:
    """Split a long text into pieces. Each ends at a full stop, if its second half has one."""
    tokens, first = list(_TOKEN.finditer(text)), 0
    while len(tokens) - first > _TOKENS_AT_ONCE:
        last = first + _TOKENS_AT_ONCE - 1
        last = next((at for at in range(last, last - _TOKENS_AT_ONCE // 2, -1) if tokens[at][0] == "."), last)
        yield text[tokens[first].start() : tokens[last].end()]
        first = last + 1
    yield text[tokens[first].start() :] if tokens else ""
