"""Restart a server's Ray actor when it dies, and send it the unanswered requests again."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import ray

from verl_ext.runs.events import Events

Answer = TypeVar("Answer")

_DEATHS_IN_A_ROW = 3
_SECONDS_TO_FREE_MEMORY = 5


class RestartableActor:
    def __init__(self, name: str, start: Callable[[], Any], events: Events, patience: float) -> None:
        """Start the server with `start`, which cleans up after the previous server and returns a ready one.

        It runs in a thread, so that servers load side by side, and a restart outlasts a step's event loop.
        """
        self._name, self._start, self._events, self._patience = name, start, events, patience
        self._thread, self._deaths = ThreadPoolExecutor(1), 0
        self._startup: Future[Any] = self._thread.submit(self._start_at_first)

    def wait_until_ready(self) -> None:
        self._startup.result()

    async def ask(self, request: Callable[[Any], Awaitable[Answer]]) -> Answer:
        while True:
            startup = self._startup
            # One episode's deadline must not cancel the start that others wait for.
            server = startup.result() if startup.done() else await asyncio.shield(asyncio.wrap_future(startup))
            try:
                answer = await request(server)
            except ray.exceptions.RayError as error:
                if not _is_death(error):
                    raise
                if startup is self._startup:
                    self._startup = self._thread.submit(self._restart, error)
            else:
                self._deaths = 0
                return answer

    def _start_at_first(self) -> Any:
        began = time.monotonic()
        server = self._start()
        self._patience += 2 * (time.monotonic() - began)
        return server

    def _restart(self, cause: Exception) -> Any:
        while (deaths := self._deaths + 1) < _DEATHS_IN_A_ROW:
            self._deaths = deaths
            self._events.send("warning", text=f"The server of {self._name} died, and is being restarted.")
            late = f"The server of {self._name} was not back after {self._patience:.0f} s. See `ray status`."
            timer = threading.Timer(self._patience, self._events.send, ["failed"], {"cause": late})
            timer.start()
            try:
                return self._start()
            except Exception as error:  # Whatever a server raises as it loads.
                cause = error
                time.sleep(_SECONDS_TO_FREE_MEMORY)
            finally:
                timer.cancel()
        # Going on would leave out this replica's cases at every step.
        why = " ".join(str(cause).split())[-600:]
        self._events.send("failed", cause=f"The server of {self._name} died {_DEATHS_IN_A_ROW} times in a row: {why}")
        raise cause


ActorFactory = Callable[[str, Callable[[], Any]], RestartableActor]


def _is_death(error: Exception) -> bool:
    """Return whether the error means that the server died. vLLM's engine process can die while its actor lives."""
    engine_died = type(getattr(error, "cause", None)).__name__ == "EngineDeadError"
    return engine_died or isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError)


def actor_starter(actor_class: Any, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Return a function that starts an actor anew and waits for its method `ready`, which raises loading errors."""
    earlier: list[Any] = []

    def start() -> Any:
        while earlier:
            ray.kill(earlier.pop())
        earlier.append(actor := actor_class.remote(*args, **kwargs))
        ray.get(actor.ready.remote())
        return actor

    return start
