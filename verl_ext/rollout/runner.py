"""Play many episodes concurrently, each at its own pace."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from envs.core import Case, Env, Episode, Strategy
from envs.core.chat import RoleKind, Speaker
from envs.core.episode import Scorer, derive_seed
from envs.core.play import play
from envs.core.record import Record
from envs.core.tools import Toolbox
from envs.core.two_player import PlayerStrategy
from verl_ext.rollout.players import ChatContext, Player, StrategyPlayer

Result = TypeVar("Result")

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""The fractional parts of this number's multiples fill the unit interval evenly, however many are taken."""


@lru_cache(maxsize=1)
def _offset(seed: int, step: int | None) -> float:
    return random.Random(derive_seed(seed, step)).random()


async def all_or_none(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Return every result. If one raises, the others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


class RolloutRequest(NamedTuple):
    position: int
    """This is the index of the case among all that are played together."""
    case: Case
    rollout: int


def rollout_requests(cases: Sequence[Case], rollouts: int) -> list[RolloutRequest]:
    return [RolloutRequest(index, case, rollout) for index, case in enumerate(cases) for rollout in range(rollouts)]


@dataclass(frozen=True)
class EpisodeRunner:
    env: Env[Any]
    players: Mapping[str, Player]
    seed: int
    scorers: Mapping[str, Scorer] = field(default_factory=dict)

    @cached_property
    def policy_roles(self) -> list[str]:
        return [role for role, player in self.players.items() if player.kind == "policy"]

    @cached_property
    def _toolboxes(self) -> dict[str, Toolbox]:
        return {role: player.toolbox for role, player in self.players.items()}

    def with_strategy(self, strategy: Strategy) -> "EpisodeRunner":
        """Return a runner with the strategy in the policy's place. Its opponent takes any other policy role."""
        players = dict.fromkeys(self.policy_roles, StrategyPlayer(strategy.reply))
        if isinstance(strategy, PlayerStrategy):
            players |= dict.fromkeys(players.keys() - {strategy.role}, StrategyPlayer(strategy.opponent, "scripted"))
        return replace(self, players={**self.players, **players})

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Close the players' connections on exit: they belong to one event loop, and each training step has its own."""
        try:
            yield
        finally:
            for player in self.players.values():
                await player.disconnect()

    async def play_all(self, cases: Sequence[Case], rollouts: int, step: int | None) -> list[list[Record]]:
        """Return each case's records. Outside training `step` is None, so every validation has the same seeds."""
        ended: dict[tuple[int, int], Record] = {}

        def keep(request: RolloutRequest, record: Record) -> None:
            ended[request.position, request.rollout] = record

        async with self.connected():
            await self.play_each(rollout_requests(cases, rollouts), step, keep, self.env.config.max_concurrent)
        return [[ended[position, rollout] for rollout in range(rollouts)] for position in range(len(cases))]

    async def play_each(
        self,
        requests: Iterable[RolloutRequest],
        step: int | None,
        on_end: Callable[[RolloutRequest, Record], None],
        concurrency: int,
    ) -> None:
        """Play the requests, and call `on_end` as each episode ends. If it raises, running episodes are cancelled."""
        queue = list(requests)[::-1]

        async def worker() -> None:
            while queue:
                request = queue.pop()
                on_end(request, await self.play_one(request, step))

        await all_or_none(worker() for _ in range(min(concurrency, len(queue))))

    async def play_one(self, request: RolloutRequest, step: int | None) -> Record:
        return await play(self.env, request.case, self._episode(request, step), request.rollout)

    def _episode(self, request: RolloutRequest, step: int | None) -> Episode:
        position, case, rollout = request
        group_seed = derive_seed(self.seed, step, case.id)

        def speaker_for(role: str, chat: int) -> tuple[RoleKind, Speaker]:
            if role not in self.players:
                raise ValueError(f"nobody plays the {role}; the roles are {', '.join(self.players)}")
            player = self.players[role]
            context = ChatContext(case, role, episode, position, derive_seed(group_seed, rollout, chat))
            return player.kind, player.speaker(context)

        episode = Episode(
            case.id,
            speaker_for,
            seed=group_seed,
            training=step is not None,
            roles=self.players.keys(),
            policy_roles=self.policy_roles,
            quantile=(_offset(self.seed, step) + position * _GOLDEN_RATIO) % 1,
            rollout=rollout,
            scorers=self.scorers,
            toolboxes=self._toolboxes,
        )
        return episode
