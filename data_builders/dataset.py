"""Define the data set and the examples that a builder hands to the writer."""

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
"""This version of the output format is stored in the manifest and in every row's `extra_info`."""


@dataclass(frozen=True)
class Turn:
    """A turn is one message of an SFT dialogue. The loss covers the replies that are marked `train`."""

    role: Literal["system", "user", "assistant"]
    content: str
    train: bool = False
    images: tuple[Any, ...] = ()
    """A turn has images, each a `Picture`, only if its dialogue was read from a file."""

    @classmethod
    def of(cls, message: Message, train: bool = False) -> "Turn":
        if message.role == "tool":
            raise ValueError("an SFT dialogue cannot hold a tool's result")
        return cls(message.role, message.content, train)


def dialogue_of(prompt: Sequence[Message], reply: str) -> list[Turn]:
    return [*map(Turn.of, prompt), Turn("assistant", reply, train=True)]


@dataclass(frozen=True)
class Example:
    case: Case
    prompt: list[Message]
    dialogues: list[list[Turn]]
    """These dialogues are the case's demonstrations for SFT."""
    split: str | None = None
    """The split is set if the source decides it. Otherwise the writer gives the case its patient's split."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """These override the row's `data_source` and `ability`, in a data set that joins several sources."""
    info: Mapping[str, str] = field(default_factory=dict)
    """These entries are added to the row's `extra_info`."""
    file_suffix: str = ""
    """A suffix sends the example to a separate file of its split, such as val_comparisons.parquet."""
    fields: Mapping[str, Any] | None = None
    """If given, these are stored in `reward_model` in place of the case's own fields."""
    text: str = ""
    """The whole text that makes the case what it is. Another case with this text is its copy."""
    twins: str = ""
    """The name that the case shares with its near copies, where the builder has found them."""

    @property
    def plain_text(self) -> str:
        return " ".join(self.text.casefold().split())


@dataclass
class Dataset:
    source: str
    ability: str
    credit: str
    files: list[Path] = field(default_factory=list)
    examples: list[Example] | Spool[Example] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """The builder counts here what it kept, left out or changed, by reason."""
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """These notes are printed to the user after the build."""
    reward_style: str = "rule"
    image_store: "ImageStore | None" = None
    sft_stores_case: bool = False
    """If true, SFT rows store their case too, because the target reply depends on the model that is trained."""
    sft_only: bool = False
    """If true, no RL files are written."""
    texts_recur: bool = False
    """If true, different patients have equal texts, such as a normal report, and these are no copies."""
    stated: Spool[StatedSplit] = field(default_factory=Spool)
    """A user's table gives these splits. Its val and test are kept, and one that it lacks is drawn from train."""

    def state_split(self, place: str, patient: str, split: str | None) -> None:
        if split:
            self.stated.append(StatedSplit(place, patient, split))
