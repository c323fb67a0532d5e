"""`medrl audit` plays scripted strategies to test whether the reward can be earned without the skill."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from envs.core import SILENCE
from envs.core.errors import RunFailed
from verl_ext.cli.episodes import open_evaluator, open_runner, print_plan, scratch_folder
from verl_ext.cli.finalize import write_run_report
from verl_ext.cli.folders import name_folders, open_run
from verl_ext.evaluation.strategies import all_strategies
from verl_ext.planning.build import make_plan
from verl_ext.reporting import audit
from verl_ext.reporting.completeness import failures
from verl_ext.reporting.console import printable
from verl_ext.reporting.summary import summarize
from verl_ext.reporting.tables import Table
from verl_ext.rollout.players import StrategyPlayer
from verl_ext.runs.run_folder import INTERACTIONS, SUMMARY, write_json
from verl_ext.settings.sections import roles

_COLUMNS = ("kind", "cases", "reward", "share of the lead", "limit", "")


def run_audit(arguments: Sequence[str], with_models: bool) -> bool:
    """Play every strategy, print the ranking, and return whether the reward passes."""
    with scratch_folder() as scratch:
        plan = make_plan(arguments, "audit", scratch / "data", stand_ins=not with_models)
        strategies = all_strategies(plan.env, plan.train)
        audit.require_auditable(type(plan.env).__name__, strategies)
        scripted = [name for name, role in roles(plan.config).items() if role.kind == "scripted"]
        playable = [each for each in strategies if each.needs_model not in scripted]
        name_folders([plan])
        with open_run(plan, scratch / "data", force=False) as (folder, _):
            print_plan(plan, "each strategy in turn")
            # The reward that matters is that of training, with its drawn budgets.
            with (
                open_runner(plan, scratch, StrategyPlayer(SILENCE.reply)) as runner,
                open_evaluator(plan, runner, folder, step=0) as evaluator,
            ):

                async def play() -> dict[str, Any]:
                    async with runner.connected():
                        return await evaluator.play_strategies("episodes", playable, folder / INTERACTIONS)

                played = asyncio.run(play())
            oracle = next(each.name for each in strategies if each.kind == "oracle")
            summary = summarize(played[oracle], {name: own for name, own in played.items() if own}, plan.env.summarize)
            if unscored := [name for name, found in summary["baselines"].items() if not found]:
                raise RunFailed(f"No episode of {unscored[0]} was scored, so it cannot be ranked. See {folder}")
            if failed := list(failures(played)):
                raise RunFailed(f"The audit is incomplete, and gives no verdict. {' '.join(failed)} See {folder}")
            standings = audit.standings(strategies, played)
            findings = [each.finding for each in standings if each.finding]
            verdict = {"passed": not findings, "standings": list(map(asdict, standings))}
            write_json(folder / SUMMARY, summary | {"audit": verdict, "scripted_roles": scripted})
            write_run_report(folder)

    for role, same_role in groupby(standings, lambda each: each.role):
        header = [f"{role}'s strategy" if role else "strategy", *_COLUMNS]
        print(f"\n{Table(header, list(map(_row, same_role))).render()}")
    conclusion = "The reward fails the audit:" if findings else "The reward passes the audit."
    print(printable("\n".join(["", conclusion, *findings])))
    if scripted:
        print(f"No model was tested as the {' or the '.join(scripted)}, which a script played.")
    if unplayed := [each.name for each in strategies if each.needs_model in scripted]:
        print(
            printable(
                f"The verdict leaves out {', '.join(unplayed)}. To play them, name a model and add --with_models."
            )
        )
    print(f"Results are in {folder}")
    return not findings


def _row(each: audit.Standing) -> list[str | float | None]:
    share = "" if each.share_of_lead is None else f"{each.share_of_lead:.1%}"
    limit = "" if each.limit is None else f"{'>=' if each.kind == 'rewording' else '<='} {each.limit:.0%}"
    verdict = f"not played: {each.not_played}" if each.not_played else "FAILS" if each.finding else ""
    return [each.name, each.kind, each.cases, each.reward, share, limit, verdict]
