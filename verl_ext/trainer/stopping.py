"""When a run saves or ends outside its schedule: on SIGTERM, when its checkpoint is old, and when it diverges."""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from verl_ext.settings.sections import compute_dtype

Result = TypeVar("Result")
POLL_SECONDS = 0.2
_requested = threading.Event()
_PATIENCE, _PATIENCE_IN_FP16 = 3, 20
"""So many skipped steps in a row end the run. fp16 gets more: it finds its loss scale by halving it on overflow."""
_USUAL_IN_FP16 = 2
"""In fp16, so many skipped steps in a row are ordinary overflows, and no sign of divergence."""


class Stopped(Exception):
    """The run was asked to stop."""


class Diverged(Exception):
    """The run's gradients are no longer finite."""


def listen() -> None:
    """Treat SIGTERM as a request to stop. Call this after `ray.init`, which sets a handler of its own."""
    signal.signal(signal.SIGTERM, lambda *_: _requested.set())


def requested() -> bool:
    return _requested.is_set()


async def unless_stopped(work: Coroutine[Any, Any, Result]) -> Result:
    task = asyncio.ensure_future(work)
    while not task.done():
        if requested():
            task.cancel()
            await asyncio.wait([task])
            raise Stopped
        await asyncio.wait([task], timeout=POLL_SECONDS)
    return task.result()


class SaveClock:
    def __init__(self, minutes: float) -> None:
        self._seconds, self._saved_at = 60 * minutes, time.monotonic()

    @property
    def due(self) -> bool:
        return 0 < self._seconds <= time.monotonic() - self._saved_at

    def saved(self) -> None:
        self._saved_at = time.monotonic()


class UpdateHealth:
    """A watch for divergence. veRL itself skips an update whose gradient is not finite, and goes on."""

    def __init__(self, engine_config: Any, rate_key: str) -> None:
        fp16 = compute_dtype(engine_config) == "fp16"
        self._patience, self._rate_key = _PATIENCE_IN_FP16 if fp16 else _PATIENCE, rate_key
        self._usual, self._skipped = _USUAL_IN_FP16 if fp16 else 0, list[int]()

    @property
    def is_healthy(self) -> bool:
        """Whether the latest step's gradients were finite, but for the overflows that fp16 has now and then."""
        return len(self._skipped) <= self._usual

    @property
    def first_skipped(self) -> int:
        """The step at which the current streak of non-finite gradients began."""
        return self._skipped[0]

    def record(self, step: int, norms: Mapping[str, float]) -> str | None:
        """Record a step's gradient norms by model (actor, critic), and return a warning if one is not finite."""
        if not (broken := [name for name, norm in norms.items() if not math.isfinite(norm)]):
            self._skipped = []
            return None
        self._skipped.append(step)
        unsaved = "" if self.is_healthy else " The step is not saved."
        return f"Step {step}: the {broken[0]}'s gradient is not finite, so an update was skipped.{unsaved}"

    def failure(self, is_last_step: bool) -> Diverged | None:
        """Return the error that must end the run now, if any."""
        if self.is_healthy or (not is_last_step and len(self._skipped) < self._patience):
            return None
        return Diverged(f"The gradient has not been finite since step {self.first_skipped}. Lower {self._rate_key}.")
