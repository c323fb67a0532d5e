"""Run users' code so that it can neither block the run nor end it.

Synchronous functions run on a thread, where they delay neither deadlines nor signals. Whatever any code raises reaches
its caller as an ordinary exception.
"""

import asyncio
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

_Call = tuple[Callable[[], Any], Future[Any]]
Result = TypeVar("Result")


class Escaped(Exception):
    """Users' code raised what Python or asyncio would take as an order to stop, such as `SystemExit`."""


class DeadlinePassed(Exception):
    """Work did not end in time. It is no `TimeoutError`, which the work itself may raise."""


def as_exception(error: BaseException) -> Exception:
    """Return an exception that is safe to pass through futures and tasks, in place of one that may not be."""
    # A future refuses StopIteration, and so never ends. asyncio takes a thread's CancelledError for its own.
    if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
        return error
    escaped = Escaped(repr(error))
    escaped.__cause__ = error
    return escaped


async def within(seconds: float, work: Coroutine[Any, Any, Result]) -> Result:
    """Await the work as a task of its own. Raises `DeadlinePassed`, or the work's error through `as_exception`."""
    loop = asyncio.get_running_loop()
    loop.set_task_factory(_task_that_cannot_exit)  # Also for those that the work starts, as with `asyncio.gather`.
    task = loop.create_task(work)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise DeadlinePassed(f"no end within {seconds:g} s")
    finally:
        task.cancel()
    try:
        return task.result()
    except BaseException as error:
        failure = as_exception(error)
    raise failure


def _task_that_cannot_exit(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    """Make a task as asyncio does, but one whose own code cannot stop the whole loop by an exception."""

    async def run() -> Any:
        try:
            return await work
        except (SystemExit, KeyboardInterrupt) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == "asyncio.runners":  # Its handler raises this on a second Ctrl-C.
                raise
            raise as_exception(error) from error

    task = asyncio.Task(run(), loop=loop, **options)
    task.add_done_callback(lambda _: work.close())  # If it was cancelled before it began, Python would warn.
    return task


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
                    report = partial(result.set_exception, as_exception(error))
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
            except BaseException as error:
                result.set_exception(as_exception(error))

    Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)
