"""Replace the tracker class of a veRL trainer, which makes its tracker inside `fit` and cannot be given another."""

from collections.abc import Callable
from typing import Any


def replace_in(trainer_module: Any, make_tracker: Callable[..., Any]) -> None:
    trainer_module.Tracking = make_tracker
