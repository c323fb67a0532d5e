"""Play labelled replies in the policy's place, and measure how well what they are paid agrees with their labels."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

from data_builders.task import Task
from envs.core import Case, Episode, Outcome, Strategy
from envs.core.episode import FINAL_ANSWER, Record
from envs.core.errors import UserError, suggestion
from rewards.detection import cohens_kappa
from verl_ext.reporting.summary import Corpus, Estimate, scored, summarize
from verl_ext.rollout.runner import EpisodeRunner, RolloutRequest

METRICS = ("accuracy", "kappa", "false_pay", "missed_pay")
_Z = NormalDist().inv_cdf(0.975)


class LabelledReply(Case):
    """A table's row: a reply to a case, and whether people found it right. Its id is its place in the table."""

    case: Case
    rollout: int
    """The number of earlier rows with the same case."""
    grade: str
    """What grades it: `reward`, `reward/PART` or a metric. If empty, the episode's final answer, or else `reward`."""
    reply: str
    reference: str | None
    """The reply that earns full marks. If None, the task's oracle gives it."""
    label: bool
    shown: dict[str, str]
    """The row's own cells, for the list of disagreements."""


def compare_with_label(episode: Episode, label: bool, paid: bool | None) -> None:
    """Record a grader's decision beside the label. One that abstains (None) pays nothing, and agrees with no label."""
    episode.log(labelled_right=label, paid=paid)
    episode.measure(accuracy=paid == label, **{"missed_pay": not paid} if label else {"false_pay": bool(paid)})


@dataclass(frozen=True, kw_only=True)
class AgreementRunner(EpisodeRunner):
    """A runner whose cases are labelled replies. The task's own `play` grades each, as it grades the policy's."""

    task: Task
    threshold: float
    oracle: Callable[[], Strategy]
    _references: dict[tuple[str, str | None], asyncio.Future[Record]] = field(default_factory=dict)

    async def play_one(self, request: RolloutRequest, step: int | None) -> Record:
        row = request.case
        assert isinstance(row, LabelledReply)
        record = await self._play(row.case, _saying(row.reply), step)
        record = replace(record, case=row.case.model_copy(update={"group": row.group}), rollout=row.rollout)
        episode = record.episode
        episode.log(row={"place": row.id, **row.shown})
        if record.status != "scored":
            return record
        grade, reference = row.grade or ("" if FINAL_ANSWER in episode.fields else "reward"), None
        if grade.partition("/")[0] == "reward":
            reference = await self._reference(row, step)
            if reference.status != "scored":
                cause = reference.error and f"in grading the reference, {reference.error}"
                return replace(record, status=reference.status, stop=reference.stop, error=cause)
        # A declared part may be missing, where even the reference is unreadable.
        if grade and not (reference and grade in self.task.grades.values()):
            _require(grade, reference or record)
        label, share = self.task.judged(episode.fields, row.label, _share(grade, record, reference))
        episode.metrics = {f"task/{name}": value for name, value in episode.metrics.items()}
        episode.log(share=share)
        compare_with_label(episode, label, share >= self.threshold - 1e-9)
        if reference:
            episode.measure(reference_unpaid=_earned(grade, reference) <= 0)
        return record

    async def _play(self, case: Case, strategy: Strategy, step: int | None) -> Record:
        return await EpisodeRunner.play_one(self.with_strategy(strategy), RolloutRequest(0, case, 0), step)

    def _reference(self, row: LabelledReply, step: int | None) -> asyncio.Future[Record]:
        """Return the episode of the row's reference, which is played once for all rows that share it."""
        if (key := (row.case.id, row.reference)) not in self._references:
            strategy = self.oracle() if row.reference is None else _saying(row.reference)
            self._references[key] = asyncio.ensure_future(self._play(row.case, strategy, step))
        return self._references[key]


def _saying(reply: str) -> Strategy:
    return Strategy("labelled reply", "honest", lambda _: reply)


def _earned(grade: str, record: Record) -> float:
    """Return the reward, or one part of it. A part that was not given, as for a missing answer, is 0."""
    return sum(value for name, value in record.reward_parts.items() if grade in ("reward", f"reward/{name}"))


def _require(grade: str, record: Record) -> None:
    known = ["reward", *(f"reward/{part}" for part in record.reward_parts), *record.episode.metrics]
    if grade not in known:
        raise UserError(
            f"Case {record.case.logged_names()[0]} has no {grade} to grade by. It has {', '.join(known)}."
            f"{suggestion(grade, known)} Choose with --grade."
        )


def _share(grade: str, record: Record, reference: Record | None) -> float:
    """Return the share of full marks that a reply earns. A metric is one already, and a reward is the reference's."""
    if not grade:
        return float(record.episode.fields[FINAL_ANSWER]["correct"])
    if reference is None:
        return record.episode.metrics[grade]
    earned, full = _earned(grade, record), _earned(grade, reference)
    if full > 0:
        return earned / full
    # A whole reward may be all costs, of which 0 is the best. A part that pays even the reference nothing pays nobody.
    return float(earned > full or (grade == "reward" and earned == full))


def summarize_agreement(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, Any]:
    """Return the summary of episodes that `compare_with_label` has measured. What is undefined is left out."""

    def with_kappa(some: Sequence[Outcome]) -> dict[str, float]:
        pairs = [(each.fields["labelled_right"], each.fields["paid"]) for each in some]
        both_labels = len({label for label, _ in pairs}) == 2
        return {**corpus(some), **({"kappa": cohens_kappa(pairs)} if both_labels else {})}

    summary = summarize(outcomes, {}, with_kappa)
    for group, part in [(None, summary), *summary["groups"].items()]:
        members = [each for each in scored(outcomes) if group in (None, each.group)]
        for name in {"accuracy", "false_pay", "missed_pay"} & part["metrics"].keys():
            patients = [each.patient for each in members if name in each.metrics]
            part["metrics"][name] = _at_least_wilsons(part["metrics"][name], patients)
        if (kappa := part["metrics"].get("kappa")) and kappa["low"] is None:
            kappa |= _kappas_ends(part["metrics"]["accuracy"], members)
    return summary


def _kappas_ends(accuracy: Estimate, outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Return kappa at each end of accuracy's interval, for where a bootstrap has none, as when all rows agree."""
    labels, paid = (Counter(each.fields[name] for each in outcomes) for name in ("labelled_right", "paid"))
    by_chance = sum(count * paid[label] for label, count in labels.items()) / len(outcomes) ** 2
    ends = {"low": accuracy["low"], "high": accuracy["high"]}
    return {name: max(-1.0, ((end or 0.0) - by_chance) / (1 - by_chance)) for name, end in ends.items()}


def _at_least_wilsons(rate: Estimate, patients: Sequence[str]) -> Estimate:
    """Widen a rate's interval to Wilson's. A bootstrap's is too narrow near 0 and 1, and there it has none.

    Without a bootstrap, nothing shows how alike a patient's rows are, so they count as one.
    """
    mean, count = rate["mean"], len(set(patients) if rate["low"] is None else patients)
    centre, half = mean * count + _Z**2 / 2, _Z * (count * mean * (1 - mean) + _Z**2 / 4) ** 0.5
    ends = [(centre + side * half) / (count + _Z**2) for side in (-1, 1)]
    ends += [end for end in (mean, rate["low"], rate["high"]) if end is not None]
    return {"mean": mean, "low": max(0.0, min(ends)), "high": min(1.0, max(ends))}
