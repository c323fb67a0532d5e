"""A person in the policy's seat, for `medrl play`."""

import signal
from collections.abc import Sequence
from typing import Any

from envs.core import Env, Message
from envs.core.chat import RoleKind, Speaker
from envs.core.record import Record
from envs.core.scripted import ScriptedSpeaker
from verl_ext.reporting.console import printable
from verl_ext.reporting.tables import Table
from verl_ext.rollout.players import Player, Seat


class Person(Player):
    kind: RoleKind = "policy"

    def __init__(self, env: Env[Any]) -> None:
        self._env = env

    def speaker(self, seat: Seat) -> Speaker:
        def answer(messages: Sequence[Message]) -> str:
            for message in messages[-1:] if any(each.role == "assistant" for each in messages) else messages:
                images = f" [{len(message.images)} image(s)]" if message.images else ""
                print(f"\n{printable(message.content)}{images}")
            # asyncio's handler would wait for the end of the line.
            usual = signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                return self._env.typed(input(f"\n{seat.role}> "))
            except (EOFError, KeyboardInterrupt):
                seat.episode.void("you left")
            finally:
                signal.signal(signal.SIGINT, usual)

        return ScriptedSpeaker(answer)


def show_result(record: Record) -> None:
    print(f"\nThe episode ended: {printable(record.stop)}.")
    if record.status == "scored":
        parts = {f"reward/{name}": value for name, value in record.reward_parts.items() if value}
        told = {name: value for name, value in record.episode.fields.items() if isinstance(value, str)}
        rows = {"reward": record.reward, **parts, **told, **record.episode.metrics}
        print(Table(["", ""], list(rows.items())).render().partition("\n")[2])
