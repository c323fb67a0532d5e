"""`medrl eval` plays the policy and the baselines on the chosen cases, and writes their summary."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envs.core.two_player import TwoPlayerEnv
from verl_ext.cli.episodes import check_models, load_scorers, open_evaluator, open_runner, print_plan, scratch_folder
from verl_ext.cli.finalize import write_run_report
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.cli.machines import require_machines, review_machines
from verl_ext.cli.reward_trial import try_custom_rewards
from verl_ext.evaluation.evaluator import Evaluator, TooManyFailures
from verl_ext.evaluation.strategies import baseline_strategies
from verl_ext.planning.build import make_plan
from verl_ext.planning.former_defaults import runs_of
from verl_ext.planning.plan import Plan
from verl_ext.reporting.repeats import with_repeat_metrics
from verl_ext.reporting.summary import summarize
from verl_ext.reporting.tables import groups_table, summary_table
from verl_ext.runs.run_folder import BASELINES, INTERACTIONS, SUMMARY, write_json


def check_eval(arguments: Sequence[str]) -> None:
    with scratch_folder() as scratch:
        plan = make_plan(arguments, "eval", scratch / "data")
        name_folders([plan], multirun=False)
        check_models(plan, scratch)
        review_machines(plan)
        lacking = require_machines(plan)
        try_custom_rewards(plan, load_scorers(plan, only_to_check=True))
    print_plan(plan, plan.policy_name)
    print("\n".join([*lacking, "The config, the data and the models are in order."]))


def evaluate(arguments: Sequence[str], multirun: bool, force: bool) -> None:
    with scratch_folder() as root:
        runs = runs_of(arguments, "eval", multirun)
        scratches = [root / str(number) for number in range(len(runs))]
        plans = [make_plan(run, "eval", each / "data") for run, each in zip(runs, scratches, strict=True)]
        name_folders(plans, multirun)
        for plan, scratch in zip(plans, scratches, strict=True):
            with open_run(plan, scratch / "data", force) as (folder, _):
                print_plan(plan, plan.policy_name)
                (folder / SUMMARY).unlink(missing_ok=True)  # It marks an evaluation as finished.
                with open_runner(plan, scratch) as runner, open_evaluator(plan, runner, folder) as evaluator:
                    summary = asyncio.run(_evaluation(plan, evaluator, folder))
                report(summary, ("reward", *plan.env.headline), folder)


async def _evaluation(plan: Plan, evaluator: Evaluator, folder: Path) -> dict[str, Any]:
    strategies = baseline_strategies(evaluator.runner, plan.train)
    async with evaluator.runner.connected():
        rollouts = plan.config.actor_rollout_ref.rollout.val_kwargs.n
        outcomes = await evaluator.play_policy(folder / INTERACTIONS, rollouts)
        baselines = await evaluator.play_strategies("baselines", strategies, folder / BASELINES)
    if all(outcome.status != "scored" for outcome in outcomes):
        raise TooManyFailures("No episode was scored: all were void or failed")
    if isinstance(plan.env, TwoPlayerEnv):
        places = {case.id: place for place, case in enumerate(plan.cases)}
        for name, text in plan.env.result_files(sorted(outcomes, key=lambda each: places[each.case])).items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    return summarize(with_repeat_metrics(outcomes), baselines, plan.env.summarize)


def report(summary: dict[str, Any], headline: Sequence[str], folder: Path) -> None:
    count = f"{summary['episodes']} episodes, {summary['failed']} failed"
    whole, groups = summary_table(summary, headline), groups_table(summary, list(summary["metrics"]))
    page = [count, whole.render("markdown"), *([groups.render("markdown")] if groups.rows else [])]
    (folder / "summary.md").write_text("\n\n".join(page) + "\n", encoding="utf-8", errors="backslashreplace")
    write_json(folder / SUMMARY, summary)
    write_run_report(folder)
    print(f"\n{whole.render()}")
    if groups.rows:
        print(f"\n{groups_table(summary, [name for name in headline if name in summary['metrics']][:2]).render()}")
    print(f"\n{count}. Results are in {folder}")
