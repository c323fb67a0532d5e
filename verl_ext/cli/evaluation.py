"""`medrl eval`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envs.core.contest import Contest
from verl_ext.cli.aftermath import leave_report
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.cli.placing import refuse_or_tell, review_machines
from verl_ext.cli.staging import check_models, load_scorers, open_trial, print_plan, scratch_folder, staged
from verl_ext.evaluation.strategies import baseline_strategies
from verl_ext.evaluation.summary import summarize
from verl_ext.evaluation.trial import TooManyFailures, Trial
from verl_ext.reporting.run_folder import BASELINES, INTERACTIONS, SUMMARY, write_json
from verl_ext.reporting.tables import groups_table, summary_table
from verl_ext.settings.former_defaults import runs_of
from verl_ext.settings.trial_plan import TrialPlan, make_trial_plan


def check_eval(arguments: Sequence[str]) -> None:
    with scratch_folder() as scratch:
        plan = make_trial_plan(arguments, "eval", scratch / "data")
        name_folders([plan], multirun=False)
        check_models(plan, scratch)
        review_machines(plan)
        lacking = refuse_or_tell(plan)
        load_scorers(plan, only_to_check=True)
    print_plan(plan, plan.policy_name)
    print("\n".join([*lacking, "The config, the data and the models are in order."]))


def evaluate(arguments: Sequence[str], multirun: bool, force: bool) -> None:
    with scratch_folder() as root:
        runs = runs_of(arguments, "eval", multirun)
        scratches = [root / str(number) for number in range(len(runs))]
        plans = [make_trial_plan(run, "eval", each / "data") for run, each in zip(runs, scratches, strict=True)]
        name_folders(plans, multirun)
        for plan, scratch in zip(plans, scratches, strict=True):
            with open_run(plan, scratch / "data", force) as (folder, _):
                print_plan(plan, plan.policy_name)
                (folder / SUMMARY).unlink(missing_ok=True)  # It marks an evaluation as finished.
                with staged(plan, scratch) as stage, open_trial(plan, stage, folder) as trial:
                    summary = asyncio.run(_evaluation(plan, trial, folder))
                report(summary, ("reward", *plan.env.headline), folder)


async def _evaluation(plan: TrialPlan, trial: Trial, folder: Path) -> dict[str, Any]:
    strategies = baseline_strategies(trial.stage, plan.train)
    async with trial.stage.connected():
        outcomes = await trial.play_policy(folder / INTERACTIONS, plan.config.actor_rollout_ref.rollout.val_kwargs.n)
        baselines = await trial.play_strategies("baselines", strategies, folder / BASELINES)
    if all(outcome.status != "scored" for outcome in outcomes):
        raise TooManyFailures("No episode was scored: all were void or failed")
    if isinstance(plan.env, Contest):
        places = {case.id: place for place, case in enumerate(plan.cases)}
        for name, text in plan.env.result_files(sorted(outcomes, key=lambda each: places[each.case])).items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    return summarize(outcomes, baselines, plan.env.summarize)


def report(summary: dict[str, Any], headline: Sequence[str], folder: Path) -> None:
    count = f"{summary['episodes']} episodes, {summary['failed']} failed"
    whole, groups = summary_table(summary, headline), groups_table(summary, list(summary["metrics"]))
    page = [count, whole.render("markdown"), *([groups.render("markdown")] if groups.rows else [])]
    (folder / "summary.md").write_text("\n\n".join(page) + "\n", encoding="utf-8", errors="backslashreplace")
    write_json(folder / SUMMARY, summary)
    leave_report(folder)
    print(f"\n{whole.render()}")
    if groups.rows:
        print(f"\n{groups_table(summary, [name for name in headline if name in summary['metrics']][:2]).render()}")
    print(f"\n{count}. Results are in {folder}")
