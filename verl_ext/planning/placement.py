"""Assign GPUs to the policy, the served roles and the scoring models."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig

from envs.core.errors import UserError
from verl_ext.planning.scorers import scoring_models
from verl_ext.settings.sections import Role, has_own_sampler, is_asynchronous, roles

SCORERS = "the scorers"
OWN_SHARE = 0.85
_VERLS_SLOTS = 3


@dataclass(frozen=True)
class Service:
    """A service is the set of servers for one model, or for the scoring models, with the GPUs that they take."""

    name: str
    key: str
    """The config section that holds the service's settings."""
    model: str | None
    own: bool
    """Whether the service has its GPUs to itself."""
    replicas: int | None
    """The number of replicas, or None for as many as the policy's GPUs hold."""
    tensor_parallel: int
    share: float
    quantization: str | None = None
    gpus: tuple[range, ...] = ()
    """The GPUs of each replica. The policy's GPUs are numbered first."""
    sleeps: bool = False
    """Whether its servers leave their memory to the trainer during each update."""

    @property
    def own_gpus(self) -> int:
        return (self.replicas or 1) * self.tensor_parallel if self.own else 0


@dataclass(frozen=True)
class Placement:
    policy_gpus: int
    services: tuple[Service, ...]
    sampler: Service | None = None
    """The policy's sampler, if it has GPUs of its own."""

    @property
    def apart(self) -> list[Service]:
        """Return the services that have GPUs of their own."""
        return [each for each in (self.sampler, *self.services) if each and each.own]

    @property
    def gpus(self) -> int:
        return self.policy_gpus + sum(service.own_gpus for service in self.apart)

    @property
    def slots(self) -> int:
        """Return how many processes Ray must let onto each of the trainer's GPUs. It reserves a CPU for each."""
        sharers = Counter(gpu for each in self.services if not each.own for gpus in each.gpus for gpu in gpus)
        return max(_VERLS_SLOTS, 1 + max(sharers.values(), default=0))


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


def own_sampler(config: DictConfig, stage: str) -> Service | None:
    """Return the policy's sampler if it runs apart from the trainer."""
    if stage != "train" or not has_own_sampler(config):
        return None
    rollout = config.actor_rollout_ref.rollout
    replicas = rollout.nnodes * rollout.n_gpus_per_node // rollout.tensor_model_parallel_size
    return replace(policy_service(config, 1), name="the policy's sampler", own=True, replicas=replicas)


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


def policy_service(config: DictConfig, gpus: int) -> Service:
    rollout, key = config.actor_rollout_ref.rollout, "actor_rollout_ref.rollout"
    size, share = rollout.tensor_model_parallel_size, rollout.gpu_memory_utilization
    model = config.actor_rollout_ref.model.path
    return place([Service("the policy", key, model, False, None, size, share, rollout.quantization)], gpus).services[0]


def same_servers(service: Service, policy: Service) -> bool:
    """Return whether the servers of an evaluation's policy can also play a served role."""
    return (service.model, service.quantization) == (policy.model, policy.quantization) and not service.own


def trainers_placement(config: DictConfig) -> Placement:
    wanted = services(config, "train") if config.hardware == "gpu" else []
    return place(wanted, config.trainer.nnodes * config.trainer.n_gpus_per_node, own_sampler(config, "train"))


def sharing_problems(placement: Placement, per_node: int) -> Iterator[str]:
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
