"""Make veRL offload the reference policy without `pin_memory=True`, since pinning needs a GPU driver."""

from torch.distributed.fsdp import CPUOffloadPolicy
from verl.workers.engine.fsdp import transformer_impl


def apply() -> None:
    transformer_impl.CPUOffloadPolicy = lambda pin_memory: CPUOffloadPolicy(pin_memory=False)
