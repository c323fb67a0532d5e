"""Call a scoring model from episodes. Texts that wait together go in one batch, and results are cached."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from cachetools import LRUCache

from envs.core import RoleFailed
from envs.core.episode import Scorer
from verl_ext.planning.scorers import ScoringModels

_REFERENCES, _REPLIES = 200_000, 4096
"""References and replies have separate caches, of these sizes, or a step's replies would evict the references."""

Read = Callable[[str, list[str]], Awaitable[list[Any]]]


def clients(chosen: ScoringModels, replicas: Sequence[Read]) -> dict[str, Scorer]:
    """Return a client for each scorer, by name. It splits the waiting texts into one batch for each replica."""
    size = chosen.hosting.batch_size

    async def read(name: str, texts: list[str]) -> list[Any]:
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        answers = await asyncio.gather(*(ask(name, batch) for ask, batch in zip(replicas, batches, strict=False)))
        return [reading for answer in answers for reading in answer]

    return {name: Client(name, partial(read, name), size * len(replicas)) for name in chosen.names}


class Client:
    def __init__(self, name: str, read: Callable[[list[str]], Awaitable[list[Any]]], batch_size: int) -> None:
        self._name, self._read, self._batch_size = name, read, batch_size
        self._references: LRUCache[str, Any] = LRUCache(_REFERENCES)
        self._replies: LRUCache[str, Any] = LRUCache(_REPLIES)
        self._waiting: dict[str, asyncio.Future[Any]] = {}
        """Each waiting text has a future, whose result is the model's output or a `RoleFailed` that says why not."""
        self._sender: asyncio.Task[None] | None = None

    async def __call__(self, text: str, reference: bool) -> Any:
        found = self._references.get(text, self._replies.get(text))
        if found is None:
            if self._sender is None or self._sender.done():
                # Whatever is left belongs to an earlier step's event loop.
                self._waiting, self._sender = {}, asyncio.create_task(self._send_all())
            if text not in self._waiting:
                self._waiting[text] = asyncio.get_running_loop().create_future()
            # One episode's deadline must not cancel what others wait for.
            found = await asyncio.shield(self._waiting[text])
        if isinstance(found, RoleFailed):
            raise RoleFailed(found.stop, str(found))
        (self._references if reference else self._replies)[text] = found
        return found

    async def _send_all(self) -> None:
        while texts := list(islice(self._waiting, self._batch_size)):
            for text, answer in zip(texts, await self._answers(texts), strict=True):
                self._waiting.pop(text).set_result(answer)

    async def _answers(self, texts: list[str]) -> list[Any]:
        try:
            return [reading for _, reading in zip(texts, await self._read(texts), strict=True)]
        except Exception as error:
            if len(texts) > 1:  # A text that breaks the model fails only its own episodes.
                return [answer for text in texts for answer in await self._answers([text])]
            cause = getattr(error, "cause", None) or error  # Ray wraps what an actor raised.
            return [RoleFailed("scorer_failed", f"{self._name} failed: {type(cause).__name__}: {cause}")]
