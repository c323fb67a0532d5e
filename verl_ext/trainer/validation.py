"""Validate the current policy during training, with the metrics that `medrl eval` reports."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from envs.core import Case, Outcome
from envs.core.errors import UserError, suggestion
from envs.core.record import Record
from verl_ext.evaluation.evaluator import Evaluator, baseline_strategies
from verl_ext.reporting.summary import summarize, with_repeat_metrics
from verl_ext.rollout.runner import EpisodeRunner
from verl_ext.runs.run_folder import BASELINES
from verl_ext.trainer.dataset import CaseRows
from verl_ext.trainer.event_loops import EventLoop
from verl_ext.trainer.run_logger import RunLogger


def _as_text(record: Record) -> str:
    """Return an episode as text, indented so that TensorBoard does not read it as Markdown."""
    turns = (f"{chat.role} / {turn.role}: {turn.content}" for chat in record.episode.chats for turn in chat.messages)
    return "\n\n" + "\n".join(f"    {line}" for turn in turns for line in turn.splitlines())


def _numbered(case: Case, place: int) -> Case:
    logged, patient = case.logged_names()
    return case.model_copy(update={"id": f"{case.id}#{place}"}).logged_as(f"{logged}#{place}", patient)


class Validation:
    def __init__(
        self,
        config: DictConfig,
        runner: EpisodeRunner,
        loop: EventLoop,
        run_logger: RunLogger,
        train: CaseRows,
        val: CaseRows,
    ) -> None:
        self._loop = loop
        self._config, self._runner, self._run_logger, self._train, self._val = config, runner, run_logger, train, val

    def run(self, step: int) -> tuple[dict[str, Any], dict[str, float], list[tuple[str, str, float | None]]]:
        """Play the validation cases, and return the summary, the step's metrics and the episodes for the trackers."""
        cases, rollouts = self._held_out(), self._config.actor_rollout_ref.rollout.val_kwargs.n
        self._run_logger.validating()
        # The trainer waits here, so the weights stay the same even while episodes of later steps are played.
        groups = self._loop.run(self._loop.dispatcher.play_all(cases, rollouts, None))
        records = [record for group in groups for record in group]
        metrics = self._run_logger.validated(records, step)
        outcomes = with_repeat_metrics([record.outcome for record in records])
        summary = summarize(outcomes, self._baselines, self._runner.env.summarize)
        if (wanted := self._config.best_by) not in summary["metrics"]:
            found = list(summary["metrics"])
            raise UserError(f"best_by={wanted} is none of the metrics: {', '.join(found)}.{suggestion(wanted, found)}")
        shown = records[: max(0, self._config.trainer.log_val_generations)]
        episodes = [(each.case.logged_names()[0], _as_text(each), each.reward) for each in shown]
        return {"step": step, **summary}, metrics, episodes

    def _cases(self, rows: CaseRows) -> list[Case]:
        return [self._runner.env.case_of(row) for row in rows.rows]

    def _held_out(self) -> list[Case]:
        """Return the validation cases with distinct ids. Two files may give the same id to different cases."""
        cases = self._cases(self._val)
        counts = Counter(case.id for case in cases)
        return [_numbered(case, place) if counts[case.id] > 1 else case for place, case in enumerate(cases)]

    @cached_property
    def _baselines(self) -> dict[str, list[Outcome]]:
        strategies = baseline_strategies(self._runner, self._cases(self._train))
        evaluator = Evaluator(self._runner, self._held_out(), lambda *_: None, self._run_logger.note)
        return self._loop.run(evaluator.play_strategies("baselines", strategies, Path(self._config.run_dir, BASELINES)))
