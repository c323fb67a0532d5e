"""Choosing the episodes that a page shows, and putting each in the form in which it is drawn."""

import json
import random
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Levenshtein

from verl_ext.reporting.page.pictures import Thumbnails

MAX_CHARACTERS = 6000
_MAX_MESSAGES, _MAX_BOXES = 100, 100
_DRAWN = ("original_note", "injector_note", "predicted_boxes", "true_boxes", "report", "bleu_counts")
_OWN = ("case", "patient", "rollout", "status", "stop", "error", "reward", "metrics", "chats", "step", "round", "split")


class Index:
    """Where each episode's line begins, by its kind: its split or strategy, and how it ended."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("q"))

    def __len__(self) -> int:
        return sum(map(len, self._offsets.values()))

    def add(self, line: Mapping[str, Any], offset: int) -> None:
        self._offsets[str(line.get("split") or line.get("strategy")), line["stop"]].append(offset)

    def drawn(self, count: int) -> list[int]:
        """From each kind in turn, so that a rare ending can be found."""
        rng = random.Random(0)
        kinds = [rng.sample(offsets, min(count, len(offsets))) for offsets in self._offsets.values()]
        return [offset for turn in zip_longest(*kinds) for offset in turn if offset is not None][:count]


def sample(file: Path, index: Index, count: int, budget: int, thumbnails: Thumbnails) -> list[dict[str, Any]]:
    """At most `count`, in the file's order, which with their images take about `budget` bytes at most."""
    views, size = {}, 0
    with file.open("rb") as stream:
        for offset in index.drawn(count):
            stream.seek(offset)
            view = _view(json.loads(stream.readline()), thumbnails)
            size += len(text := json.dumps(view)) + 5 * sum(map(text.count, "<>&"))
            if size + thumbnails.size > budget:
                break
            views[offset] = view
    return [views[offset] for offset in sorted(views)]


def _view(line: Mapping[str, Any], thumbnails: Thumbnails) -> dict[str, Any]:
    view = {name: line.get(name) for name in ("case", "step", "stop", "status", "reward", "metrics")}
    view |= {"split": line.get("split") or line.get("strategy"), "error": _short(line.get("error") or "")}
    view["chats"] = [
        {name: chat[name] for name in ("role", "kind", "rewards")}
        | {"turns": [[turn["role"], _short(turn["content"])] for turn in chat["turns"][:_MAX_MESSAGES]]}
        for chat in line["chats"]
        if any(turn["role"] == "assistant" for turn in chat["turns"])
    ]
    if any(turn.get("images") for chat in line["chats"] for turn in chat["turns"]):
        view["images"] = thumbnails.of(line)
    if isinstance(line.get("original_note"), str) and isinstance(line.get("injector_note"), str):
        view["diff"] = list(_diff(_short(line["original_note"]).split(), _short(line["injector_note"]).split()))
    if _are_boxes(line.get("predicted_boxes")) and _are_boxes(line.get("true_boxes")):
        view["boxes"] = {"predicted": line["predicted_boxes"][:_MAX_BOXES], "true": line["true_boxes"]}
    hidden = [*_OWN, *_DRAWN]
    if isinstance(line.get("report"), str) and isinstance(line.get("reference"), str):
        view["reports"] = [_short(line["report"]), _short(line["reference"])]
        hidden.append("reference")
    view["fields"] = {
        name: _short(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in line.items()
        if name not in hidden and value is not None
    }
    return view


def _are_boxes(value: Any) -> bool:
    """A user's task may log anything under these names."""
    return isinstance(value, list) and all(isinstance(box, list) and len(box) == 4 for box in value)


def _diff(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    for change in Levenshtein.opcodes(old, new):
        before, after = old[change.src_start : change.src_end], new[change.dest_start : change.dest_end]
        parts = [("span", before)] if change.tag == "equal" else [("del", before), ("ins", after)]
        yield from ((tag, " ".join(words)) for tag, words in parts if words)


def _short(text: str) -> str:
    left_out = len(text) - MAX_CHARACTERS
    return text if left_out <= 0 else f"{text[:MAX_CHARACTERS]} [and {left_out} more characters]"
