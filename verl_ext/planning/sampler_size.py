"""Divide the GPUs between the trainer and a sampler of its own, as far as the user has not."""

from collections.abc import Sequence

from envs.core.errors import UserError
from verl_ext.planning.hardware import Node
from verl_ext.planning.placement import Service
from verl_ext.planning.plan import Plan

_GPUS = "actor_rollout_ref.rollout.n_gpus_per_node"


def size_sampler(plan: Plan, nodes: Sequence[Node], others: Sequence[Service]) -> None:
    """Give the sampler a node of a cluster, half of the GPUs that other models leave of a machine, or a CPU process."""
    trainer, rollout = plan.config.trainer, plan.config.actor_rollout_ref.rollout
    cards, unit = [node.gpus for node in nodes if node.has_cards and node.gpus], rollout.tensor_model_parallel_size
    per_node = max(cards, default=trainer.n_gpus_per_node)
    if plan.config.hardware == "cpu":
        plan.default(_GPUS, 1)
    elif trainer.nnodes > 1 or len(cards) > 1:
        plan.default(_GPUS, max(unit, per_node // unit * unit))
        if rollout.n_gpus_per_node >= per_node:
            plan.default("trainer.nnodes", max(1, trainer.nnodes - rollout.nnodes))
    else:
        free = per_node - sum(service.own_gpus for service in others)
        left = free - trainer.n_gpus_per_node if "trainer.n_gpus_per_node" in plan.set_keys else free // 2
        plan.default(_GPUS, max(unit, left // unit * unit))
        plan.default("trainer.n_gpus_per_node", max(1, free - rollout.nnodes * rollout.n_gpus_per_node))
    if rollout.n_gpus_per_node % unit:
        raise UserError(f"actor_rollout_ref.rollout.tensor_model_parallel_size={unit} does not divide {_GPUS}.")
