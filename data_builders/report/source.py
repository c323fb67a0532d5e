"""Define the studies that every source of reports returns."""

import re
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from data_builders.reader import as_label
from data_builders.spool import Spool
from envs.core.errors import UserError

_VIEWS = {"frontal": {"frontal", "pa", "ap"}, "lateral": {"lateral", "lat", "ll", "rl"}}


class View(NamedTuple):
    path: Path
    kind: str
    """The kind is frontal, lateral, the source's name for another view, or empty if the source does not say."""


@dataclass(slots=True)
class Study:
    place: str
    name: str
    patient: str
    findings: str
    impression: str
    indication: str = ""
    split: str | None = None
    thinking: str = ""
    views: list[View] = field(default_factory=list)
    problem: str = ""
    """If this is not empty, it says why the study is a bad row."""

    def __post_init__(self) -> None:
        for part in ("findings", "impression", "indication", "thinking"):
            setattr(self, part, _tidy(getattr(self, part)))


@dataclass
class Source:
    name: str
    credit: str
    files: list[Path]
    studies: list[Study] | Spool[Study]
    findings_only: bool = False
    """This is true if the source's layout has no impressions at all."""


def _tidy(text: str) -> str:
    """Return a section on one line, or an empty text if it holds only redactions."""
    return " ".join(text.split()) if any(map(str.isalpha, re.sub("XXXX|^nan$", "", text))) else ""


def view_named(text: str) -> str:
    words = re.findall("[a-z]+", as_label(text).casefold())
    return next((kind for kind, names in _VIEWS.items() if names.intersection(words)), text)


def merged(studies: Iterable[Study]) -> Spool[Study]:
    """Merge the rows of single images into one study per name. The report may be in each of its rows, or in one."""
    rows, last_row = Spool[Study](), dict[str, int]()
    for number, study in enumerate(studies):
        rows.append(study)
        last_row[study.name] = number
    whole, waiting = Spool[Study](), OrderedDict[str, Study]()
    for number, study in enumerate(rows):
        first = waiting.setdefault(study.name, study)
        for part in ("patient", "split", "findings", "impression", "indication", "thinking"):
            if (ours := getattr(study, part)) and getattr(first, part) and ours != getattr(first, part):
                raise UserError(f"{study.place}: the study {study.name} has another {part} in {first.place}.")
            setattr(first, part, ours or getattr(first, part))
        first.views = list(dict.fromkeys(first.views + study.views))
        while waiting and last_row[next(iter(waiting))] <= number:
            whole.append(waiting.popitem(last=False)[1])
    return whole
