"""Send sampling requests to the replicas of a model, in the same way for local and vLLM servers."""

import asyncio
import hashlib
import uuid
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from verl_ext.rollout.async_cache import AsyncCache
from verl_ext.rollout.sampling import Completion, ImageInputs, Sampling

Generate = Callable[[list[int], Sampling, ImageInputs | None], Awaitable[Completion]]


def remote(server: Any, arguments: Callable[[list[int], Sampling, ImageInputs | None], dict[str, Any]]) -> Generate:
    """Return a function that calls veRL's `generate` on a Ray actor. `arguments` formats a request for its back end."""

    async def generate(prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
        import ray

        request = server.generate.remote(request_id=uuid.uuid4().hex, **arguments(prompt, sampling, vision))
        try:
            output = await request
        except asyncio.CancelledError:
            ray.cancel(request)
            raise
        if not output.token_ids:
            raise RuntimeError("the model's server dropped the request")
        return Completion(list(output.token_ids), list(output.log_probs))

    return generate


class GreedyCache:
    """This wrapper caches greedy requests, because a frozen model always answers them in the same way."""

    def __init__(self, generate: Generate) -> None:
        self._generate, self._cache = generate, AsyncCache[Completion]()

    async def __call__(self, prompt: list[int], sampling: Sampling, vision: ImageInputs | None = None) -> Completion:
        if sampling.temperature > 0:
            return await self._generate(prompt, sampling, vision)
        images = tuple(hashlib.sha256(image).digest() for image in vision.images) if vision else ()
        key = (array("i", prompt).tobytes(), replace(sampling, seed=None), images)
        return await self._cache(key, lambda: self._generate(prompt, sampling, vision))
