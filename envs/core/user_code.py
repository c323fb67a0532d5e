"""Load users' own code, and run it so that it can neither block the run nor end it.

A file is loaded by location, so its folder stays off the import path. Synchronous functions run on a thread, where they
delay neither deadlines nor signals. Whatever any code raises reaches its caller as an ordinary exception.
"""

import asyncio
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any, TypeVar

from envs.core.errors import UserError

_Call = tuple[Callable[[], Any], Future[Any]]
Result = TypeVar("Result")


class Escaped(Exception):
    """Users' code raised what Python or asyncio would take as an order to stop, such as `SystemExit`."""


class DeadlinePassed(Exception):
    """Work did not end in time. It is no `TimeoutError`, which the work itself may raise."""


def in_file(name: str) -> tuple[Path, str] | None:
    """Split `FILE.py:name` into the path and the name. Return None for any other form."""
    where, _, attribute = name.rpartition(":")
    return (Path(where), attribute) if where.endswith(".py") else None


def load(name: str, key: str) -> object:
    """Return the object at `FILE.py:name` or `package.module:name`, or None. Errors name the config key `key`."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise UserError(f"{key}: write {name} as FILE.py:name or package.module:name.")
    if in_file(name) and not Path(where).is_file():
        raise UserError(f"{key}: there is no file {where}.")
    try:
        module = _run_file(str(Path(where).absolute())) if in_file(name) else importlib.import_module(where)
    except BaseException as error:  # A script that parses its arguments as it is imported, for one, exits.
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        raise UserError(f"{key}: {where} does not load: {type(error).__name__}: {error}") from error
    return getattr(module, attribute, None)


@cache
def _run_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(
        f"medrl_env_{hashlib.sha256(os.fsencode(path)).hexdigest()[:14]}", path
    )
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
    """A thread that runs calls one at a time and in order, since a user's function need not be thread-safe.

    It is no executor, whose threads Python would wait for at exit.
    """

    def __init__(self, once: bool = False) -> None:
        """With `once`, the thread ends after one call."""
        self._once = once
        self._calls: SimpleQueue[_Call] = SimpleQueue()
        self._busy_since: float | None = None
        self._current: threading.Thread | None = None

    def wait_for(self, function: Callable[[], Any]) -> Any:
        """Run the function on the thread, and block until it returns. Episodes use `call` instead."""
        result: Future[Any] = Future()
        self._calls.put((function, result))
        if self._current is None or not self._current.is_alive() or self._busy_since is not None:
            self._start()
        return result.result()

    def _start(self) -> None:
        self._busy_since, self._current = None, threading.Thread(target=self._work, daemon=True)
        self._current.start()

    async def call(self, function: Callable[[], Any], patience: float | None = None) -> Any:
        """Await the function's result. A call that takes over `patience` seconds no longer holds up the others."""
        result: Future[Any] = Future()
        self._calls.put((function, result))
        answer = asyncio.wrap_future(result)
        try:
            while not answer.done():
                since = self._busy_since
                if self._current is None or (patience and since is not None and time.monotonic() - since > patience):
                    self._start()
                await asyncio.wait([answer], timeout=patience and patience / 2)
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
            if self._once:
                return
