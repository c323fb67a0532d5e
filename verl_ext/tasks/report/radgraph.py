"""Extract a report's entities with the `radgraph` package."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from envs.report import settings
from rewards.reports.reading import Entity, Reading, Status
from verl_ext.compat import transformers_patches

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


class RadGraph:
    def __init__(self, chosen: settings.RadGraph, device: torch.device) -> None:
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
