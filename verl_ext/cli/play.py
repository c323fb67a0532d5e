"""`medrl play`."""

import asyncio
import random
from collections.abc import Sequence

from envs.core.errors import RunFailed, UserError, suggestion
from verl_ext.cli.person import Person, show_result
from verl_ext.cli.staging import print_plan, scratch_folder, staged
from verl_ext.reporting.console import printable
from verl_ext.rollout.stage import Booking
from verl_ext.settings.trial_plan import make_trial_plan


def play_by_hand(arguments: Sequence[str], case_id: str | None) -> None:
    with scratch_folder() as scratch:
        plan = make_trial_plan(arguments, "play", scratch / "data")
        cases = {case.id: case for case in plan.cases}
        if case_id is not None and case_id not in cases:
            raise UserError(f"There is no case {case_id} in {plan.source}.{suggestion(case_id, cases)}")
        case = cases[case_id] if case_id is not None else random.choice(plan.cases)
        print_plan(plan, "you")
        print(printable(f"This is case {case.id}. Type each reply on one line. Ctrl-D leaves."))
        with staged(plan, scratch, Person(plan.env, scratch)) as stage:
            records = []

            async def play() -> None:
                async with stage.connected():
                    await stage.play_each([Booking(0, case, 0)], None, lambda _, record: records.append(record), 1)

            asyncio.run(play())
    if records[0].status == "failed":
        raise RunFailed(str(records[0].error))
    show_result(records[0])
