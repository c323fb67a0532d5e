"""Extend veRL's classes for training with vLLM. Importing this module imports vLLM."""

from collections.abc import Iterable, Sequence
from typing import Any

import ray
from torch import Tensor
from verl.workers.rollout.replica import RolloutReplicaRegistry
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMReplica

from verl_ext.compat import rollout_registry, siglip_names, vllm_weight_transfer
from verl_ext.compat.vllm_http import PortlessServer
from verl_ext.rollout.vllm.requests import ImageDecoder


class VllmServer(PortlessServer):
    """This Ray actor serves a vLLM engine. It takes images as files, which are far smaller than their pixels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        vllm_weight_transfer.name_receivers_socket()
        self._decoded = ImageDecoder()

    def _get_worker_extension_cls(self) -> str:
        return "verl_ext.compat.vllm_worker.WorkerExtension"

    async def generate(self, images: Sequence[bytes] = (), **request: Any) -> Any:
        return await super().generate(image_data=await self._decoded(images) or None, **request)


class VllmReplica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(VllmServer)


class VllmRollout(vllm_weight_transfer.WatchfulAdapter):
    """This adapter sends the trainer's weights to vLLM, under the names that vLLM expects."""

    async def update_weights(self, weights: Iterable[tuple[str, Tensor]], **options: Any) -> None:
        await super().update_weights(((siglip_names.for_vllm(name), tensor) for name, tensor in weights), **options)


def register() -> None:
    RolloutReplicaRegistry.register("vllm", lambda: VllmReplica)
    rollout_registry.register("vllm", VllmRollout)
