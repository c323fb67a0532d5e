"""Requests to vLLM: their arguments, and the decoding of their images."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from data_builders.images.decoding import decode
from verl_ext.rollout.async_cache import Once
from verl_ext.rollout.sampling import ImageInputs, Sampling

_NEVER = -100.0
"""The strongest bias that vLLM takes."""
_DECODED_BYTES = 2**30


def for_vllm(prompt: list[int], sampling: Sampling, shown: ImageInputs | None, seeded: bool = False) -> dict[str, Any]:
    """Return the arguments of a vLLM server's `generate`.

    A request keeps its seed only if `seeded`, because vLLM samples seeded requests one at a time.
    """
    settings = (sampling if seeded else replace(sampling, seed=None)).as_params()
    if shown is None:
        return {"prompt_ids": prompt, "sampling_params": settings}
    return {
        "prompt_ids": shown.unexpanded,
        # veRL bans placeholders itself, but only Qwen's.
        "sampling_params": settings | {"logit_bias": dict.fromkeys(shown.banned, _NEVER)},
        "images": shown.images,
        "mm_processor_kwargs": dict(shown.processor_kwargs),
    }


class ImageDecoder:
    """Decodes an image once for all the rollouts that show it, in a thread, so that the event loop stays free."""

    def __init__(self) -> None:
        self._once = Once[Image.Image](_DECODED_BYTES, size_of=lambda image: 4 * image.width * image.height)

    async def __call__(self, files: Sequence[bytes]) -> list[Image.Image]:
        return await asyncio.gather(*(self._once(file, partial(asyncio.to_thread, _as_rgb, file)) for file in files))


def _as_rgb(file: bytes) -> Image.Image:
    return decode(file).convert("RGB")
