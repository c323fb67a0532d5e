"""What each rollout back end can do, for the checks that run before torch is imported.

`actor_rollout_ref.rollout.name` chooses one. What it does at run time is in `verl_ext.rollout.backend`.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from omegaconf import DictConfig

NAME_KEY = "actor_rollout_ref.rollout.name"


@dataclass(frozen=True)
class Capabilities:
    title: str
    hardware: tuple[str, ...]
    package: str | None = None
    """The package that the back end needs beside MedRL's own dependencies."""
    tensor_parallel: bool = False
    quantization: bool = False
    reserves_memory: bool = False
    """Whether a server takes `gpu_memory_utilization` of its GPU as it starts, instead of what it needs."""
    unsplit_images: bool = True
    """Whether the back end takes a SmolVLM image as a single tile."""
    merged_lora_only: tuple[str, ...] = ()
    """The model types for which the back end takes no adapter, and is sent the merged weights."""
    variables: Mapping[str, str] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        """Return the back end's environment variables. A value that the user has exported wins."""
        return {name: os.environ.get(name, value) for name, value in self.variables.items()}


BACKENDS = {
    "local": Capabilities("the local engine", ("cpu", "gpu")),
    "vllm": Capabilities(
        "vLLM",
        ("gpu",),
        package="vllm",
        tensor_parallel=True,
        quantization=True,
        reserves_memory=True,
        unsplit_images=False,
        merged_lora_only=("llava_onevision",),
        variables={
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork of a process that has used torch's threads can hang.
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It is compiled at its first use, with nvcc.
        },
    ),
}


def capabilities(config: DictConfig) -> Capabilities:
    return BACKENDS[config.actor_rollout_ref.rollout.name]


def keep_to_usable_backend(config: DictConfig) -> Iterator[str]:
    """Let a command that trains nothing take a GPU run's overrides on a CPU. Yields a note on each that is changed."""
    rollout = config.actor_rollout_ref.rollout
    for key, value in {"name": "local", "tensor_model_parallel_size": 1}.items():
        if config.hardware == "cpu" and rollout[key] != value:
            yield f"On a CPU, actor_rollout_ref.rollout.{key} is {value}, and not {rollout[key]}."
            rollout[key] = value


def backend_problems(config: DictConfig) -> Iterator[str]:
    """Yield the policy's rollout settings that the chosen back end cannot follow."""
    rollout, key = config.actor_rollout_ref.rollout, "actor_rollout_ref.rollout"
    usable = [name for name, backend in BACKENDS.items() if config.hardware in backend.hardware]
    if rollout.name not in usable:
        yield f"{NAME_KEY}={rollout.name} does not run on hardware={config.hardware}. Set it to {' or '.join(usable)}."
        return
    backend, parallel = capabilities(config), rollout.tensor_model_parallel_size
    if rollout.quantization and not backend.quantization:
        yield f"{key}.quantization is vLLM's, and needs hardware=gpu with {NAME_KEY}=vllm."
    if parallel != 1 and not backend.tensor_parallel:
        yield f"{key}.tensor_model_parallel_size={parallel}, but {backend.title} splits no model. Set it to 1."
    if rollout.dtype not in ("auto", "bfloat16", "float16", "half", "float32", "float"):
        yield f"{key}.dtype={rollout.dtype} must be bfloat16, float16 or float32."
