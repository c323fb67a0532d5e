"""Detect what Ray and veRL would wait on for ever: a dead rank, or resources that never come free."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray

from verl_ext.runs.events import Events

_BEAT_SECONDS = 1.0
_LAST_LOOK_SECONDS = 5
_WARN_AFTER_SECONDS = 30


class Watchdog:
    """A background thread reports dead actors and unmet resource requests as failures, which end the run."""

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
        """The caller sets this once all actors are placed. A placement group that is pending later is another job's."""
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
