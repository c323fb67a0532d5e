"""Reaching the replicas of a model. Local and vLLM servers are asked in the same way."""

import asyncio
import uuid
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from verl_ext.rollout.once import Once
from verl_ext.rollout.sampling import Completion, Sampling

Generate = Callable[[list[int], Sampling], Awaitable[Completion]]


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
    def __init__(self, generate: Generate) -> None:
        self._generate, self._once = generate, Once[Completion]()

    async def __call__(self, prompt: list[int], sampling: Sampling) -> Completion:
        if sampling.temperature > 0:
            return await self._generate(prompt, sampling)
        key = (array("i", prompt).tobytes(), replace(sampling, seed=None))
        return await self._once(key, lambda: self._generate(prompt, sampling))
