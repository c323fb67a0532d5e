"""What a builder hands to the writer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from data_builders.splits import StatedSplit
from data_builders.spool import Spool
from envs.core import Case, Message

if TYPE_CHECKING:
    from data_builders.images.store import ImageStore

FORMAT_VERSION = 1
"""Of the parquet files and the manifest. It stands in the manifest and in every row's `extra_info`."""


@dataclass(frozen=True)
class Turn:
    """A message of an SFT dialogue. The loss falls on the replies that are marked `train`."""

    role: Literal["system", "user", "assistant"]
    content: str
    train: bool = False
    images: tuple[Any, ...] = ()
    """Each a `Picture`, in a dialogue that was read from a file."""


def dialogue_of(prompt: Sequence[Message], reply: str) -> list[Turn]:
    return [*(Turn(message.role, message.content) for message in prompt), Turn("assistant", reply, train=True)]


@dataclass(frozen=True)
class Example:
    case: Case
    prompt: list[Message]
    dialogues: list[list[Turn]]
    """The demonstrations for SFT."""
    split: str | None = None
    """Set where the source decides it."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Its own `data_source` and `ability`, in a data set that joins several."""
    info: Mapping[str, str] = field(default_factory=dict)
    """More for `extra_info`."""
    file_suffix: str = ""
    """For a file beside its split's own."""
    fields: Mapping[str, Any] | None = None
    """What `reward_model` holds, if not the case's fields as they are."""
    text: str = ""
    """What should not stand in two splits."""


@dataclass
class Dataset:
    source: str
    ability: str
    credit: str
    files: list[Path] = field(default_factory=list)
    examples: list[Example] | Spool[Example] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """What the builder left out or changed, by reason."""
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """For the console."""
    reward_style: str = "rule"
    image_store: "ImageStore | None" = None
    teaches_from_case: bool = False
    """Whether SFT rows hold their case too, because the reply to teach depends on the model."""
    stated: Spool[StatedSplit] = field(default_factory=Spool)
    """The splits that a user's table gives. Its val and test are kept, and one that it lacks is drawn from train."""

    def state_split(self, place: str, patient: str, split: str | None) -> None:
        if split:
            self.stated.append(StatedSplit(place, patient, split))
