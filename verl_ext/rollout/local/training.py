"""Register the local engine as veRL's rollout `local`, which samples from the policy in training.

Usually it lives in each trainer rank's own process, as in veRL's hybrid mode: weights never leave that process, and the
rank's Ray actor is the server. With `separate_async` it lives in a worker of its own, which is sent the weights.
"""

from collections.abc import AsyncIterable
from typing import Any

import ray
from verl.checkpoint_engine.base import CheckpointEngineWorker
from verl.single_controller.ray import RayClassWithInitArgs
from verl.utils.device import get_device_name
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry
from verl.workers.rollout.utils import ensure_async_iterator

from verl_ext.compat import verl_patches
from verl_ext.models.processing import processing_of
from verl_ext.models.vision_forward import VisionForward
from verl_ext.rollout.local.server import EngineLimits, LocalServer, Weights
from verl_ext.rollout.sampling import Completion
from verl_ext.settings.sections import VisionConfig, uses_qlora


class LocalRollout(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, **_: Any) -> None:
        super().__init__(config, model_config, device_mesh)
        limits = EngineLimits.from_rollout(self.config)
        model, device = self.model_config, get_device_name()
        in_4_bits = uses_qlora(model) and not model.lora.get("merge")
        self.server = LocalServer(
            model.local_path, limits, model.trust_remote_code, None, device, self.config.dtype, in_4_bits
        )
        self.vision = self.server.engine.vision
        self._weights = Weights(self.server.engine.model)

    def share_vision(self, trainer: VisionForward, cache_gb: float) -> None:
        assert self.vision is not None
        self.vision.follow(trainer, cache_gb)

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        peft_config: dict[str, Any] | None = None,
        global_steps: int | None = None,
        **_: Any,
    ) -> None:
        await self.release()
        if peft_config is None:
            # A checkpoint engine's stream may give views of a buffer that it fills again.
            with self._weights.loading(copy=isinstance(weights, AsyncIterable)) as take:
                async for name, tensor in ensure_async_iterator(weights):
                    take(name, tensor)
        else:
            self._weights.load_adapter(weights, peft_config["lora_alpha"] / peft_config["r"])
        if self.vision and not self.vision.frozen:
            self.vision.forget()
        self.server.versions = () if global_steps is None else (global_steps,)

    async def release(self) -> None:
        self.server.interrupt()

    async def resume(self, tags: list[str]) -> None:
        """Do nothing, because the weights never leave memory and the cache grows as it is needed."""


class LocalSampler(CheckpointEngineWorker):
    """A Ray actor that runs a local engine apart from the trainer. veRL's checkpoint engine brings it the weights."""

    server_adapter: LocalRollout

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        register()
        super().__init__(*args, **kwargs)
        if vision := self.server_adapter.vision:
            given, model = VisionConfig(**self.rollout_config.custom["vision_config"]), self.server_adapter.model_config
            processing = processing_of(model.local_path, given.processor_kwargs, model.custom_chat_template)
            assert processing is not None
            vision.configure(processing, given.frozen, given.cache_gb)

    async def generate(self, **request: Any) -> Completion:
        return await self.server_adapter.server.generate(**request)

    async def control_server(self, method: str) -> None:
        getattr(self.server_adapter.server, method)()


class LocalReplica(RolloutReplica):
    def get_ray_class_with_init_args(self) -> RayClassWithInitArgs:
        return RayClassWithInitArgs(ray.remote(LocalSampler), **super().get_ray_class_with_init_args().kwargs)

    async def launch_servers(self) -> None:
        self._server_handle = self.workers[0]
        self._server_address = f"rank-{self.replica_rank}"

    async def sleep(self) -> None:
        await self._server_handle.control_server.remote("interrupt")

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._server_handle.control_server.remote("pause")

    async def resume_generation(self) -> None:
        await self._server_handle.control_server.remote("resume")


def register() -> None:
    RolloutReplicaRegistry.register("local", lambda: LocalReplica)
    verl_patches.register_rollout("local", LocalRollout)
