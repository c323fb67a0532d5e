"""Keep count of the cases that an asynchronous run has drawn ahead, so that a resumed run loses and repeats none."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Draw:
    """A draw is one case, as it came from the data loader."""

    number: int
    """So many cases were drawn before this one."""
    row: Row
    step: int
    """A synchronous run would play the case in this step, whose seeds it therefore has."""
    position: int
    """The case's place in that step's batch."""


class Prefetch:
    def __init__(
        self,
        next_batch: Callable[[], Sequence[Row]],
        batch_size: int,
        batches_ahead: float,
        drawn: int = 0,
        in_play: Iterable[int] = (),
    ) -> None:
        """Go through the data as far as an earlier run had, and keep the draws that it had not yet trained on."""
        self._next_batch, self.batch_size = next_batch, batch_size
        self._ahead = math.floor(batches_ahead * batch_size)
        self._fetched: deque[Row] = deque()
        self.drawn, self.in_play, wanted = 0, dict[int, Draw](), set(in_play)
        for _ in range(drawn):
            if (draw := self._next()).number in wanted:
                self.in_play[draw.number] = draw

    def missing(self, later_steps: int) -> int:
        """Return how many more cases must be in play at the start of a step that so many others follow."""
        return self.batch_size + min(self._ahead, later_steps * self.batch_size) - len(self.in_play)

    def usual_start(self, draw: Draw) -> int:
        """Return the step in which a run that had always been going would start this case."""
        return (draw.number - self._ahead) // self.batch_size + 1

    def draw(self, count: int) -> list[Draw]:
        draws = [self._next() for _ in range(count)]
        self.in_play |= {each.number: each for each in draws}
        return draws

    def _next(self) -> Draw:
        if not self._fetched:
            self._fetched += self._next_batch()
        earlier_steps, position = divmod(self.drawn, self.batch_size)
        self.drawn += 1
        return Draw(self.drawn - 1, self._fetched.popleft(), earlier_steps + 1, position)
