"""Playing cases without training: by the policy, by scripted strategies in its place, or for predictions."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_builders.task import Task
from envs.core import Case, Env, Episode, Message, Outcome, Reply, Strategy, abstains
from envs.core.abstaining import abstaining_of
from envs.core.episode import Record
from envs.core.errors import UserError
from verl_ext.evaluation.threshold import LOG_PROB, apply_threshold, log_prob_of, threshold_of
from verl_ext.rollout.runner import EpisodeRunner, RolloutRequest, rollout_requests
from verl_ext.runs.episode_store import EpisodeStore

if TYPE_CHECKING:
    from data_builders.unlabelled import Unlabelled

_FAILURES_IN_A_ROW = 16
_Plays = Mapping[str | None, tuple[EpisodeRunner, Sequence[RolloutRequest]]]
"""Each strategy's name, or None for the policy, maps to its runner and the episodes that it is to play."""


class TooManyFailures(RuntimeError):
    """So many episodes have failed that the evaluation stops."""


@dataclass(frozen=True)
class Evaluator:
    """A player of cases that writes each episode to a file, and resumes from it."""

    runner: EpisodeRunner
    cases: Sequence[Case]
    on_progress: Callable[[str, int, int], None]
    """A callback that takes the title of what is being played, the number of ended episodes and their total."""
    on_note: Callable[[str], None]
    step: int | None = None
    """With a step number, episodes are played as in training. With None, they are played as in validation."""

    async def play_policy(self, file: Path, rollouts: int) -> list[Outcome]:
        plays: _Plays = {None: (self.runner, rollout_requests(self.cases, rollouts))}
        return (await self._play("episodes", plays, file)).of(None)

    async def play_strategies(self, title: str, strategies: Sequence[Strategy], file: Path) -> dict[str, list[Outcome]]:
        plays: _Plays = {each.name: (self.runner.with_strategy(each), self._requests(each)) for each in strategies}
        store = await self._play(title, plays, file)
        return {each.name: store.of(each.name) for each in strategies}

    def _requests(self, strategy: Strategy) -> list[RolloutRequest]:
        """Return the episodes to which a strategy applies. Each keeps its position, and so the oracle's draws."""
        requests = rollout_requests(self.cases, strategy.rollouts)
        with _users_errors(f"`applies` of the strategy {strategy.name}"):
            return [each for each in requests if strategy.applies is None or strategy.applies(each.case)]

    async def _play(self, title: str, plays: _Plays, file: Path) -> EpisodeStore:
        """Play the episodes that `file` does not hold yet, and add them to it."""
        wanted = {(who, each.case.id, each.rollout) for who, (_, requests) in plays.items() for each in requests}
        store, total = EpisodeStore(file, wanted), len(wanted)
        if 0 < len(store.outcomes) < total:
            self.on_note(f"Resuming: {len(store.outcomes)} of {total} {title} are done.")
        self.on_progress(title, len(store.outcomes), total)
        for who, (runner, requests) in plays.items():
            config = runner.env.config
            # Enough to keep every server busy. More would end together, late, and be lost together.
            concurrency = min(config.max_concurrent, 2 * max(player.capacity for player in runner.players.values()))
            failures = _Failures(who or "the policy", len(requests), config.max_failed_share, concurrency)

            def on_end(
                _: RolloutRequest, record: Record, who: str | None = who, failures: _Failures = failures
            ) -> None:
                apply_threshold(record, threshold_of(self.runner.env))
                store.add(who, record)
                self.on_progress(title, len(store.outcomes), total)
                failures.count(record)

            left = [each for each in requests if (who, each.case.id, each.rollout) not in store.outcomes]
            await runner.play_each(left, self.step, on_end, concurrency)
            if failures.errors:
                self.on_note(f"{failures.tally}. The first: {failures.errors[0]}")
        return store


def all_strategies(env: Env[Any], train: Sequence[Case]) -> list[Strategy]:
    with _users_errors(f"{type(env).__name__}.strategies"):
        return env.strategies(train)


def baseline_strategies(runner: EpisodeRunner, train: Sequence[Case]) -> list[Strategy]:
    """Return the baselines. In a two-player task they are the evaluated role's, and need no training cases."""
    lead = runner.env.lead_player(runner.policy_roles)
    found = all_strategies(runner.env, train) if train or lead else []
    return [each for each in found if each.is_baseline and each.role == lead]


class PredictionEnv(Env[Case]):
    """A wrapper of an environment that has `predict`, so that an episode logs a prediction and is not rewarded."""

    def __init__(self, task: Any) -> None:
        super().__init__(task.config.model_copy(update={"custom_rewards": {}}))
        self._task = task

    async def play(self, case: Case, episode: Episode) -> None:
        episode.log(**await self._task.predict(case, episode))

    def opening(self, case: Case) -> list[Message]:
        return list(self._task.opening(case))


def as_line(task: Task, item: "Unlabelled", record: Record) -> dict[str, Any]:
    """Return a case's line in the output of `medrl predict`."""
    if record.status != "scored":
        return item.origin | {"error": str(record.error).removeprefix(f"case {record.case.id}: ")}
    answer, chats = task.prediction(item.origin, dict(record.episode.fields)), record.episode.chats
    last = next((chat for chat in reversed(chats) if chat.kind == "policy" and chat.has_replied), None)
    return item.origin | answer | ({"cut": bool(last.cut_replies), "reply": last.messages[-1].content} if last else {})


def with_abstention(env: Env[Any], item: "Unlabelled", record: Record, line: dict[str, Any]) -> dict[str, Any]:
    """Add to a prediction whether it abstains, where the task allows that. A withheld answer's fields become null."""
    if not (settings := abstaining_of(env.config)) or not settings.allowed or "reply" not in line:
        return line
    abstained = line["abstained"] if "abstained" in line else abstains(Reply(line["reply"], line["cut"]))
    log_prob, threshold = log_prob_of(record.episode), threshold_of(env)
    if not abstained and log_prob is not None and threshold is not None and log_prob < threshold:
        kept = {*item.origin, "readable", "cut", "reply"}
        line, abstained = {name: value if name in kept else None for name, value in line.items()}, True
    return line | {"abstained": abstained} | ({} if log_prob is None else {LOG_PROB: log_prob})


class _Failures:
    """A counter that stops an evaluation once too many episodes have failed, in total or in a row."""

    def __init__(self, who: str, total: int, allowed_share: float, concurrency: int) -> None:
        self._who, self._total, self._allowed = who, total, allowed_share
        self._in_a_row, self._patience = 0, min(total, max(concurrency, _FAILURES_IN_A_ROW))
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


@contextmanager
def _users_errors(what: str) -> Iterator[None]:
    """Report an error in a task's own code by its place, with no traceback."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{place.filename}, line {place.lineno}"
        raise UserError(f"{what} raised {error!r}, in {where}.") from error
