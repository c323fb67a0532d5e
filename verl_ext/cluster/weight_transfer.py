"""The checkpoint engine `ray`, which sends the trainer's weights to a sampler of its own through Ray.

veRL's own checkpoint engines all need GPUs and a further library. This one runs anywhere, and opens no port. The
weights pass through the host's memory, so NCCL is faster where it can be used.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from torch import Tensor
from verl.checkpoint_engine.base import (
    CheckpointEngine,
    CheckpointEngineRegistry,
    TensorMeta,
    merge_weight_chunks,
    split_weight_chunks,
)
from verl.utils.device import get_device_id

Bucket = list[tuple[TensorMeta, NDArray[np.uint8]]]
_MAX_BUCKET_BYTES = 2**25
"""A few buckets must fit Ray's object store at once."""


@CheckpointEngineRegistry.register("ray")
class RayCheckpointEngine(CheckpointEngine):
    """An engine whose first trainer rank sends each actor of the sampler one bucket of weights after another."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._bucket_size = min(bucket_size, _MAX_BUCKET_BYTES)
        self._receivers: list[Any] = []
        self._arrived: asyncio.Queue[Bucket] = asyncio.Queue()

    def prepare(self) -> dict[str, Any]:
        return {"actor": ray.get_runtime_context().current_actor}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        receivers = [each["actor"] for each in metadata[actor_wg_world_size:]]
        return {"receivers": [receivers] + [[]] * (actor_wg_world_size - 1)}, {"receivers": [[]] * rollout_world_size}

    def init_process_group(self, receivers: list[Any]) -> None:
        self._receivers = receivers

    def finalize(self) -> None:
        self._receivers = []

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None) -> None:
        """Every rank goes through the weights, since gathering one needs them all. An empty bucket ends the stream."""
        bucket, size = Bucket(), 0
        whole = ((name, weight.detach().contiguous()) for name, weight in weights)
        async for meta, chunk in split_weight_chunks(whole, self._bucket_size, meta_only=not self._receivers):
            if chunk is None:
                continue
            if size + meta.chunk_size > self._bucket_size:
                await self._send(bucket)
                bucket, size = [], 0
            bucket.append((meta, chunk.cpu().numpy()))
            size += meta.chunk_size
        if bucket:
            await self._send(bucket)
            await self._send([])

    async def _send(self, bucket: Bucket) -> None:
        stored = ray.put(bucket)
        await asyncio.gather(*(each.execute_checkpoint_engine.remote("deliver", stored) for each in self._receivers))

    def deliver(self, bucket: Bucket) -> None:
        # The arrays are read-only views of Ray's object store, which has no room for a whole model.
        self._arrived.put_nowait([(meta, chunk.copy()) for meta, chunk in bucket])

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        async def chunks() -> AsyncIterator[tuple[TensorMeta, Tensor]]:
            while bucket := await self._arrived.get():
                for meta, chunk in bucket:
                    yield meta, torch.from_numpy(chunk).to(get_device_id())

        async for named in merge_weight_chunks(chunks(), self._bucket_size):
            yield named
