"""Register the local engine as veRL's rollout `local`, which samples from the policy in training.

It lives in each trainer rank's own process, as in veRL's hybrid mode: weights never leave that process, and the
rank's Ray actor is the server.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from verl.utils.device import get_device_name
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

from verl_ext.compat import rollout_registry
from verl_ext.models.vision_forward import VisionForward
from verl_ext.rollout.local.model import Weights
from verl_ext.rollout.local.server import EngineLimits, LocalServer
from verl_ext.settings.sections import uses_qlora


class LocalRollout(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any) -> None:
        super().__init__(config, model_config, device_mesh)
        limits = EngineLimits.from_rollout(self.config)
        model, device = self.model_config, get_device_name()
        self._server = LocalServer(
            model.local_path, limits, model.trust_remote_code, None, device, self.config.dtype, uses_qlora(model)
        )
        self._vision = self._server.engine.vision
        self._weights = Weights(self._server.engine.model)
        self._version: int | None = None

    def share_vision(self, trainer: VisionForward, cache_gb: float) -> None:
        assert self._vision is not None
        self._vision.follow(trainer, cache_gb)

    async def generate(self, **request: Any) -> TokenOutput:
        completion = await self._server.generate(**request)
        return TokenOutput(**vars(completion), stop_reason="completed", extra_fields={"global_steps": self._version})

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Tensor]],
        wire_format: str = "named_tensors",
        peft_config: dict[str, Any] | None = None,
        global_steps: int | None = None,
        **_: Any,
    ) -> None:
        await self.release()
        if peft_config is None:
            self._weights.load(weights)
        else:
            self._weights.load_adapter(weights, peft_config["lora_alpha"] / peft_config["r"])
        if self._vision and not self._vision.frozen:
            self._vision.forget()
        self._version = global_steps

    async def release(self) -> None:
        self._server.abort_all(RuntimeError("The weights are about to change"))

    async def resume(self, tags: list[str]) -> None:
        """Do nothing, because the weights never leave memory and the cache grows as it is needed."""


class LocalReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        self._server_handle = self.workers[0]
        self._server_address = f"rank-{self.replica_rank}"

    async def sleep(self) -> None:
        await self._server_handle.release_cache.remote()


def register() -> None:
    RolloutReplicaRegistry.register("local", lambda: LocalReplica)
    rollout_registry.register("local", LocalRollout)
