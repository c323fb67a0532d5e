"""Fit a run onto the available nodes, so that Ray never waits for resources that cannot come."""

from collections.abc import Iterator, Sequence

from omegaconf import DictConfig

from envs.core.errors import UserError
from verl_ext.planning.hardware import Node, cluster_address, nodes_for
from verl_ext.planning.placement import Placement, Service, own_sampler, place, services, sharing_problems
from verl_ext.planning.plan import Plan
from verl_ext.planning.sampler_size import size_sampler
from verl_ext.settings.backends import NAME_KEY, Capabilities, capabilities
from verl_ext.settings.sections import has_own_sampler

SPARE_CPUS = 3
"""Ray must have so many CPUs spare on each node: for TransferQueue's two actors, and one to start a server."""
_SAMPLERS_CPUS = 2
"""veRL reserves so many for each GPU of a sampler that runs apart from the trainer."""


def resolve_placement(plan: Plan) -> None:
    """Size the trainer and place the models. By default it takes all GPUs that no other model has to itself."""
    config, nodes, trainer = plan.config, nodes_for(plan.stage), plan.tree.trainer
    wanted = services(config, plan.stage)
    if problems := list(_unsupported(wanted, capabilities(config))):
        raise UserError(*problems)
    if config.hardware == "cpu":
        wanted = []
    if plan.stage == "train":
        if has_own_sampler(config):
            size_sampler(plan, nodes, wanted)
        if config.hardware == "gpu" and any(node.has_cards for node in nodes):
            trainer.nnodes, trainer.n_gpus_per_node = _largest_trainer(plan, nodes, wanted)
        shape = trainer.nnodes, trainer.n_gpus_per_node
    else:
        shape = 1, trainer.n_gpus_per_node if plan.stage == "sft" else _evaluations_gpus(plan, nodes[0], wanted)
    plan.placement = place(wanted, shape[0] * shape[1], own_sampler(config, plan.stage))
    if problems := list(sharing_problems(plan.placement, shape[1])):
        raise UserError(*problems)
    if config.hardware == "gpu" or (plan.stage == "train" and (cluster_address() or shape[0] > 1)):
        plan.machine_problems += _shortages(plan, nodes, shape)
    plan.machine_problems += [
        f'bitsandbytes is not installed on {node.address}. Run `pip install ".[qlora]"` in the checkout.'
        for node in working(nodes)
        if plan.trains and config.qlora and "bitsandbytes" not in node.packages
    ]


def _unsupported(wanted: Sequence[Service], backend: Capabilities) -> Iterator[str]:
    for service in wanted:
        quantised, split = bool(service.quantization), service.tensor_parallel > 1
        if (quantised and not backend.quantization) or (split and not backend.tensor_parallel):
            yield (
                f"{service.key}: quantization and tensor_parallel_size are vLLM's, and need hardware=gpu with "
                f"{NAME_KEY}=vllm."
            )


def _largest_trainer(plan: Plan, nodes: Sequence[Node], wanted: list[Service]) -> tuple[int, int]:
    trainer = plan.config.trainer
    count, size = trainer.nnodes, trainer.n_gpus_per_node
    counts = [count] if plan.is_set("trainer.nnodes") else range(count, 0, -1)
    sizes = [size] if plan.is_set("trainer.n_gpus_per_node") else range(size, 0, -1)
    sampler = own_sampler(plan.config, plan.stage)
    parallel = [] if sampler else [plan.config.actor_rollout_ref.rollout.tensor_model_parallel_size]
    parallel += [service.tensor_parallel for service in wanted if not service.own]
    shapes = [(count, size) for count in counts for size in sizes if not any(size % each for each in parallel)]
    fitting = (
        shape for shape in shapes if _fits(nodes, shape, place(wanted, shape[0] * shape[1], sampler), with_cpus=False)
    )
    return max(fitting, key=lambda shape: (shape[0] * shape[1], shape[1]), default=(count, size))


def _evaluations_gpus(plan: Plan, machine: Node, wanted: list[Service]) -> int:
    parallel = [service.tensor_parallel for service in wanted if not service.own]
    if plan.local_policy:
        parallel.append(plan.config.actor_rollout_ref.rollout.tensor_model_parallel_size)
    if not parallel:
        return 0
    left, unit = machine.gpus - sum(service.own_gpus for service in wanted), max(parallel)
    return max(unit, left // unit * unit)


def _fits(nodes: Sequence[Node], shape: tuple[int, int], placement: Placement, with_cpus: bool) -> bool:
    """Return whether a placement fits. Each trainer group takes its own node, and replicas the tightest fit."""
    room = [[node.gpus, node.cpus - SPARE_CPUS] for node in sorted(nodes, key=lambda node: node.gpus)]
    groups = [(shape[1], placement.slots, True)] * shape[0]
    cpus_of = {each: _SAMPLERS_CPUS if each is placement.sampler else 1 for each in placement.apart}
    groups += sorted(((len(gpus), cpus, False) for each, cpus in cpus_of.items() for gpus in each.gpus), reverse=True)
    without_trainer = list(room)
    for gpus, cpus_each, alone in groups:
        cpus = gpus * cpus_each
        able = [left for left in (without_trainer if alone else room) if left[0] >= gpus]
        if not (able := [left for left in able if left[1] >= cpus or not with_cpus]):
            return False
        chosen = min(able)
        if alone:
            without_trainer = [left for left in without_trainer if left is not chosen]
        chosen[0] -= gpus
        chosen[1] -= cpus
    return True


def _shortages(plan: Plan, nodes: Sequence[Node], shape: tuple[int, int]) -> Iterator[str]:
    config, placement = plan.config, plan.placement
    joins = plan.stage == "train" and cluster_address()
    needs = f"{shape[0]} node(s) with {shape[1]} GPU(s) for the {'trainer' if plan.stage == 'train' else 'run'}"
    needs += "".join(f", and {each.own_gpus} for {each.name}" for each in placement.apart)
    if shape[0] > 1 and not joins:
        yield f"trainer.nnodes={shape[0]} needs a Ray cluster. Set RAY_ADDRESS, or use scripts_exp/ray_submit.sh."
    elif not _fits(nodes, shape, placement, with_cpus=False):
        free = ", ".join(
            f"{node.gpus} on {node.address}" + (f" (other jobs hold {node.busy_gpus})" if node.busy_gpus else "")
            for node in nodes
        )
        fix = "Lower trainer.n_gpus_per_node, the replicas or the tensor parallelism, or set hardware=cpu."
        if config.hardware == "cpu":
            fix = "Ray counts a rank as a GPU, so start each node with --num-gpus=RANKS."
        yield f"This needs {needs}. Free are {free}. {fix}"
    elif not _fits(nodes, shape, placement, with_cpus=True):
        free = ", ".join(f"{node.cpus:g} on {node.address}" for node in nodes)
        yield (
            f"Ray reserves {placement.slots} CPUs for each of the trainer's GPUs, {_SAMPLERS_CPUS} for each of a "
            f"separate sampler's, one for each other GPU, and {SPARE_CPUS} a node. Free are {free}. They are only "
            "counted, so raise `ray start --num-cpus`."
        )
    elif joins and config.hardware == "gpu" and not any(node.has_cards for node in nodes):
        yield "No node of the cluster has an NVIDIA GPU. Set hardware=cpu."
    samples = plan.stage == "train" or plan.local_policy or any(each.model for each in placement.services)
    engine = capabilities(config).package if samples else None
    for node in working(nodes):
        if config.actor_rollout_ref.rollout.quantization == "torchao" and "torchao" not in node.packages:
            yield f"torchao is not installed on {node.address}. Run `pip install torchao`."
        if missing := [name for name in ("verl_ext", "verl") if name not in node.packages]:
            extra = "[gpu]" if engine else ""
            yield f'{missing[0]} is not installed on {node.address}. Run `pip install ".{extra}"` in the checkout.'
        elif engine and engine not in node.packages:
            yield (
                f'{engine} is not installed on {node.address}. Run `pip install ".[gpu]"` in the checkout, or set '
                f"{NAME_KEY}=local to sample with MedRL's own engine, which needs nothing more and is slower."
            )


def working(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes on which a model may run: those with GPUs, or all if none has any."""
    return [node for node in nodes if node.gpus or node.busy_gpus] or list(nodes)


def size_by_hardware(config: DictConfig, nodes: Sequence[Node]) -> None:
    """Default the trainer's size to the GPUs found. With none, the file's values stay, to check for elsewhere."""
    if config.hardware == "gpu" and (counts := [node.gpus for node in nodes if node.has_cards and node.gpus]):
        config.trainer.n_gpus_per_node = max(counts)
        if config.trainer.nnodes > 1:
            config.trainer.nnodes = len(counts)
