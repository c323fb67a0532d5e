"""What a builder hands to the writer."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from envs.core import Case, Message

FORMAT_VERSION = 1
"""Of the parquet files and the manifest. It stands in the manifest and in every row's `extra_info`."""


@dataclass(frozen=True)
class Turn:
    """A message of an SFT dialogue. The loss falls on the replies that are marked `train`."""

    role: Literal["system", "user", "assistant"]
    content: str
    train: bool = False


@dataclass(frozen=True)
class Example:
    case: Case
    prompt: list[Message]
    dialogues: list[list[Turn]]
    """The demonstrations for SFT."""
    split: str | None = None
    """Set where the source decides it."""


@dataclass
class Dataset:
    source: str
    ability: str
    credit: str
    files: list[Path] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """What the builder left out or changed, by reason."""
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """For the console."""
