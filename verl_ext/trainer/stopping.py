"""Tell a run when to save outside its schedule: after SIGTERM, and when its last checkpoint has grown old."""

import asyncio
import signal
import threading
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 0.2
_requested = threading.Event()


class Stopped(Exception):
    """The run was asked to stop."""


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
