"""Reaching the replicas of a model. Local and vLLM servers are asked in the same way."""

import asyncio
import uuid
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from cachetools import LRUCache

from verl_ext.rollout.sampling import Completion, Sampling

Generate = Callable[[list[int], Sampling], Awaitable[Completion]]

_REMEMBERED_REPLIES = 4096


def remote(server: Any) -> Generate:
    """Ask a Ray actor that has veRL's `generate`."""

    async def generate(prompt: list[int], sampling: Sampling) -> Completion:
        import ray

        request = server.generate.remote(
            request_id=uuid.uuid4().hex, prompt_ids=prompt, sampling_params=sampling.as_params()
        )
        try:
            output = await request
        except asyncio.CancelledError:
            ray.cancel(request)
            raise
        if not output.token_ids:
            raise RuntimeError("the model's server dropped the request")
        return Completion(list(output.token_ids), list(output.log_probs))

    return generate


class GreedyOnce:
    """A frozen model answers the same greedy request the same way, so it is asked once, even while it is answering."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._answered: LRUCache[tuple[bytes, Sampling], Completion] = LRUCache(_REMEMBERED_REPLIES)
        self._pending: dict[tuple[bytes, Sampling], asyncio.Future[Completion]] = {}
        self._waiting: Counter[tuple[bytes, Sampling]] = Counter()

    async def __call__(self, prompt: list[int], sampling: Sampling) -> Completion:
        if sampling.temperature > 0:
            return await self._generate(prompt, sampling)
        key = (array("i", prompt).tobytes(), replace(sampling, seed=None))
        if key in self._answered:
            return self._answered[key]
        if key not in self._pending:
            self._pending[key] = asyncio.ensure_future(self._generate(prompt, sampling))
        self._waiting[key] += 1
        try:
            # One episode's deadline must not cancel the answer that others wait for.
            completion = self._answered[key] = await asyncio.shield(self._pending[key])
            return completion
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._pending.pop(key).cancel()
