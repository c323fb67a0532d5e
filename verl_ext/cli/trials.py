"""`medrl eval`, `medrl audit` and `medrl play`: episodes without training, in the command's own process."""

import asyncio
import gc
import logging
import os
import random
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from envs.core import SILENCE, Strategy
from envs.core.errors import UserError, suggestion
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.cli.person import Person, show_result
from verl_ext.cli.supervisor import RunFailed
from verl_ext.evaluation import audit
from verl_ext.evaluation.summary import summarize
from verl_ext.evaluation.trial import TooManyFailures, Trial
from verl_ext.reporting.console import TrialDisplay, printable
from verl_ext.reporting.run_folder import BASELINES, INTERACTIONS, SUMMARY, write_json
from verl_ext.reporting.tables import Table, groups_table, summary_table
from verl_ext.rollout.casting import cast
from verl_ext.rollout.players import Player, StrategyPlayer
from verl_ext.rollout.stage import Booking, Stage
from verl_ext.settings.compose import sweep
from verl_ext.settings.environment import PRIVATE
from verl_ext.settings.sections import roles, served_models
from verl_ext.settings.trial_plan import TrialPlan, make_trial_plan
from verl_ext.startup import quick_imports

# At Python's 700, the collector keeps walking through the episodes in play.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def _scratch() -> Iterator[Path]:
    os.environ.update(PRIVATE)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with tempfile.TemporaryDirectory(prefix="medrl-") as temporary:
        yield Path(temporary)


def _check_models(plan: TrialPlan, scratch: Path) -> None:
    if plan.local_policy or served_models(plan.config):
        with warnings.catch_warnings(action="ignore"), quick_imports():
            from verl_ext.rollout import hosting
        scratch.mkdir(exist_ok=True)
        hosting.check(plan.config, plan.env, plan.cases, plan.local_policy, scratch)


@contextmanager
def _staged(plan: TrialPlan, scratch: Path, stand_in: Player | None = None) -> Iterator[Stage]:
    config = plan.config
    if plan.machine_problems:
        raise UserError(*plan.machine_problems)
    if not (plan.local_policy or served_models(config)):
        yield Stage(plan.env, cast(config, plan.env, stand_in or [], {}), config.seed)
        return
    _check_models(plan, scratch)
    from verl_ext.rollout.hosting import host

    with host(config, plan.local_policy, scratch) as servers:
        policy = stand_in or servers.get(config.actor_rollout_ref.model.path, [])
        yield Stage(plan.env, cast(config, plan.env, policy, servers), config.seed)


@contextmanager
def _trial(plan: TrialPlan, stage: Stage, folder: Path, step: int | None = None) -> Iterator[Trial]:
    """The tracebacks of failed episodes go to a file."""
    handler = logging.FileHandler(folder / "errors.log", delay=True, errors="backslashreplace")
    logging.getLogger("envs").addHandler(handler)
    try:
        with TrialDisplay() as display:
            yield Trial(stage, plan.cases, display.advance, display.note, step)
    except TooManyFailures as error:
        raise RunFailed(f"{error}\nThe episodes so far are in {folder}") from None
    except OSError as error:
        raise RunFailed(f"Cannot write to the run's folder {folder}: {error}") from None
    finally:
        logging.getLogger("envs").removeHandler(handler)
        handler.close()


def _strategies(plan: TrialPlan) -> list[Strategy]:
    try:
        return plan.env.strategies(plan.train)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{type(plan.env).__name__}.strategies raised {error!r}, in {place.filename}, line {place.lineno}."
        ) from error


def _print_plan(plan: TrialPlan, policy: str) -> None:
    cast_list = "; ".join(plan.describe_role(name, policy) for name in roles(plan.config))
    lines = [f"Roles: {cast_list}", f"Cases: {len(plan.cases)} of {plan.source}"]
    print(printable("\n".join([*lines, *(f"Note: {note}" for note in plan.notes)])), flush=True)


def check_eval(arguments: Sequence[str]) -> None:
    with _scratch() as scratch:
        plan = make_trial_plan(arguments, "eval", scratch / "data")
        name_folders([plan], multirun=False)
        _check_models(plan, scratch)
    _print_plan(plan, plan.policy_name)
    for problem in plan.machine_problems:
        print(f"Not on this machine: {problem}")
    print("The config, the data and the models are in order.")


def evaluate(arguments: Sequence[str], multirun: bool, force: bool) -> None:
    with _scratch() as root:
        runs = list(sweep(arguments)) if multirun else [list(arguments)]
        scratches = [root / str(number) for number in range(len(runs))]
        plans = [make_trial_plan(run, "eval", each / "data") for run, each in zip(runs, scratches, strict=True)]
        name_folders(plans, multirun)
        for plan, scratch in zip(plans, scratches, strict=True):
            with open_run(plan, scratch / "data", force) as (folder, _):
                _print_plan(plan, plan.policy_name)
                (folder / SUMMARY).unlink(missing_ok=True)  # It marks an evaluation as finished.
                with _staged(plan, scratch) as stage, _trial(plan, stage, folder) as trial:
                    summary = asyncio.run(_evaluation(plan, trial, folder))
                _report(summary, ("reward", *plan.env.headline), folder)


async def _evaluation(plan: TrialPlan, trial: Trial, folder: Path) -> dict[str, Any]:
    strategies = [each for each in _strategies(plan) if each.is_baseline] if plan.train else []
    async with trial.stage.connected():
        outcomes = await trial.play_policy(folder / INTERACTIONS, plan.config.actor_rollout_ref.rollout.val_kwargs.n)
        baselines = await trial.play_strategies("baselines", strategies, folder / BASELINES)
    if all(outcome.status != "scored" for outcome in outcomes):
        raise TooManyFailures("No episode was scored: all were void or failed")
    return summarize(outcomes, baselines, plan.env.summarize)


def _report(summary: dict[str, Any], headline: Sequence[str], folder: Path) -> None:
    count = f"{summary['episodes']} episodes, {summary['failed']} failed"
    whole, groups = summary_table(summary, headline), groups_table(summary, list(summary["metrics"]))
    page = [count, whole.render("markdown"), *([groups.render("markdown")] if groups.rows else [])]
    (folder / "summary.md").write_text("\n\n".join(page) + "\n", encoding="utf-8", errors="backslashreplace")
    write_json(folder / SUMMARY, summary)
    print(f"\n{whole.render()}")
    if groups.rows:
        print(f"\n{groups_table(summary, [name for name in headline if name in summary['metrics']][:2]).render()}")
    print(f"\n{count}. Results are in {folder}")


def run_audit(arguments: Sequence[str], with_models: bool) -> bool:
    """Whether the reward passes."""
    with _scratch() as scratch:
        plan = make_trial_plan(arguments, "audit", scratch / "data", stand_ins=not with_models)
        strategies = _strategies(plan)
        audit.require_auditable(type(plan.env).__name__, strategies)
        name_folders([plan], multirun=False)
        with open_run(plan, scratch / "data", force=False) as (folder, _):
            _print_plan(plan, "each strategy in turn")
            # The reward that matters is that of training, with its drawn budgets.
            with _staged(plan, scratch, StrategyPlayer(SILENCE)) as stage, _trial(plan, stage, folder, step=0) as trial:

                async def play() -> dict[str, Any]:
                    async with stage.connected():
                        return await trial.play_strategies("episodes", strategies, folder / INTERACTIONS)

                played = asyncio.run(play())
            oracle = next(each.name for each in strategies if each.kind == "oracle")
            summary = summarize(played[oracle], played, plan.env.summarize)
            if unscored := [name for name, found in summary["baselines"].items() if not found]:
                raise RunFailed(f"No episode of {unscored[0]} was scored, so it cannot be ranked. See {folder}")
            standings = audit.standings(strategies, {name: m["reward"] for name, m in summary["baselines"].items()})
            findings = [each.finding for each in standings if each.finding]
            verdict = {"passed": not findings, "standings": list(map(asdict, standings))}
            write_json(folder / SUMMARY, summary | {"audit": verdict})

    rows = [
        [
            s.name,
            s.kind,
            s.reward,
            "" if s.share_of_lead is None else f"{s.share_of_lead:.1%}",
            "FAILS" if s.finding else "",
        ]
        for s in standings
    ]
    print(f"\n{Table(['strategy', 'kind', 'reward', 'share of the lead', ''], rows).render()}\n")
    print(
        printable("\n".join(["The reward fails the audit:", *findings])) if findings else "The reward passes the audit."
    )
    print(f"Results are in {folder}")
    return not findings


def play_by_hand(arguments: Sequence[str], case_id: str | None) -> None:
    with _scratch() as scratch:
        plan = make_trial_plan(arguments, "play", scratch / "data")
        cases = {case.id: case for case in plan.cases}
        if case_id is not None and case_id not in cases:
            raise UserError(f"There is no case {case_id} in {plan.source}.{suggestion(case_id, cases)}")
        case = cases[case_id] if case_id is not None else random.choice(plan.cases)
        _print_plan(plan, "you")
        print(printable(f"This is case {case.id}. Type each reply on one line. Ctrl-D leaves."))
        with _staged(plan, scratch, Person(plan.env)) as stage:
            records = []

            async def play() -> None:
                async with stage.connected():
                    await stage.play_each([Booking(0, case, 0)], None, lambda _, record: records.append(record), 1)

            asyncio.run(play())
    if records[0].status == "failed":
        raise RunFailed(str(records[0].error))
    show_result(records[0])
