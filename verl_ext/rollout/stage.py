"""Playing many episodes at once, each at its own pace."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from envs.core import Case, Env, Episode
from envs.core.chat import RoleKind, Speaker
from envs.core.episode import derive_seed
from envs.core.play import play
from envs.core.record import Record
from envs.core.scripted import ScriptedSpeaker
from verl_ext.rollout.servers import Generate
from verl_ext.rollout.transcript import Transcript, Voice


@dataclass(frozen=True)
class Player:
    """The model behind a role."""

    kind: RoleKind
    training_voice: Voice
    validation_voice: Voice
    replicas: Sequence[Generate]


@dataclass(frozen=True)
class Stage:
    env: Env[Any]
    players: Mapping[str, Player]
    """Roles that are not here are scripted."""
    seed: int

    async def play_all(
        self, cases: Sequence[Case], rollouts: int, step: int | None, on_end: Callable[[], None] = lambda: None
    ) -> list[list[Record]]:
        """Each case's records. Outside training `step` is None, so every validation has the same luck."""
        seats = asyncio.Semaphore(self.env.config.max_concurrent)

        async def play_one(position: int, case: Case, rollout: int) -> Record:
            async with seats:
                record = await play(self.env, case, self._episode(position, case, rollout, step), rollout)
            on_end()
            return record

        groups = [
            asyncio.gather(*(play_one(position, case, rollout) for rollout in range(rollouts)))
            for position, case in enumerate(cases)
        ]
        return list(await asyncio.gather(*groups))

    def _episode(self, position: int, case: Case, rollout: int, step: int | None) -> Episode:
        luck = derive_seed(self.seed, step, case.id)

        def casting(role: str, chat: int) -> tuple[RoleKind, Speaker]:
            if role not in self.env.roles:
                raise ValueError(f"{role} is not among {type(self.env).__name__}.roles")
            player = self.players.get(role)
            if player is None:
                return "scripted", ScriptedSpeaker(self.env.script(role, case))
            voice = player.validation_voice if step is None else player.training_voice
            # A case keeps to one replica, whose cache then holds its prompt and its earlier turns.
            replica = player.replicas[position % len(player.replicas)]
            return player.kind, Transcript(voice, replica, derive_seed(luck, rollout, chat))

        return Episode(case.id, casting, seed=luck, training=step is not None)
