"""For VERL_USE_EXTERNAL_MODULES: the CPU platform, which marks vLLM's servers as NVIDIA's does."""

from verl_ext.cpu.platform import CpuPlatform

CpuPlatform.rollout_env_vars = lambda _: {"NCCL_CUMEM_ENABLE": "0"}
