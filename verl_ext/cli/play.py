"""`medrl play` runs one episode in which the user writes the replies of the policy, or of another role."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import replace

from envs.core.errors import RunFailed, UserError, suggestion
from verl_ext.cli.episodes import open_runner, print_plan, scratch_folder
from verl_ext.cli.person import Person, show_result
from verl_ext.planning.build import make_plan
from verl_ext.reporting.console import printable
from verl_ext.rollout.runner import RolloutRequest


def play_by_hand(arguments: Sequence[str], case_id: str | None, role: str | None = None) -> None:
    with scratch_folder() as scratch:
        plan = make_plan(arguments, "eval" if role else "play", scratch / "data", person=role)
        cases = {name: case for case in plan.cases for name in (case.logged_names()[0], case.id)}
        if case_id is not None and case_id not in cases:
            raise UserError(f"There is no case {case_id} in {plan.source}.{suggestion(case_id, cases)}")
        case = cases[case_id] if case_id is not None else random.choice(plan.cases)
        print_plan(plan, plan.policy_name if role else "you")
        print(printable(f"This is case {case.id}. Type each reply on one line. Ctrl-D leaves."))
        person = Person(plan.env, scratch, "scripted" if role else "policy")
        with open_runner(plan, scratch, None if role else person) as opened:
            runner = replace(opened, players={**opened.players, role: person}) if role else opened
            requests, records = [RolloutRequest(0, case, 0)], []

            async def play() -> None:
                async with runner.connected():
                    await runner.play_each(requests, None, lambda _, record: records.append(record), 1)

            asyncio.run(play())
    if records[0].status == "failed":
        raise RunFailed(str(records[0].error))
    if role and all(chat.role != role for chat in records[0].episode.chats):
        raise UserError(f"The {role} had no turn in this episode, which follows the rules of `medrl eval`.")
    show_result(records[0])
