"""veRL offloads the reference policy with `pin_memory=True`, and pinning needs a GPU driver."""

from torch.distributed.fsdp import CPUOffloadPolicy
from verl.workers.engine.fsdp import transformer_impl


def apply() -> None:
    transformer_impl.CPUOffloadPolicy = lambda pin_memory: CPUOffloadPolicy(pin_memory=False)
