"""What a run's process tells the command that started it, as lines of JSON on a pipe."""

import json
import os
import threading
from typing import Any, Literal

Kind = Literal["ready", "note", "warning", "validating", "validation", "step", "refused", "failed", "stopped"]


class Events:
    def __init__(self, descriptor: int, rank: int = 0) -> None:
        os.set_inheritable(descriptor, False)
        self._pipe, self._rank, self._one_at_a_time = os.fdopen(descriptor, "w"), rank, threading.Lock()

    def send(self, kind: Kind, **details: Any) -> None:
        """Ranks after the first report only trouble."""
        if self._rank == 0 or kind in ("refused", "failed"):
            with self._one_at_a_time:
                print(json.dumps({"kind": kind, **details}), file=self._pipe, flush=True)
