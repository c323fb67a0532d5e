"""`medrl eval` plays the policy and the baselines on the chosen cases, and writes their summary."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from envs.core.errors import RunFailed, UserError
from envs.core.two_player import TwoPlayerEnv
from verl_ext.cli.episodes import check_models, load_scorers, open_evaluator, open_runner, print_plan, scratch_folder
from verl_ext.cli.finalize import write_run_report
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.cli.machines import require_machines, review_machines
from verl_ext.cli.reward_trial import try_custom_rewards
from verl_ext.evaluation.evaluator import Evaluator, TooManyFailures
from verl_ext.evaluation.strategies import baseline_strategies
from verl_ext.planning.build import make_plan
from verl_ext.planning.overrides import runs_of
from verl_ext.planning.plan import Plan
from verl_ext.reporting.completeness import cut_short, failures, with_completeness
from verl_ext.reporting.repeats import with_repeat_metrics
from verl_ext.reporting.summary import summarize
from verl_ext.reporting.tables import Table, groups_table, summary_table
from verl_ext.runs.run_folder import BASELINES, INTERACTIONS, SUMMARY, write_json
from verl_ext.settings.sections import roles

_TABLES = "summary.md"


def check_eval(arguments: Sequence[str]) -> None:
    with scratch_folder() as scratch:
        plan = make_plan(arguments, "eval", scratch / "data")
        name_folders([plan])
        check_models(plan, scratch)
        review_machines(plan)
        lacking = require_machines(plan)
        try_custom_rewards(plan, load_scorers(plan, only_to_check=True))
    if plan.short_caps:
        raise UserError(*plan.short_caps)
    print_plan(plan, plan.policy_name)
    print("\n".join([*lacking, "The config, the data and the models are in order."]))


def evaluate(arguments: Sequence[str], multirun: bool, force: bool) -> None:
    with scratch_folder() as root:
        runs = runs_of(arguments, multirun)
        scratches = [root / str(number) for number in range(len(runs))]
        plans = [make_plan(run, "eval", each / "data") for run, each in zip(runs, scratches, strict=True)]
        name_folders(plans)
        incomplete = []
        for plan, scratch in zip(plans, scratches, strict=True):
            with open_run(plan, scratch / "data", force) as (folder, _):
                print_plan(plan, plan.policy_name)
                for name in (SUMMARY, _TABLES):  # They mark an evaluation as finished.
                    (folder / name).unlink(missing_ok=True)
                with open_runner(plan, scratch) as runner, open_evaluator(plan, runner, folder) as evaluator:
                    summary = asyncio.run(_evaluation(plan, evaluator, folder))
                try:
                    _report(summary, ("reward", *plan.env.headline), folder)
                except RunFailed as error:  # The other runs of a sweep are still worth having.
                    incomplete.append(f"{error}\nTo resume it, and play what has failed: medrl eval run_dir={folder}")
        if incomplete:
            raise RunFailed("\n".join(incomplete))


async def _evaluation(plan: Plan, evaluator: Evaluator, folder: Path) -> dict[str, Any]:
    strategies = baseline_strategies(evaluator.runner, plan.train)
    async with evaluator.runner.connected():
        rollouts = plan.config.actor_rollout_ref.rollout.val_kwargs.n
        outcomes = await evaluator.play_policy(folder / INTERACTIONS, rollouts)
        baselines = await evaluator.play_strategies("baselines", strategies, folder / BASELINES)
    if all(outcome.status != "scored" for outcome in outcomes):
        raise TooManyFailures("No episode was scored: all were void or failed")
    summary = summarize(with_repeat_metrics(outcomes), baselines, plan.env.summarize)
    summary["scripted_roles"] = [name for name, role in roles(plan.config).items() if role.kind == "scripted"]
    reasons = [*failures({"the policy": outcomes, **baselines}), *_cuts(plan, folder, len(outcomes), evaluator)]
    if isinstance(plan.env, TwoPlayerEnv) and not reasons:
        places = {case.id: place for place, case in enumerate(plan.cases)}
        ordered = sorted(outcomes, key=lambda each: places[each.case])
        logged = [replace(each, case=plan.cases[places[each.case]].logged_names()[0]) for each in ordered]
        for name, text in plan.env.result_files(logged).items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    return with_completeness(summary, reasons)


def _cuts(plan: Plan, folder: Path, episodes: int, evaluator: Evaluator) -> Iterator[str]:
    """Yield why the limits on tokens have decided the score, if they have. A few cut replies are only noted."""
    greedy = plan.local_policy and not plan.config.actor_rollout_ref.rollout.val_kwargs.temperature
    if limits := cut_short(folder / INTERACTIONS, loops_are_final=greedy):
        caps = ((key, OmegaConf.select(plan.config, key)) for key in limits)
        named = " and ".join(f"{key}={cap}" if cap else f"the server's own limit ({key})" for key, cap in caps)
        said = f"In {limits.total()} of {episodes} episodes the policy was cut short by {named}."
        if limits.total() <= plan.config.token_caps.max_cut_share * episodes:
            evaluator.on_note(said)
        else:
            yield (
                f"{said} Raise that in a new run_dir. To score the model under this limit on purpose, resume it with "
                "token_caps.max_cut_share=1."
            )


def _report(summary: dict[str, Any], headline: Sequence[str], folder: Path) -> None:
    whole, groups = summary_table(summary, headline), groups_table(summary, list(summary["metrics"]))
    write_results(summary, [whole, *([groups] if groups.rows else [])], folder)
    print(f"\n{whole.render()}")
    if groups.rows:
        print(f"\n{groups_table(summary, [name for name in headline if name in summary['metrics']][:2]).render()}")
    print(f"\n{summary['episodes']} episodes. Results are in {folder}")


def write_results(summary: dict[str, Any], tables: Sequence[Table], folder: Path) -> None:
    """Write an evaluation's results. Raise `RunFailed` if it is incomplete, and so has none."""
    if not (reasons := summary.get("incomplete")):
        page = [f"{summary['episodes']} episodes", *(table.render("markdown") for table in tables)]
        (folder / _TABLES).write_text("\n\n".join(page) + "\n", encoding="utf-8", errors="backslashreplace")
    write_json(folder / SUMMARY, summary)
    write_run_report(folder)
    if reasons:
        raise RunFailed("\n  - ".join([f"The evaluation in {folder} is incomplete, and gives no score.", *reasons]))
