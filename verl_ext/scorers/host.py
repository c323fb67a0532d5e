"""The host that loads and runs scoring models, and the clients with which episodes call it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from cachetools import LRUCache

from envs.core import RoleFailed
from envs.core.episode import Scorer
from envs.core.user_code import as_exception
from verl_ext.models.attention import avoid_cudnn_attention
from verl_ext.models.checks import as_user_error
from verl_ext.planning.tasks import ScoringModels

_REFERENCES, _REPLIES = 200_000, 4096
"""References and replies have separate caches, of these sizes, or a step's replies would evict the references."""
Read = Callable[[str, list[str]], Awaitable[list[Any]]]


class Host:
    """The loaded models: in a Ray actor for training, and otherwise in the command's own process."""

    def __init__(self, chosen: ScoringModels, gpu: int | None = None) -> None:
        """Prepare to load onto `gpu`, or the CPU if None. A Ray actor sees only its own GPU, as number 0."""
        self._chosen, self._gpu, self._one_at_a_time = chosen, gpu, threading.Lock()
        self._models: dict[str, Callable[[list[str]], Sequence[Any]]] = {}

    def ready(self) -> None:
        """Load the models."""
        avoid_cudnn_attention()
        device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        if self._gpu is not None and (share := self._chosen.hosting.gpu_memory_utilization):
            torch.cuda.set_per_process_memory_fraction(share, device)
        for name, load in self._chosen.loaders().items():
            with as_user_error(f"The scorer {name} will not load"), torch.no_grad():
                self._models[name] = load(device)

    def read(self, name: str, texts: Sequence[str]) -> list[Any]:
        with self._one_at_a_time, torch.no_grad():
            try:
                # Tokenizers refuse a lone surrogate, which JSON from an API can hold.
                return list(self._models[name]([text.encode(errors="replace").decode() for text in texts]))
            except BaseException as error:
                failure = as_exception(error)
        raise failure


def in_process(chosen: ScoringModels, gpu: int | None = None) -> dict[str, Scorer]:
    host = Host(chosen, gpu)
    host.ready()
    return clients(chosen, [lambda name, texts: asyncio.to_thread(host.read, name, texts)])


def clients(chosen: ScoringModels, replicas: Sequence[Read]) -> dict[str, Scorer]:
    """Return a client for each scorer, by name. It splits the waiting texts into one batch for each replica."""
    size = chosen.hosting.batch_size

    async def read(name: str, texts: list[str]) -> list[Any]:
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        answers = await asyncio.gather(*(ask(name, batch) for ask, batch in zip(replicas, batches, strict=False)))
        return [reading for answer in answers for reading in answer]

    return {name: Client(name, partial(read, name), size * len(replicas)) for name in chosen.names}


class Client:
    """An episode's way to a scoring model. Texts that wait together go in one batch, and results are cached."""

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
