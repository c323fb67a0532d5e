"""Extend veRL's LoRA: train an adapter on a 4-bit model, and give vLLM the weights that the trainer computes with."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from verl.utils.device import get_device_id
from verl.utils.fsdp_utils import merged_lora_context, normalize_peft_param_name, offload_fsdp_model_to_cpu
from verl.utils.model import convert_weight_keys
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from verl_ext.compat import verl_patches
from verl_ext.models.quantized import Dequantized, load_quantized
from verl_ext.settings.sections import uses_qlora


class LoraEngine(FSDPEngineWithLMHead):
    def _build_module(self) -> Any:
        load = partial(load_quantized, device=get_device_id())
        with verl_patches.model_loaded_by(load) if uses_qlora(self.model_config) else nullcontext():
            return super()._build_module()

    def get_per_tensor_param(self, layered_summon: bool = False, base_sync_done: bool = False, **options: Any) -> Any:
        """Return what the sampler is sent. veRL sends an adapter rightly, but cannot unpack the weights under it."""
        merged = self.model_config.lora.get("merge", False)
        if not uses_qlora(self.model_config) or (base_sync_done and not merged):
            return super().get_per_tensor_param(layered_summon, base_sync_done, **options)
        return self._unpacked(merged), None if merged else self.module.peft_config["default"].to_dict()

    def _merged_lora_per_tensor_param(self) -> Iterator[tuple[str, Tensor]]:
        """Keep the weights' precision. veRL rounds them to bf16, which is too coarse for a sampler in fp16 or fp32."""
        with merged_lora_context(self.module, backup_adapters=True):
            state = convert_weight_keys(normalize_peft_param_name(self.module.state_dict()), self.module)
            for name, weight in Dequantized(state, get_device_id()).items():
                yield name, weight.clone()  # It may be sent after the merge is undone.
        if self._is_offload_param:
            offload_fsdp_model_to_cpu(self.module)

    def _unpacked(self, merged: bool) -> Iterator[tuple[str, Tensor]]:
        state, adapter = Dequantized(self.module.state_dict(), get_device_id()), self.module.peft_config["default"]
        own_names = {
            name.removeprefix("base_model.model.").replace(".base_layer", ""): name
            for name in state
            if ".lora_" not in name
        }
        for name, own in convert_weight_keys(own_names, self.module).items():
            weight = state[own]
            if merged and own.endswith(".base_layer.weight"):
                up, down = (state[own.replace("base_layer", f"lora_{side}.default")].to(weight) for side in "BA")
                weight = torch.addmm(weight, up, down, alpha=adapter.lora_alpha / adapter.r)
            yield name, weight
