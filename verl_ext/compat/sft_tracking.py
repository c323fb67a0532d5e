"""veRL's SFT trainer keeps its tracker in a local variable, and has no other way to hand out its metrics."""

from collections.abc import Callable
from typing import Any

from verl.trainer import sft_trainer
from verl.utils.tracking import Tracking


def listen(listener: Callable[[dict[str, Any], int], None]) -> None:
    class Overheard(Tracking):
        def log(self, data: dict[str, Any], step: int, backend: Any = None) -> None:
            super().log(data, step, backend)
            listener(data, step)

    sft_trainer.Tracking = Overheard
