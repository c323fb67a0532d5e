"""A server in a Ray actor that is started again when it dies, and asked again what it had been asked."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import ray

from envs.core import RoleFailed

Answer = TypeVar("Answer")

_DEATHS_IN_A_ROW = 3


class Revivable:
    def __init__(self, name: str, start: Callable[[], Any], tell: Callable[[str], None]) -> None:
        """`start` returns the server once it is ready, and first clears away what the last one left.

        It runs in a thread, so that servers load side by side, and a restart outlasts a step's event loop.
        """
        self._name, self._start, self._tell = name, start, tell
        self._thread = ThreadPoolExecutor(1)
        self._life: Future[Any] = self._thread.submit(start)
        self._deaths = 0

    def wait_until_ready(self) -> None:
        self._life.result()

    async def ask(self, request: Callable[[Any], Awaitable[Answer]]) -> Answer:
        while True:
            life = self._life
            # One episode's deadline must not cancel the start that others wait for.
            server = life.result() if life.done() else await asyncio.shield(asyncio.wrap_future(life))
            try:
                answer = await request(server)
            except ray.exceptions.RayError as error:
                if not _is_death(error):
                    raise
                if life is self._life:
                    self._revive(error)
            else:
                self._deaths = 0
                return answer

    def _revive(self, error: Exception) -> None:
        if self._deaths + 1 >= _DEATHS_IN_A_ROW:
            cause = (
                f"{self._name} died {_DEATHS_IN_A_ROW} times without answering: {' '.join(str(error).split())[-300:]}"
            )
            raise RoleFailed("server_died", cause) from error
        self._deaths += 1
        self._tell(f"The server of {self._name} died, and is being restarted.")
        self._life = self._thread.submit(self._start)


def _is_death(error: Exception) -> bool:
    """vLLM's engine is a process of its own, whose actor outlives it."""
    engine_died = type(getattr(error, "cause", None)).__name__ == "EngineDeadError"
    return engine_died or isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError)


def actor_starter(actor_class: Any, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """For an actor with a method `ready`, which raises what keeps it from loading."""
    earlier: list[Any] = []

    def start() -> Any:
        while earlier:
            ray.kill(earlier.pop())
        earlier.append(actor := actor_class.remote(*args, **kwargs))
        ray.get(actor.ready.remote())
        return actor

    return start
