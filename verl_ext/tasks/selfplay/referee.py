"""`medrl referee` measures how often self-play's referee agrees with labelled pairs of notes."""

import asyncio
from collections.abc import Sequence
from typing import Any, cast

from envs.core import SILENCE, Outcome
from envs.core.errors import UserError
from envs.selfplay import referee
from envs.selfplay.agreement import Agreement, Pair, pairs
from envs.selfplay.env import SelfPlay
from envs.selfplay.review import NEEDS_THE_SAMPLE
from verl_ext.cli.episodes import open_evaluator, open_runner, scratch_folder
from verl_ext.cli.evaluation import report
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.planning.build import make_plan
from verl_ext.planning.plan import Plan
from verl_ext.reporting.completeness import failures, with_completeness
from verl_ext.reporting.console import printable
from verl_ext.reporting.summary import summarize
from verl_ext.rollout.players import StrategyPlayer
from verl_ext.runs.run_folder import INTERACTIONS
from verl_ext.settings.sections import roles


def measure_referee(arguments: Sequence[str]) -> None:
    with scratch_folder() as scratch:
        plan = _on_pairs(make_plan(arguments, "referee", scratch / "data"))
        name_folders([plan])
        with open_run(plan, scratch / "data", force=False) as (folder, _):
            lines = [f"Roles: {plan.describe_role('referee')}", f"Pairs: {len(plan.cases)} from {plan.source}"]
            print(printable("\n".join([*lines, *plan.remarks])), flush=True)
            with (
                open_runner(plan, scratch, StrategyPlayer(SILENCE.reply)) as runner,
                open_evaluator(plan, runner, folder) as evaluator,
            ):

                async def play() -> list[Outcome]:
                    async with runner.connected():
                        return await evaluator.play_policy(folder / INTERACTIONS, rollouts=1)

                outcomes = asyncio.run(play())
            summary = summarize(outcomes, {}, plan.env.summarize)
            report(with_completeness(summary, list(failures({"the referee": outcomes}))), plan.env.headline, folder)


def _on_pairs(plan: Plan) -> Plan:
    if not isinstance(plan.env, SelfPlay):
        raise UserError("Only self-play has a referee. Add experiment=selfplay.")
    if (role := roles(plan.config).get("referee")) is None or role.kind == "policy":
        raise UserError("There is no referee to measure. Set roles.referee.kind to served or api.")
    found: list[Pair] = list(pairs(cast(Any, plan.cases)))
    if not found:
        raise UserError(f"There are no labelled pairs in {plan.source}. Build some with `medrl data medec` or `notes`.")
    if role.kind == "scripted" and (real := next((pair for pair in found if not referee.knows(pair.source)), None)):
        raise UserError(NEEDS_THE_SAMPLE.format(case=real.source.id))
    plan.env, plan.cases = Agreement(plan.env), found
    return plan
