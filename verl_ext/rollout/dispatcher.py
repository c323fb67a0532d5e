"""Play a training run's cases, each as soon as there is room for its episodes."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any, cast

from envs.core import Case, Episode
from envs.core.chat import NO_TOOLS
from envs.core.record import Record
from verl_ext.rollout.runner import EpisodeRunner, RolloutRequest, all_or_none
from verl_ext.rollout.transcript import Transcript

Group = list[Record]
"""A group is the records of one case's rollouts."""
_RESULTS = ("policy_roles", "rollout", "quantile", "reported_role", "metrics", "metric_prefix", "fields", "stop_reason")


class Dispatcher(ABC):
    @abstractmethod
    def connected(self) -> AbstractAsyncContextManager[None]:
        """Return the context in which cases are played. It belongs to one event loop."""

    @abstractmethod
    async def play_group(self, position: int, case: Case, rollouts: int, step: int | None) -> Group:
        """Play a case's rollouts. `position` is its place in its batch, and `step` is None outside training."""

    async def play_all(self, cases: Sequence[Case], rollouts: int, step: int | None, first: int = 0) -> list[Group]:
        return await all_or_none(self.play_group(*each, rollouts, step) for each in enumerate(cases, first))


class InProcess(Dispatcher):
    """This dispatcher plays at most `concurrency` episodes at once, on the running event loop."""

    def __init__(self, runner: EpisodeRunner, concurrency: int) -> None:
        self._runner, self._concurrency, self._slots = runner, concurrency, asyncio.Semaphore(concurrency)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        self._slots = asyncio.Semaphore(self._concurrency)
        async with self._runner.connected():
            yield

    async def play_group(self, position: int, case: Case, rollouts: int, step: int | None) -> Group:
        async def play(rollout: int) -> Record:
            async with self._slots:
                return _detached(await self._runner.play_one(RolloutRequest(position, case, rollout), step))

        return await all_or_none(map(play, range(rollouts)))


def _detached(record: Record) -> Record:
    """Return a copy that is small, and can be sent to another process. A trained chat's speaker is its trajectory."""
    played, no_speaker = record.episode, cast(Any, None)
    episode = Episode(record.case.id, no_speaker, seed=0, training=played.training, roles=tuple(played.roles))
    for name in _RESULTS:
        setattr(episode, name, getattr(played, name))
    for chat in played.chats:
        tokens = no_speaker
        if played.training and chat.kind == "policy" and isinstance(chat.speaker, Transcript):
            tokens = chat.speaker.trajectory()
        episode.chats.append(replace(chat, speaker=tokens, toolbox=NO_TOOLS))
    played.chats = []  # The episode refers to itself, so its tokens would otherwise wait for the garbage collector.
    return replace(record, episode=episode)
