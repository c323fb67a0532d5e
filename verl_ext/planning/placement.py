"""The GPUs of the trainer, its sampler, the served roles and the scorers, and whether the nodes can give them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig

from envs.core.errors import UserError
from verl_ext.planning.hardware import Node, cluster_address, nodes_for, working
from verl_ext.planning.plan import Placement, Plan, Service
from verl_ext.planning.tasks import scoring_models
from verl_ext.settings.backends import NAME_KEY, Capabilities, capabilities
from verl_ext.settings.sections import Role, has_own_sampler, is_asynchronous, roles

SCORERS = "the scorers"
OWN_SHARE = 0.85
SPARE_CPUS = 3
"""The CPUs that Ray must have spare on each node: for TransferQueue's two actors, and one to start a server."""
_SAMPLERS_CPUS = 2
"""The CPUs that veRL reserves for each GPU of a sampler that runs apart from the trainer."""
_SAMPLERS_GPUS = "actor_rollout_ref.rollout.n_gpus_per_node"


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
            _size_sampler(plan, nodes, wanted)
        if config.hardware == "gpu" and any(node.has_cards for node in nodes):
            trainer.nnodes, trainer.n_gpus_per_node = _largest_trainer(plan, nodes, wanted)
        shape = trainer.nnodes, trainer.n_gpus_per_node
    else:
        shape = 1, trainer.n_gpus_per_node if plan.stage == "sft" else _evaluations_gpus(plan, nodes[0], wanted)
    plan.placement = place(wanted, shape[0] * shape[1], _own_sampler(config, plan.stage))
    if problems := list(_sharing_problems(plan.placement, shape[1])):
        raise UserError(*problems)
    if config.hardware == "gpu" or (plan.stage == "train" and (cluster_address() or shape[0] > 1)):
        plan.machine_problems += _shortages(plan, nodes, shape)
    plan.machine_problems += [
        f'bitsandbytes is not installed on {node.address}. Run `pip install ".[qlora]"` in the checkout.'
        for node in working(nodes)
        if plan.trains and config.qlora and "bitsandbytes" not in node.packages
    ]


def trainers_placement(config: DictConfig) -> Placement:
    wanted = services(config, "train") if config.hardware == "gpu" else []
    return place(wanted, config.trainer.nnodes * config.trainer.n_gpus_per_node, _own_sampler(config, "train"))


def services(config: DictConfig, stage: str) -> list[Service]:
    """Return the services that a run needs beside the policy. Roles that name the same model share one."""
    if stage == "sft":
        return []
    by_model: dict[str, dict[str, Role]] = {}
    for name, role in roles(config).items():
        if role.kind == "served":
            by_model.setdefault(str(role.model), {})[name] = role
    usual_size = 1 if stage == "train" else config.actor_rollout_ref.rollout.tensor_model_parallel_size
    found = [_served(config, model, sharing, usual_size) for model, sharing in by_model.items()]
    if stage == "train" and not is_asynchronous(config):  # Or else episodes need them during updates too.
        found = [replace(service, sleeps=not service.own) for service in found]
    if (models := scoring_models(config, stage)) and (chosen := models.hosting).gpu:
        own = chosen.placement == "own" if chosen.placement else stage == "train"
        share = chosen.gpu_memory_utilization or (OWN_SHARE if own else 0.05)
        found.append(Service(SCORERS, "env.scorers", None, own, chosen.replicas if stage == "train" else 1, 1, share))
    return found


def policy_service(config: DictConfig, gpus: int) -> Service:
    rollout, key = config.actor_rollout_ref.rollout, "actor_rollout_ref.rollout"
    size, share = rollout.tensor_model_parallel_size, rollout.gpu_memory_utilization
    model = config.actor_rollout_ref.model.path
    return place([Service("the policy", key, model, False, None, size, share, rollout.quantization)], gpus).services[0]


def same_servers(service: Service, policy: Service) -> bool:
    """Return whether the servers of an evaluation's policy can also play a served role."""
    return (service.model, service.quantization) == (policy.model, policy.quantization) and not service.own


def place(wanted: list[Service], policy_gpus: int, sampler: Service | None = None) -> Placement:
    """Assign GPUs to each service. Those that share the policy's GPUs take them in turn, to spread the load."""
    placed, next_own, next_shared = [], policy_gpus, 0
    for service in filter(None, (sampler, *wanted)):
        size = service.tensor_parallel
        if service.own:
            starts = list(range(next_own, next_own + service.own_gpus, size))
            next_own += service.own_gpus
        else:
            room, first = max(1, policy_gpus // size), -(-next_shared // size)
            starts = [(first + number) % room * size for number in range(service.replicas or room)]
            next_shared = starts[-1] + size
        placed.append(replace(service, gpus=tuple(range(start, start + size) for start in starts)))
    return Placement(policy_gpus, tuple(placed[1:]), placed[0]) if sampler else Placement(policy_gpus, tuple(placed))


def _served(config: DictConfig, model: str, sharing: dict[str, Role], usual_size: int) -> Service:
    def agreed(key: str) -> Any:
        values = {name: getattr(role, key) for name, role in sharing.items() if getattr(role, key) is not None}
        if len(set(values.values())) > 1:
            keys = " and ".join(f"roles.{name}.{key}" for name in values)
            raise UserError(f"{keys} differ, but these roles share one model's servers. Set it for one of them.")
        return next(iter(values.values()), None)

    own = agreed("placement") == "own"
    shares = [role.gpu_memory_utilization for role in sharing.values() if role.gpu_memory_utilization]
    return Service(
        f"the {' and the '.join(sharing)}",
        f"roles.{next(iter(sharing))}",
        model,
        own,
        agreed("replicas"),
        agreed("tensor_parallel_size") or usual_size,
        max(shares, default=OWN_SHARE if own else config.served_memory_share),
        agreed("quantization"),
    )


def _own_sampler(config: DictConfig, stage: str) -> Service | None:
    """Return the policy's sampler if it runs apart from the trainer."""
    if stage != "train" or not has_own_sampler(config):
        return None
    rollout = config.actor_rollout_ref.rollout
    replicas = rollout.nnodes * rollout.n_gpus_per_node // rollout.tensor_model_parallel_size
    return replace(policy_service(config, 1), name="the policy's sampler", own=True, replicas=replicas)


def _size_sampler(plan: Plan, nodes: Sequence[Node], others: Sequence[Service]) -> None:
    """Give the sampler a node of a cluster, half of the GPUs that other models leave of a machine, or a CPU process."""
    trainer, rollout = plan.config.trainer, plan.config.actor_rollout_ref.rollout
    cards, unit = [node.gpus for node in nodes if node.has_cards and node.gpus], rollout.tensor_model_parallel_size
    per_node = max(cards, default=trainer.n_gpus_per_node)
    if plan.config.hardware == "cpu":
        plan.default(_SAMPLERS_GPUS, 1)
    elif trainer.nnodes > 1 or len(cards) > 1:
        plan.default(_SAMPLERS_GPUS, max(unit, per_node // unit * unit))
        if rollout.n_gpus_per_node >= per_node:
            plan.default("trainer.nnodes", max(1, trainer.nnodes - rollout.nnodes))
    else:
        free = per_node - sum(service.own_gpus for service in others)
        left = free - trainer.n_gpus_per_node if "trainer.n_gpus_per_node" in plan.set_keys else free // 2
        plan.default(_SAMPLERS_GPUS, max(unit, left // unit * unit))
        plan.default("trainer.n_gpus_per_node", max(1, free - rollout.nnodes * rollout.n_gpus_per_node))
    if rollout.n_gpus_per_node % unit:
        raise UserError(
            f"actor_rollout_ref.rollout.tensor_model_parallel_size={unit} does not divide {_SAMPLERS_GPUS}."
        )


def _sharing_problems(placement: Placement, per_node: int) -> Iterator[str]:
    for service in placement.services:
        size, key = service.tensor_parallel, service.key
        if not service.own and per_node % size:
            yield (
                f"{key}.tensor_parallel_size={size} does not divide the {per_node} GPU(s) that it shares on a node. "
                f"Lower it, or set {key}.placement=own."
            )
        elif not service.own and len(service.gpus) * size > placement.policy_gpus:
            yield (
                f"{key}.replicas={service.replicas} needs {len(service.gpus) * size} GPU(s), and it shares "
                f"{placement.policy_gpus}. Lower it."
            )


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
    sampler = _own_sampler(plan.config, plan.stage)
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
