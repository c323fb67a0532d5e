"""Playing cases without training: by the policy, or by scripted strategies in its place."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from envs.core import Case, Outcome, Strategy
from envs.core.contest import Side
from envs.core.record import Record
from verl_ext.evaluation.ledger import Ledger
from verl_ext.rollout.stage import Booking, Stage, bookings

_FAILURES_IN_A_ROW = 16


class TooManyFailures(RuntimeError):
    pass


@dataclass(frozen=True)
class Trial:
    stage: Stage
    cases: Sequence[Case]
    on_progress: Callable[[str, int, int], None]
    """Told what is being played, how many of its episodes have ended, and of how many."""
    on_note: Callable[[str], None]
    step: int | None = None
    """A number, to play by the rules of training."""

    async def play_policy(self, file: Path, rollouts: int) -> list[Outcome]:
        return (await self._play("episodes", {None: (self.stage, rollouts)}, file)).of(None)

    async def play_strategies(self, title: str, strategies: Sequence[Strategy], file: Path) -> dict[str, list[Outcome]]:
        stages: dict[str | None, tuple[Stage, int]] = {
            each.name: (self.stage.with_strategy(each), each.rollouts if isinstance(each, Side) else 1)
            for each in strategies
        }
        ledger = await self._play(title, stages, file)
        return {each.name: ledger.of(each.name) for each in strategies}

    async def _play(self, title: str, stages: Mapping[str | None, tuple[Stage, int]], file: Path) -> Ledger:
        """`stages` has each one's stage, and its rollouts a case."""
        plays = {who: (stage, bookings(self.cases, rollouts)) for who, (stage, rollouts) in stages.items()}
        wanted = {(who, each.case.id, each.rollout) for who, (_, booked) in plays.items() for each in booked}
        ledger, total = Ledger(file, wanted), len(wanted)
        if 0 < len(ledger.outcomes) < total:
            self.on_note(f"Resuming: {len(ledger.outcomes)} of {total} {title} are done.")
        self.on_progress(title, len(ledger.outcomes), total)
        cut: Counter[str] = Counter()
        for who, (stage, booked) in plays.items():
            config = stage.env.config
            # Enough to keep every server busy. More would end together, late, and be lost together.
            seats = min(config.max_concurrent, 2 * max(player.capacity for player in stage.players.values()))
            failures = _Failures(who or "the policy", len(booked), config.max_failed_share, seats)

            def on_end(_: Booking, record: Record, who: str | None = who, failures: _Failures = failures) -> None:
                ledger.add(who, record)
                self.on_progress(title, len(ledger.outcomes), total)
                cut.update({chat.role for chat in record.episode.chats if chat.kind == "policy" and chat.cut_replies})
                failures.count(record)

            left = [each for each in booked if (who, each.case.id, each.rollout) not in ledger.outcomes]
            await stage.play_each(left, self.step, on_end, seats)
            if failures.errors:
                self.on_note(f"{failures.tally} and are left out. The first: {failures.errors[0]}")
        for role, count in cut.items():
            self.on_note(f"In {count} {title} a reply of the {role} was cut short. See roles.{role}.max_tokens.")
        return ledger


class _Failures:
    """Stops a trial once too many have failed, or as soon as nothing gets through any more."""

    def __init__(self, who: str, total: int, allowed_share: float, seats: int) -> None:
        self._who, self._total, self._allowed = who, total, allowed_share
        self._in_a_row, self._patience = 0, min(total, max(seats, _FAILURES_IN_A_ROW))
        self.errors: list[str] = []

    @property
    def tally(self) -> str:
        return f"{len(self.errors)} of the {self._total} episodes of {self._who} failed"

    def count(self, record: Record) -> None:
        if record.status != "failed":
            self._in_a_row = 0
            return
        self.errors.append(str(record.error))
        self._in_a_row += 1
        if len(self.errors) > self._allowed * self._total:
            raise TooManyFailures(f"{self.tally} (env.max_failed_share={self._allowed:g}). The first: {self.errors[0]}")
        if self._in_a_row >= self._patience and (self._allowed < 1 or len(self.errors) == self._total):
            raise TooManyFailures(f"{self.tally}, {self._in_a_row} of them in a row. The last: {self.errors[-1]}")
