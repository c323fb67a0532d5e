"""veRL's trainers make their tracker inside `fit`, and have no way to be given another."""

from collections.abc import Callable
from typing import Any


def replace_in(trainer_module: Any, make_tracker: Callable[..., Any]) -> None:
    trainer_module.Tracking = make_tracker
