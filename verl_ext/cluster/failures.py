"""Restarts of dead servers, and a watchdog for what Ray and veRL would wait on for ever, such as a dead rank."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import ray

from verl_ext.runs.events import Events

Answer = TypeVar("Answer")

_DEATHS_IN_A_ROW = 3
_SECONDS_TO_FREE_MEMORY = 5

_BEAT_SECONDS = 1.0
_LAST_LOOK_SECONDS = 5
_WARN_AFTER_SECONDS = 30


class Reachable(Protocol):
    """A server that answers a request even if it has to be restarted first."""

    async def ask(self, request: Callable[[Any], Awaitable[Answer]]) -> Answer: ...


class Death(NamedTuple):
    """Another process's report that a server is dead."""

    number: int
    """How often the server had been restarted."""
    had_answered: bool
    cause: str


class RestartableActor:
    def __init__(self, name: str, start: Callable[[], Any], events: Events, patience: float) -> None:
        """Start the server with `start`, which cleans up after the previous server and returns a ready one.

        It runs in a thread, so that servers load side by side, and a restart outlasts a step's event loop.
        """
        self._name, self._start, self._events, self._patience = name, start, events, patience
        self._thread, self._deaths = ThreadPoolExecutor(1), 0
        self._number, self._lock = 0, threading.RLock()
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
                self._replace(startup, error)
            else:
                self._deaths = 0
                return answer

    def lend(self, death: Death | None = None) -> tuple[int, Any]:
        """Return the running server and its number, for another process. If `death` is of this one, restart it."""
        with self._lock:
            if death and death.number == self._number:
                self._deaths *= not death.had_answered
                self._replace(self._startup, RuntimeError(death.cause))
            number, startup = self._number, self._startup
        return number, startup.result()

    def _replace(self, dead: Future[Any], cause: Exception) -> None:
        with self._lock:
            if dead is self._startup:
                self._number, self._startup = self._number + 1, self._thread.submit(self._restart, cause)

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


class BorrowedActor:
    """Another process's `RestartableActor`. `report` tells that process of a death, and it calls `replace`."""

    def __init__(self, number: int, server: Any, report: Callable[[Death], None]) -> None:
        self._report, self._alive = report, asyncio.Event()
        self.replace(number, server)

    def replace(self, number: int, server: Any) -> None:
        self._number, self._server, self._has_answered = number, server, False
        self._alive.set()

    async def ask(self, request: Callable[[Any], Awaitable[Answer]]) -> Answer:
        while True:
            await self._alive.wait()
            number = self._number
            try:
                answer = await request(self._server)
            except ray.exceptions.RayError as error:
                if not _is_death(error):
                    raise
                if number == self._number and self._alive.is_set():
                    self._alive.clear()
                    self._report(Death(number, self._has_answered, str(error)))
            else:
                self._has_answered = True
                return answer


ActorFactory = Callable[[str, Callable[[], Any]], RestartableActor]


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


class Watchdog:
    """A background thread that reports dead actors and unmet resource requests as failures, which end the run."""

    def __init__(self, events: Events, vital: Callable[[], Mapping[str, Any]], patience: float) -> None:
        """Start watching. `vital` returns, by name, the actors started so far without which the run cannot go on."""
        self._events, self._vital, self._patience = events, vital, patience
        self._others = set(ray.util.placement_group_table())
        self._pending: dict[str, float] = {}
        self._warned: set[str] = set()
        self._pings: dict[str, Any] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.started = False
        """Whether all actors are placed, as the caller says. A placement group pending after that is another job's."""
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def check_now(self) -> str | None:
        """Stop watching, and return which actor died, if one did. That may be the cause of an error just raised."""
        self.stop()
        self._pings.clear()  # They may have been answered just before the death.
        self._ping()
        deadline = time.monotonic() + _LAST_LOOK_SECONDS
        while self._pings and (left := deadline - time.monotonic()) > 0:
            if cause := self._dead_actor(left):
                return cause
        return None

    def _ping(self) -> None:
        for name, actor in self._vital().items():
            if name not in self._pings:
                self._pings[name] = actor.__ray_ready__.remote()

    def _dead_actor(self, wait: float = 0) -> str | None:
        """Return which actor died, if any. A busy actor leaves its ping unanswered, and a dead one fails it at once."""
        if not self._pings:
            return None
        answered, _ = ray.wait(list(self._pings.values()), num_returns=len(self._pings), timeout=wait)
        for name in [name for name, ping in self._pings.items() if ping in answered]:
            try:
                ray.get(self._pings.pop(name))
            except ray.exceptions.ActorUnavailableError:  # Ray is still finding out.
                self._pings[name] = self._vital()[name].__ray_ready__.remote()
            except ray.exceptions.RayError as error:
                return f"{name} died. Ray says: {' '.join(str(error).split())[-700:]}"
        return None

    def _watch(self) -> None:
        while not self._stopped.wait(_BEAT_SECONDS):
            self._ping()
            if cause := self._dead_actor() or (not self.started and self._resource_timeout()):
                self._events.send("failed", cause=cause)
                return

    def _resource_timeout(self) -> str | None:
        for key, group in ray.util.placement_group_table().items():
            if key in self._others or group["state"] != "PENDING":
                continue
            waited = time.monotonic() - self._pending.setdefault(key, time.monotonic())
            bundles, free = group["bundles"].values(), ray.available_resources()
            wants = " and ".join(
                f"{sum(bundle.get(kind, 0) for bundle in bundles):g} {kind}(s) ({free.get(kind, 0):g} free in all)"
                for kind in ("GPU", "CPU")
            )
            if waited > self._patience:
                return f"No node had {wants} within resource_timeout={self._patience:g} s. See `ray status`."
            if waited > min(_WARN_AFTER_SECONDS, self._patience / 2) and key not in self._warned:
                self._warned.add(key)
                self._events.send("warning", text=f"Waiting up to {self._patience:g} s for a node with {wants}.")
        return None


def _is_death(error: Exception) -> bool:
    """Return whether the error means that the server died. vLLM's engine process can die while its actor lives."""
    engine_died = type(getattr(error, "cause", None)).__name__ == "EngineDeadError"
    return engine_died or isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError)
