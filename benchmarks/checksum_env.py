"""The benchmark's task as a MedRL environment: one prompt, one reply, and a checksum for a reward."""

import runpy
from pathlib import Path

from envs.core import Case, Env, Episode, Message

# An environment's file is loaded by location, so it cannot import its neighbours.
reward = runpy.run_path(str(Path(__file__).with_name("workloads.py")))["reward"]


class Note(Case):
    text: str
    image: Path | None = None
    delays: tuple[float, ...] = ()
    """The seconds that a mock judge is to take over each rollout."""


class Checksum(Env[Note]):
    ability = "checksum"
    roles = ("reader", "judge")
    case_type = Note

    async def play(self, case: Note, episode: Episode) -> None:
        reader = episode.chat("reader")
        [prompt] = self.opening(case)
        reply = await reader.ask(prompt.content, images=prompt.images)
        if case.delays:
            await episode.chat("judge", system=str(case.delays[episode.rollout])).ask(reply.raw)
        reader.reward(checksum=reward(reply.raw))

    def required_roles(self) -> tuple[str, ...]:
        return ("reader",)

    def opening(self, case: Note) -> list[Message]:
        return [Message("user", case.text, (case.image.read_bytes(),) if case.image else ())]
