"""Playing many episodes at once, each at its own pace."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from envs.core import Case, Env, Episode, Strategy
from envs.core.chat import RoleKind, Speaker
from envs.core.contest import Side
from envs.core.episode import Scorer, derive_seed
from envs.core.play import play
from envs.core.record import Record
from verl_ext.rollout.players import Player, Seat, StrategyPlayer

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples fill the unit interval evenly, however many are taken."""


@lru_cache(maxsize=1)
def _offset(seed: int, step: int | None) -> float:
    return random.Random(derive_seed(seed, step)).random()


class Booking(NamedTuple):
    position: int
    """Of the case, among all that are played together."""
    case: Case
    rollout: int


def bookings(cases: Sequence[Case], rollouts: int) -> list[Booking]:
    return [Booking(position, case, rollout) for position, case in enumerate(cases) for rollout in range(rollouts)]


@dataclass(frozen=True)
class Stage:
    env: Env[Any]
    players: Mapping[str, Player]
    seed: int
    scorers: Mapping[str, Scorer] = field(default_factory=dict)

    @cached_property
    def policy_roles(self) -> list[str]:
        return [role for role, player in self.players.items() if player.kind == "policy"]

    def with_strategy(self, strategy: Strategy) -> "Stage":
        """It takes the policy's place. If it is one side of a contest, its opponent takes the policy's other role."""
        players = dict.fromkeys(self.policy_roles, StrategyPlayer(strategy.reply))
        if isinstance(strategy, Side):
            players |= dict.fromkeys(players.keys() - {strategy.role}, StrategyPlayer(strategy.opponent, "scripted"))
        return replace(self, players={**self.players, **players})

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Connections belong to one event loop, and each training step has its own."""
        try:
            yield
        finally:
            for player in self.players.values():
                await player.disconnect()

    async def play_all(self, cases: Sequence[Case], rollouts: int, step: int | None) -> list[list[Record]]:
        """Each case's records. Outside training `step` is None, so every validation has the same luck."""
        ended: dict[tuple[int, int], Record] = {}

        def keep(booking: Booking, record: Record) -> None:
            ended[booking.position, booking.rollout] = record

        async with self.connected():
            await self.play_each(bookings(cases, rollouts), step, keep, self.env.config.max_concurrent)
        return [[ended[position, rollout] for rollout in range(rollouts)] for position in range(len(cases))]

    async def play_each(
        self, booked: Iterable[Booking], step: int | None, on_end: Callable[[Booking, Record], None], seats: int
    ) -> None:
        """Hands each record on as its episode ends. If `on_end` raises, the episodes in play are dropped."""
        queue = list(booked)[::-1]

        async def fill_seat() -> None:
            while queue:
                booking = queue.pop()
                on_end(booking, await play(self.env, booking.case, self._episode(booking, step), booking.rollout))

        tasks = [asyncio.ensure_future(fill_seat()) for _ in range(min(seats, len(queue)))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _episode(self, booking: Booking, step: int | None) -> Episode:
        position, case, rollout = booking
        luck = derive_seed(self.seed, step, case.id)

        def casting(role: str, chat: int) -> tuple[RoleKind, Speaker]:
            if role not in self.players:
                raise ValueError(f"nobody plays the {role}; the roles are {', '.join(self.players)}")
            player = self.players[role]
            return player.kind, player.speaker(Seat(case, role, episode, position, derive_seed(luck, rollout, chat)))

        episode = Episode(
            case.id,
            casting,
            seed=luck,
            training=step is not None,
            roles=self.players.keys(),
            policy_roles=self.policy_roles,
            quantile=(_offset(self.seed, step) + position * _GOLDEN_RATIO) % 1,
            rollout=rollout,
            scorers=self.scorers,
        )
        return episode
