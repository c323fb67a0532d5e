"""Show a run's progress on the console: a progress bar, and a line for each step."""

import re
import threading
import time
from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_QUIET_SECONDS = 10
_MAX_SILENCE_SECONDS = 55.0
"""A console that has no progress bar gets a line at least this often, so that a log shows that the run is alive."""


def printable(text: str) -> str:
    """Escape control characters, so that text from files and models cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Display:
    def __init__(self, total: int | None) -> None:
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        title = TextColumn("{task.description}")
        columns = title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._progress = Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self._task = self._progress.add_task("starting", total=total)
        self._said_at = time.monotonic()
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._break_silences, daemon=True)

    def __enter__(self) -> Self:
        self._progress.start()
        if self._progress.disable:
            self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()
        self._progress.live.stop()

    def note(self, text: str) -> None:
        self._say(f"Note: {text}")

    def _say(self, text: str) -> None:
        self._said_at = time.monotonic()
        self._progress.console.print(printable(text))

    def _break_silences(self) -> None:
        while not self._closed.wait(self._said_at + _MAX_SILENCE_SECONDS - time.monotonic()):
            if time.monotonic() >= self._said_at + _MAX_SILENCE_SECONDS:
                (task,) = self._progress.tasks
                self._say(f"Still running after {(task.elapsed or 0) / 60:.0f} min ({task.description}).")


class EvaluationDisplay(_Display):
    """An evaluation's progress, as a bar or, without a terminal, as a line now and then."""

    def __init__(self) -> None:
        super().__init__(None)

    def advance(self, title: str, done: int, total: int) -> None:
        self._progress.update(self._task, description=title, completed=done, total=total)
        if self._progress.disable and total and (done == total or time.monotonic() > self._said_at + _QUIET_SECONDS):
            self._say(f"{title} {done}/{total}")


class RunDisplay(_Display):
    def __init__(self, steps: int, done: int = 0) -> None:
        super().__init__(steps)
        self._progress.update(self._task, completed=done)
        self._steps = steps

    def show(self, event: Mapping[str, Any]) -> None:
        kind = event["kind"]
        if kind in ("note", "warning"):
            self._say(f"{kind.capitalize()}: {event['text']}")
            return
        self._progress.update(self._task, description="validating" if kind == "validating" else "training")
        if kind in ("step", "validation"):
            figures = "  ".join(f"{name} {value:.3f}" for name, value in event["figures"].items())
            step = f"{event['step']:>{len(str(self._steps))}}/{self._steps}"
            self._say(
                f"step {step}  {figures}  {event['seconds']:.1f} s" if kind == "step" else f"val  {step}  {figures}"
            )
            self._progress.update(self._task, completed=event["step"])
