"""Reaching the replicas of a model. Local and vLLM servers are asked in the same way."""

import asyncio
import hashlib
import uuid
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from verl_ext.rollout.async_cache import Once
from verl_ext.rollout.sampling import Completion, ImageInputs, Sampling

Generate = Callable[[list[int], Sampling, ImageInputs | None], Awaitable[Completion]]


def remote(server: Any, arguments: Callable[[list[int], Sampling, ImageInputs | None], dict[str, Any]]) -> Generate:
    """Ask a Ray actor that has veRL's `generate`. `arguments` puts a request into its back end's form."""

    async def generate(prompt: list[int], sampling: Sampling, shown: ImageInputs | None) -> Completion:
        import ray

        request = server.generate.remote(request_id=uuid.uuid4().hex, **arguments(prompt, sampling, shown))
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
    """A frozen model answers the same greedy request the same way, so it is asked once."""

    def __init__(self, generate: Generate) -> None:
        self._generate, self._once = generate, Once[Completion]()

    async def __call__(self, prompt: list[int], sampling: Sampling, shown: ImageInputs | None = None) -> Completion:
        if sampling.temperature > 0:
            return await self._generate(prompt, sampling, shown)
        images = tuple(hashlib.sha256(image).digest() for image in shown.images) if shown else ()
        key = (array("i", prompt).tobytes(), replace(sampling, seed=None), images)
        return await self._once(key, lambda: self._generate(prompt, sampling, shown))
