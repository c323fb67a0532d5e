"""Extend veRL's experiment trackers, so that they continue when a run resumes and are sent no secrets."""

import numbers
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from verl.utils.tracking import Tracking

from verl_ext.runs.run_folder import METRICS, read_lines, without_secrets
from verl_ext.trainer import stopping


class Tracker(Tracking):
    def __init__(self, run_dir: Path, done: int, config: Any, **settings: Any) -> None:
        """Start the trackers, continuing after step `done` if the run is resumed."""
        super().__init__(config=without_secrets(config), **settings)
        if board := self.logger.get("tensorboard"):
            # TensorBoard then hides what an earlier process wrote from this step on.
            board.writer.close()
            board.writer = type(board.writer)(board.writer.log_dir, purge_step=done and done + 1)
        if done and "wandb" in self.logger:
            # Weights & Biases may have been stopped before it got this step. It ignores a step that it already has.
            lines = (line for line in read_lines(run_dir / METRICS) if line["step"] == done)
            self._send({name: value for line in lines for name, value in line.items() if "/" in name}, done, "wandb")

    def log(self, data: dict[str, Any], step: int, backend: Any = None, closes_step: bool = True) -> None:
        for name in backend or self.logger:
            with _unless_stopping():
                self._send(data, step, name, closes_step)

    def _send(self, data: dict[str, Any], step: int, name: str, closes_step: bool = True) -> None:
        """Send numbers to one tracker and flush them, since a crash after the step's checkpoint would lose a buffer."""
        figures = {key: each for key, each in data.items() if isinstance(each, numbers.Real) or hasattr(each, "item")}
        super().log(figures, step, [name])
        if name == "wandb" and closes_step:
            self.logger[name].log({}, step=step, commit=True)
        if name == "tensorboard":
            self.logger[name].writer.flush()

    def finish(self, exit_code: int = 0) -> None:
        with _unless_stopping():
            super().finish(exit_code)


@contextmanager
def _unless_stopping() -> Iterator[None]:
    """Tolerate a tracker's errors while stopping, to reach the checkpoint: `ray job stop` signals its process too."""
    try:
        yield
    except Exception:
        if not stopping.requested():
            raise
        traceback.print_exc()
