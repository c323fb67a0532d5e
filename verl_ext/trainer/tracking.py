"""veRL's trackers, continued when a run resumes, and told nothing secret."""

import numbers
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from verl.utils.tracking import Tracking

from verl_ext.reporting.run_folder import without_secrets
from verl_ext.trainer import stopping


class Tracker(Tracking):
    def __init__(self, first_step: int, config: Any, **settings: Any) -> None:
        super().__init__(config=without_secrets(config), **settings)
        self._board = self.logger.get("tensorboard")
        if self._board:
            # TensorBoard then hides what an earlier process wrote from this step on.
            writer = self._board.writer
            writer.close()
            self._board.writer = type(writer)(writer.log_dir, purge_step=first_step)

    def log(self, data: dict[str, Any], step: int, backend: Any = None) -> None:
        """Nothing stays in a buffer, where a crash would lose it after its step's checkpoint."""
        figures = {
            name: value for name, value in data.items() if isinstance(value, numbers.Real) or hasattr(value, "item")
        }
        with _unless_stopping():
            super().log(figures, step, backend)
            if self._board:
                self._board.writer.flush()
            if wandb := self.logger.get("wandb"):
                wandb.log({}, step=step, commit=True)

    def finish(self, exit_code: int = 0) -> None:
        with _unless_stopping():
            super().finish(exit_code)


@contextmanager
def _unless_stopping() -> Iterator[None]:
    """`ray job stop` also signals a tracker's own process, whose end must not cost the checkpoint."""
    try:
        yield
    except Exception:
        if not stopping.requested():
            raise
        traceback.print_exc()
