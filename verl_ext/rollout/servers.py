"""Send sampling requests to the replicas of a model, in the same way for local and vLLM servers."""

import asyncio
import hashlib
import uuid
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from envs.core.episode import derive_seed
from envs.core.errors import RoleFailed
from verl_ext.rollout.async_cache import AsyncCache
from verl_ext.rollout.sampling import Completion, ImageInputs, Sampling

Generate = Callable[[list[int], Sampling, ImageInputs | None], Awaitable[Completion]]
_TRIES_WHEN_ABORTED = 3


def remote(server: Any, arguments: Callable[[list[int], Sampling, ImageInputs | None], dict[str, Any]]) -> Generate:
    """Return a function that calls veRL's `generate` on a Ray actor. `arguments` formats a request for its back end."""

    async def generate(prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
        import ray

        request = server.generate.remote(request_id=uuid.uuid4().hex, **arguments(prompt, sampling, vision))
        try:
            completion: Completion = await request
        except asyncio.CancelledError:
            ray.cancel(request)
            raise
        if not (completion.token_ids or completion.aborted):
            raise RuntimeError("the model's server dropped the request")
        return completion

    return generate


async def finished(generate: Generate, prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
    """Return a reply that the model ended, or its token limit. One that the server broke off is sampled anew."""
    for _ in range(_TRIES_WHEN_ABORTED):
        if not (completion := await generate(prompt, sampling, vision)).aborted:
            return completion
    raise RoleFailed("aborted", f"the model's server broke off its reply, in {_TRIES_WHEN_ABORTED} tries")


def continuing(generate: Generate, limit: int) -> Generate:
    """Return a function that takes an aborted reply up again. Each token keeps the log-prob that it was sampled with.

    At most `limit` requests are sent at once. A paused server holds those that it gets, and if they took all the calls
    that Ray lets an actor have, nothing could tell it to go on.
    """
    slots = asyncio.Semaphore(limit)

    async def whole(prompt: list[int], sampling: Sampling, vision: ImageInputs | None) -> Completion:
        ids, log_probs, versions = list[int](), list[float](), tuple[int, ...]()
        rest, shown = sampling, vision
        while True:
            async with slots:
                part = await generate([*prompt, *ids], rest, shown)
            if part.token_ids:
                ids, log_probs, versions = ids + part.token_ids, log_probs + part.log_probs, versions + part.versions
                if not part.aborted or len(ids) >= sampling.max_tokens or ids[-1] in sampling.stop_token_ids:
                    return Completion(ids, log_probs, versions)
                # The same seed would give the rest of the reply the random numbers of its beginning.
                seed = None if sampling.seed is None else derive_seed(sampling.seed, len(ids))
                rest = replace(sampling, max_tokens=sampling.max_tokens - len(ids), seed=seed)
                shown = vision and replace(vision, unexpanded=[*vision.unexpanded, *ids])

    return whole


class CompletionCache:
    """This wrapper answers equal requests once: greedy ones, to which a frozen model always gives the same answer."""

    def __init__(self, generate: Generate, sampled_too: bool = False) -> None:
        """With `sampled_too`, equal requests share one answer at any temperature."""
        self._generate, self._sampled_too, self._cache = generate, sampled_too, AsyncCache[Completion]()

    async def __call__(self, prompt: list[int], sampling: Sampling, vision: ImageInputs | None = None) -> Completion:
        if sampling.temperature > 0 and not self._sampled_too:
            return await self._generate(prompt, sampling, vision)
        images = tuple(hashlib.sha256(image).digest() for image in vision.images) if vision else ()
        key = (array("i", prompt).tobytes(), replace(sampling, seed=None), images)
        return await self._cache(key, lambda: finished(self._generate, prompt, sampling, vision))
