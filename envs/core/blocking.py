"""Run users' synchronous functions on a thread, so that one that blocks delays neither deadlines nor signals."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

_Call = tuple[Callable[[], Any], Future[Any]]


class CallThread:
    """This thread runs calls one at a time and in order, since a user's function need not be thread-safe.

    It is no executor, whose threads Python would wait for at exit.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._busy_since: float | None = None
        self._current: Thread | None = None

    def wait_for(self, function: Callable[[], Any]) -> Any:
        """Run the function on the thread, and block until it returns. Episodes use `call` instead."""
        result: Future[Any] = Future()
        self._calls.put((function, result))
        if self._current is None or not self._current.is_alive() or self._busy_since is not None:
            self._start()
        return result.result()

    def _start(self) -> None:
        self._busy_since, self._current = None, Thread(target=self._work, daemon=True)
        self._current.start()

    async def call(self, function: Callable[[], Any], patience: float) -> Any:
        """Await the function's result. A call that takes over `patience` seconds no longer holds up the others."""
        result: Future[Any] = Future()
        self._calls.put((function, result))
        answer = asyncio.wrap_future(result)
        try:
            while not answer.done():
                since = self._busy_since
                if self._current is None or (since is not None and time.monotonic() - since > patience):
                    self._start()
                await asyncio.wait([answer], timeout=patience / 2)
            return answer.result()
        finally:
            answer.cancel()

    def _work(self) -> None:
        own = self._current
        while self._current is own:
            function, result = self._calls.get()
            if result.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                try:
                    report = partial(result.set_result, function())
                except BaseException as error:
                    report = partial(result.set_exception, error)
                if self._current is own:
                    self._busy_since = None
                report()


async def on_own_thread(function: Callable[[], Any]) -> Any:
    """Await a function's result. With `asyncio.to_thread`, one that never returns would hold up others, and exit."""
    result: Future[Any] = Future()

    def work() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function())
            except StopIteration as error:  # An asyncio future cannot hold this one, and would never end.
                result.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                result.set_exception(error)

    Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)
