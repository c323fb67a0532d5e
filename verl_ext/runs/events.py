"""The events that a run's process sends to the command that started it, as lines of JSON on a pipe."""

import json
import os
import sys
import threading
from typing import Any, ClassVar, Literal

Kind = Literal["ready", "note", "warning", "validating", "validation", "step", "refused", "failed", "stopped"]


class Events:
    current: ClassVar["Events | None"] = None
    """The pipe from this process to the command, if it has one."""

    def __init__(self, descriptor: int, rank: int = 0) -> None:
        os.set_inheritable(descriptor, False)
        self._pipe, self._rank, self._one_at_a_time = os.fdopen(descriptor, "w"), rank, threading.Lock()

    def send(self, kind: Kind, **details: Any) -> None:
        """Send an event. Ranks other than 0 send only refusals and failures."""
        if self._rank == 0 or kind in ("refused", "failed"):
            with self._one_at_a_time:
                print(json.dumps({"kind": kind, **details}), file=self._pipe, flush=True)


def warn(text: str) -> None:
    """Show a warning from any process. `logging` would lose it: importing vLLM's server silences the root logger."""
    if Events.current:
        Events.current.send("warning", text=text)
    else:
        print(f"Warning: {text}", file=sys.stderr, flush=True)
