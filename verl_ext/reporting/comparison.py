"""Compare systems (runs, or pools of runs), pairing each case by case with the first that has its cases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean, stdev

from data_builders.pseudonyms import KEY_FILE, PSEUDONYM
from envs.core import Env, Outcome
from verl_ext.registry import stored_env_class
from verl_ext.reporting.bootstrap import Corpus, Estimate, corpus_intervals, interval
from verl_ext.reporting.completeness import cut_short
from verl_ext.reporting.summary import means, scored
from verl_ext.reporting.systems import System
from verl_ext.runs.run_folder import INTERACTIONS


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    pairs: int
    higher: int | None = None
    lower: int | None = None


@dataclass(frozen=True)
class Cell:
    group: str | None
    metric: str
    system: str
    cases: int
    estimate: Estimate
    sd_over_runs: float | None
    difference: Difference | None
    reference: str | None
    """The system from which the difference is taken."""


def by_case(outcomes: Sequence[Outcome], metric: str) -> dict[tuple[str, str], float]:
    """Return a metric's mean over each case's rollouts and seeds, by patient and case."""
    values = defaultdict(list)
    for outcome in outcomes:
        if metric in outcome.metrics:
            values[outcome.patient, outcome.case].append(outcome.metrics[metric])
    return {case: fmean(some) for case, some in sorted(values.items())}


def references(systems: Sequence[System]) -> dict[str, System]:
    """Return, by a system's name, the first system before it that has played some of its cases."""
    cases = [{(each.patient, each.case) for each in system.outcomes} for system in systems]
    found: dict[str, System] = {}
    for (earlier, theirs), (later, own) in combinations(zip(systems, cases, strict=True), 2):
        if not own.isdisjoint(theirs):
            found.setdefault(later.name, earlier)
    return found


def compare(systems: Sequence[System], by_group: bool) -> list[Cell]:
    groups = sorted({each.group for system in systems for each in system.outcomes if each.group}) if by_group else []
    paired = references(systems)
    return [cell for group in [None, *groups] for cell in _cells(systems, paired, group)]


def _cells(systems: Sequence[System], paired: Mapping[str, System], group: str | None) -> Iterator[Cell]:
    def members(outcomes: Sequence[Outcome]) -> list[Outcome]:
        return [each for each in scored(outcomes) if group is None or each.group == group]

    for system in systems:
        own, task = members(system.outcomes), system.runs[0].env_name
        corpus, changes = stored_env_class(task).summarize, {}
        of_runs = [means(members(run.outcomes), corpus) for run in system.runs]
        if reference := paired.get(system.name):
            shared = corpus if reference.runs[0].env_name == task else Env.summarize
            changes = differences(own, members(reference.outcomes), shared)
        for metric, estimate in over_cases(own, corpus).items():
            cases = len(by_case(own, metric) or by_case(own, "reward"))
            values = [found[metric] for found in of_runs if metric in found]
            spread = stdev(values) if len(values) > 1 else None
            yield Cell(
                group,
                metric,
                system.name,
                cases,
                estimate,
                spread,
                changes.get(metric),
                reference.name if reference else None,
            )


def over_cases(outcomes: Sequence[Outcome], corpus: Corpus) -> dict[str, Estimate]:
    """Return each metric's estimate. A case counts once however many runs have it, as it does in a difference."""
    found = {}
    for metric in dict.fromkeys(name for outcome in outcomes for name in outcome.metrics):
        values = by_case(outcomes, metric)
        found[metric] = interval(list(values.values()), [patient for patient, _ in values])
    return found | corpus_intervals(corpus, outcomes)


def differences(
    own: Sequence[Outcome], first: Sequence[Outcome], corpus: Corpus, only: str | None = None
) -> dict[str, Difference]:
    paired = {}
    for metric in [only] if only else {name for outcome in own for name in outcome.metrics}:
        before = by_case(first, metric)
        if gaps := {case: value - before[case] for case, value in by_case(own, metric).items() if case in before}:
            values = list(gaps.values())
            higher, lower = (sum(sign * gap > 1e-9 for gap in values) for sign in (1, -1))
            paired[metric] = Difference(interval(values, [patient for patient, _ in gaps]), len(gaps), higher, lower)
    common = by_case(own, "reward").keys() & by_case(first, "reward").keys()
    own, first = ([each for each in side if (each.patient, each.case) in common] for side in (own, first))
    found = corpus_intervals(corpus, own, minus=first)
    return paired | {metric: Difference(estimate, len(common)) for metric, estimate in found.items()}


def caveats(systems: Sequence[System]) -> Iterator[str]:
    """Yield the caveats that a reader of the comparison should know."""
    paired = references(systems)
    for system in systems:
        if len(system.runs) > 1:
            models = list(dict.fromkeys(run.model for run in system.runs if run.model))
            named = f" Their models are {', '.join(models)}." * (len(models) > 1)
            yield f"{system.name} pools {len(system.runs)} runs, as seeds or folds.{named}"
        if any(run.chosen_on_these_cases for run in system.runs):
            yield f"The checkpoint of {system.name} was chosen on these very cases. Publish the test split."
        for run in (run for run in system.runs if run.player == "eval"):
            if cut := cut_short(run.folder / INTERACTIONS, loops_are_final=False).total():
                yield f"A limit on tokens cut {cut} of the {len(run.outcomes)} episodes short in {run.folder}."
        if system is not systems[0] and system.name not in paired:
            yield f"{system.name} has no case in common with the columns before it, so no difference is given."
            gone = {run.data.name for each in systems for run in each.runs if not run.data.rows}
            yield from (
                f"Restore {name} as it was played, if it may hold such cases or a fold." for name in sorted(gone)
            )
            if any(PSEUDONYM.search(outcome.case) for each in systems for outcome in each.outcomes):
                yield f"Some cases are known only by pseudonyms. Restore the {KEY_FILE} that lay beside their data."
        first = paired.get(system.name, system)
        usual = first.runs[0].conditions
        odd = {
            key for run in system.runs for key in usual | run.conditions if usual.get(key) != run.conditions.get(key)
        }
        if odd:
            yield f"{system.name} differs from {first.runs[0].folder} in {', '.join(sorted(odd))}."
