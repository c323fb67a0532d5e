"""What a run's process tells the command that started it, as lines of JSON on a pipe."""

import json
import os
from typing import Any, Literal

Kind = Literal["ready", "note", "warning", "validating", "validation", "step", "refused", "failed"]


class Events:
    def __init__(self, descriptor: int, rank: int = 0) -> None:
        os.set_inheritable(descriptor, False)
        self._pipe, self._rank = os.fdopen(descriptor, "w"), rank

    def send(self, kind: Kind, **details: Any) -> None:
        """Ranks after the first report only trouble."""
        if self._rank == 0 or kind in ("refused", "failed"):
            print(json.dumps({"kind": kind, **details}), file=self._pipe, flush=True)
