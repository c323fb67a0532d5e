"""Divide patients between the train, val and test splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from data_builders.spool import Spool
from envs.core.episode import derive_seed
from envs.core.errors import UserError

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validate", "validation", "dev")}
SPLIT_NAMES |= {"test": ("test", "testing")}


@dataclass(frozen=True)
class Shares:
    val: float = 0.1
    test: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.val >= 0 and self.test >= 0 and self.val + self.test < 1):
            raise UserError("--val_share and --test_share must be at least 0, and add up to less than 1.")


def assign(patients: Iterable[str], fixed: dict[str, str], shares: Shares) -> dict[str, str]:
    """Return each patient's split, whatever their order. No patients are drawn for a split that `fixed` has."""
    free = sorted(set(patients) - set(fixed), key=lambda patient: derive_seed(shares.seed, patient))
    drawn: list[str] = []
    for split, share in (("val", shares.val), ("test", shares.test)):
        if share and free and split not in fixed.values():
            drawn += [split] * max(1, round(share * len(free)))
    if free and len(drawn) >= len(free):
        raise UserError(
            f"{len(free)} patient(s) are too few to leave any for training. Add cases, or lower --val_share and "
            "--test_share to 0."
        )
    return fixed | dict(zip(free, drawn + ["train"] * (len(free) - len(drawn)), strict=True))


def as_split(text: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if text.casefold() in names), None)


def split_folders(root: Path) -> dict[Path, str]:
    """Return the folders in `root` that are named for a split, such as train, valid and test."""
    folders = sorted(root.iterdir()) if root.is_dir() else []
    return {folder: split for folder in folders if folder.is_dir() and (split := as_split(folder.name))}


def split_named(text: str, place: str) -> str | None:
    split = as_split(text)
    if text and split is None:
        raise UserError(f"{place}: the split {text[:30]!r} is none of train, val and test.")
    return split


class HasSplit(Protocol):
    place: str
    patient: str
    split: str | None


_Sample = TypeVar("_Sample", bound=HasSplit)


@dataclass(slots=True)
class StatedSplit:
    """This records the split that a row of a user's table gives its patient."""

    place: str
    patient: str
    split: str | None


def held_out(samples: Sequence[_Sample] | Spool[_Sample]) -> dict[str, str]:
    """Return the split of each patient whom the source puts in val or test. A patient in two is an error."""
    named: dict[str, str] = {}
    for sample in samples:
        if sample.split and named.setdefault(sample.patient, sample.split) != sample.split:
            first = next(each for each in samples if each.patient == sample.patient and each.split)
            raise UserError(
                f"{sample.place}: this patient is in {sample.split}, and in {first.split} by {first.place}. Rows that "
                "share a study, an image or a DICOM PatientID are one patient's too. Put them in one split."
            )
    return {patient: split for patient, split in named.items() if split != "train"}


def draw_splits(samples: Sequence[_Sample] | Spool[_Sample], shares: Shares, with_val: bool = True) -> dict[str, str]:
    """Return each patient's split. A source's val and test are kept, and one that it lacks is drawn from train."""
    fixed = held_out(samples)
    if not with_val and "test" in fixed.values():
        shares = replace(shares, val=0)
    # The test patients are the same whichever splits are asked for.
    drawn = assign((sample.patient for sample in samples), fixed, shares)
    return {name: "train" if split == "val" and not with_val else split for name, split in drawn.items()} | fixed


class SplitLeakCheck:
    """This check refuses an image that has already been seen in another split."""

    def __init__(self) -> None:
        self._first_seen: dict[str, tuple[str, str]] = {}

    def require(self, digest: str, split: str, place: str) -> None:
        other_split, other = self._first_seen.setdefault(digest, (split, place))
        if other_split != split:
            raise UserError(
                f"{place}: its image is in {split}, and the same is in {other_split} by {other}. Give both one patient."
            )
