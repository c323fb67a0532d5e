"""`medrl play`: one episode in which the user writes the replies of the policy, or of another role."""

import hashlib
import random
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_builders.images.decoding import as_png, decode
from envs.core import Env, Message
from envs.core.chat import RoleKind, ScriptedSpeaker, Speaker
from envs.core.episode import Record
from envs.core.errors import RunFailed, UserError, suggestion
from verl_ext.cli.evaluation import open_runner, play_connected, print_plan, scratch_folder
from verl_ext.planning.build import make_plan
from verl_ext.reporting.console import printable
from verl_ext.reporting.tables import Table
from verl_ext.rollout.runner import ChatContext, Player, RolloutRequest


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
            play_connected(plan, runner, lambda: runner.play_each(requests, None, lambda _, it: records.append(it), 1))
    if records[0].status == "failed":
        raise RunFailed(str(records[0].error))
    if role and all(chat.role != role for chat in records[0].episode.chats):
        raise UserError(f"The {role} had no turn in this episode, which follows the rules of `medrl eval`.")
    _show_result(records[0])


class Person(Player):
    """The person at the terminal. As the policy, their replies are put into the task's format, and rewarded."""

    def __init__(self, env: Env[Any], scratch: Path, kind: RoleKind) -> None:
        self._env, self._scratch, self.kind = env, scratch, kind

    def _saved(self, image: bytes) -> Path:
        file = self._scratch / f"{hashlib.sha256(image).hexdigest()[:8]}.png"
        file.write_bytes(as_png(decode(image)))
        return file

    def speaker(self, context: ChatContext) -> Speaker:
        def answer(messages: Sequence[Message]) -> str:
            has_replied = any(each.role == "assistant" and not each.given for each in messages)
            for message in messages[-1:] if has_replied else messages:
                images = "".join(f"\nImage: {self._saved(image)}" for image in message.images)
                print(f"\n{printable(message.content)}{images}")
            # asyncio's handler would wait for the end of the line.
            usual = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                text = input(f"\n{context.role}> ")
                return self._env.typed(text) if self.kind == "policy" else text
            except (EOFError, KeyboardInterrupt):
                context.episode.void("you left")
            finally:
                signal.signal(signal.SIGINT, usual)

        return ScriptedSpeaker(answer)


def _show_result(record: Record) -> None:
    print(f"\nThe episode ended: {printable(record.stop)}.")
    if record.status == "scored":
        parts = {f"reward/{name}": value for name, value in record.reward_parts.items() if value}
        texts = {name: value for name, value in record.episode.fields.items() if isinstance(value, str)}
        rows = {"reward": record.reward, **parts, **texts, **record.episode.metrics}
        print(Table(["", ""], list(rows.items())).render().partition("\n")[2])
