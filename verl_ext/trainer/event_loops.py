"""Run a training run's episodes: on an event loop for each step, or on one that lasts while the trainer updates."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from verl_ext.rollout.dispatcher import Dispatcher

Result = TypeVar("Result")
_CLOSING_SECONDS = 5


class ForegroundLoop:
    """Episodes are played in the calling thread, where an environment may use signals."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        async def connected() -> Result:
            async with self.dispatcher.connected():
                return await work

        return asyncio.run(connected())


class BackgroundLoop:
    """Episodes are played in a thread of their own, on a loop that lasts for the whole run."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self._loop, self._connection = dispatcher, asyncio.new_event_loop(), AsyncExitStack()
        self._closed, self._thread = False, threading.Thread(target=self._work, daemon=True)
        self._thread.start()
        self.run(self._connection.enter_async_context(dispatcher.connected()))

    def _work(self) -> None:
        self._loop.run_forever()
        if not self._closed:
            raise RuntimeError("the episodes' event loop was stopped")

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return self.start(work).result()

    def close(self) -> None:
        """Abandon the episodes in play. One that called Ray after its shutdown would end the process."""
        self._closed = True
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CLOSING_SECONDS)


EventLoop = ForegroundLoop | BackgroundLoop
