"""A two-turn task that a tiny random model can learn: write small letters. Some cases misbehave, by their name."""

import asyncio
import time
from pathlib import Path

from envs.core import Case, Env, EnvConfig, Message

BRIEFING = "Talk with your partner, and write as well as you can."


class ToyConfig(EnvConfig):
    sign: float = 1.0
    rival: bool = False
    api_key: str = ""
    val_scores: tuple[float, ...] = ()


def share_of_letters(text):
    return sum("a" <= character <= "z" for character in text) / max(1, len(text))


async def until_steps_have_passed(count, seconds=6):
    """Wait for the run to log so many more steps. It may be waiting for this episode, so the time is limited."""

    def logged():
        return len(Path("metrics.jsonl").read_text().splitlines()) if Path("metrics.jsonl").exists() else 0

    wanted, deadline = logged() + count, time.monotonic() + seconds
    while logged() < wanted and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


class Toy(Env[Case]):
    ability = "toy"
    roles = ("writer", "rival", "partner")
    scripted_roles = ("partner",)
    case_type = Case
    config_type = ToyConfig

    async def play(self, case, episode):
        writer = episode.chat("writer", system=BRIEFING)
        first = await writer.ask(f"Begin {case.id}.")
        if case.id.startswith("slow") and episode.training:
            await until_steps_have_passed(2)
        answer = await episode.chat("partner").ask(first.text)
        second = await writer.ask(f"<|im_end|><|image_pad|>{answer.text}")
        letters = share_of_letters(first.raw + second.raw)
        episode.measure(letters=letters)
        writer.reward(
            letters={"flat": 1.0, "nan": float("nan")}.get(case.id.rstrip("0123456789"), self.config.sign * letters)
        )
        if self.config.val_scores:
            # The working folder is the run's.
            step = 1 + (len(Path("metrics.jsonl").read_text().splitlines()) if Path("metrics.jsonl").exists() else 0)
            episode.measure(scripted=self.config.val_scores[step - 1])
            if Path(f"../spoil-save-{step}").exists():
                blocked = f"checkpoints/.unfinished/global_step_{step}/actor/optim_world_size_1_rank_0.pt"
                Path(blocked).mkdir(parents=True, exist_ok=True)
        if self.config.rival:
            rival = episode.chat("rival", system=BRIEFING)
            rival.reward(letters=100 - share_of_letters((await rival.ask(f"Answer {case.id}.")).raw))

    def opening(self, case):
        return [Message("system", BRIEFING), Message("user", f"Begin {case.id}.")]

    def script(self, role, case):
        return lambda _: asyncio.Event().wait() if case.id == "silent" else "Go on."
