"""Reaching the replicas of a model. Local and vLLM servers are asked in the same way."""

import asyncio
import hashlib
import uuid
from array import array
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from data_builders.images.decoding import decode
from verl_ext.rollout.once import Once
from verl_ext.rollout.sampling import Completion, Sampling, Shown

Generate = Callable[[list[int], Sampling, Shown | None], Awaitable[Completion]]

_NEVER = -100.0
"""The strongest bias that vLLM takes."""


def for_vllm(prompt: list[int], sampling: Sampling, shown: Shown | None) -> dict[str, Any]:
    """The arguments of the `generate` of veRL's vLLM server. It bans placeholders itself, but only Qwen's."""
    if shown is None:
        return {"prompt_ids": prompt, "sampling_params": sampling.as_params()}
    return {
        "prompt_ids": shown.unexpanded,
        "sampling_params": sampling.as_params() | {"logit_bias": dict.fromkeys(shown.banned, _NEVER)},
        "image_data": [decode(image).convert("RGB") for image in shown.images] or None,
        "mm_processor_kwargs": dict(shown.processor_kwargs),
    }


def for_local(prompt: list[int], sampling: Sampling, shown: Shown | None) -> dict[str, Any]:
    return {"prompt_ids": prompt, "sampling_params": sampling.as_params(), "images": shown.images if shown else ()}


def remote(server: Any, on_vllm: bool) -> Generate:
    """Ask a Ray actor that has veRL's `generate`."""

    async def generate(prompt: list[int], sampling: Sampling, shown: Shown | None) -> Completion:
        import ray

        arguments = (for_vllm if on_vllm else for_local)(prompt, sampling, shown)
        request = server.generate.remote(request_id=uuid.uuid4().hex, **arguments)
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

    async def __call__(self, prompt: list[int], sampling: Sampling, shown: Shown | None = None) -> Completion:
        if sampling.temperature > 0:
            return await self._generate(prompt, sampling, shown)
        images = tuple(hashlib.sha256(image).digest() for image in shown.images) if shown else ()
        key = (array("i", prompt).tobytes(), replace(sampling, seed=None), images)
        return await self._once(key, lambda: self._generate(prompt, sampling, shown))
