"""vLLM's CPU platform, without its compiled library."""

import os
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_on_cpu import kernels

# Layers look these up as they are built, and then use their torch forms.
_ACTIVATIONS = (
    "silu_and_mul",
    "mul_and_silu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
)


def _never_called(*_):
    raise NotImplementedError("This operation is compiled, and the torch form should have been used")


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.compute_slot_mapping_kernel_impl = kernels.compute_slot_mapping
        for name in _ACTIVATIONS:
            setattr(torch.ops._C, name, _never_called)

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]
        # The CPU platform would choose how processes start. On a GPU that is left to MedRL, and so it is here.
        with mock.patch.dict(os.environ):
            super().check_and_update_config(vllm_config)
        if vllm_config.parallel_config.world_size == 1:
            vllm_config.parallel_config.distributed_executor_backend = "uni"
        vllm_config.parallel_config.worker_cls = "vllm_on_cpu.worker.Worker"
        vllm_config.cache_config.kv_cache_memory_bytes = int(os.environ.get("VLLM_ON_CPU_CACHE_MB", "64")) * 2**20
