"""Dividing patients between train, val and test."""

from collections.abc import Iterable
from dataclasses import dataclass

from envs.core.episode import derive_seed
from envs.core.errors import UserError

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Shares:
    val: float = 0.1
    test: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        if not (self.val >= 0 and self.test >= 0 and self.val + self.test < 1):
            raise UserError("--val_share and --test_share must be at least 0, and add up to less than 1.")


def assign(patients: Iterable[str], fixed: dict[str, str], shares: Shares) -> dict[str, str]:
    """Each patient's split, whatever their order. A split that the source fixes is not drawn a second time."""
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
