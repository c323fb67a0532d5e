"""Let a person at the terminal reply in a role's place, for `medrl play`."""

import hashlib
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_builders.images.decoding import as_png, decode
from envs.core import Env, Message
from envs.core.chat import RoleKind, Speaker
from envs.core.record import Record
from envs.core.scripted import ScriptedSpeaker
from verl_ext.reporting.console import printable
from verl_ext.reporting.tables import Table
from verl_ext.rollout.players import ChatContext, Player


class Person(Player):
    """A person of the kind `policy` has their replies put into the task's format, and is rewarded."""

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


def show_result(record: Record) -> None:
    print(f"\nThe episode ended: {printable(record.stop)}.")
    if record.status == "scored":
        parts = {f"reward/{name}": value for name, value in record.reward_parts.items() if value}
        texts = {name: value for name, value in record.episode.fields.items() if isinstance(value, str)}
        rows = {"reward": record.reward, **parts, **texts, **record.episode.metrics}
        print(Table(["", ""], list(rows.items())).render().partition("\n")[2])
