"""Estimate the memory use of each GPU and of the host from the models' sizes. docs/clusters.md has the method."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby

from omegaconf import DictConfig

from verl_ext.models.checks import served_length
from verl_ext.models.logits import LOGITS_AT_ONCE
from verl_ext.models.quantized import BYTES_A_WEIGHT
from verl_ext.models.size import Size
from verl_ext.planning.placement import Service, policy_service, same_servers
from verl_ext.planning.plan import Plan
from verl_ext.planning.rules import has_critic, scaled_by_micro_batch
from verl_ext.settings.backends import capabilities
from verl_ext.settings.sections import is_asynchronous, uses_qlora

GB = 2**30
PROCESS_GB = 1.0
"""A process takes this much of a GPU for CUDA's context and buffers, even while its server sleeps."""
POLICY = "actor_rollout_ref.rollout"
_MAX_SHARES = 0.95


@dataclass
class Load:
    """A load is the memory in GB that one GPU needs in each phase, and the sum of its servers' memory shares."""

    names: list[str] = field(default_factory=list)
    shares: float = 0
    sampling: float = 0
    training: float = 0
    host: float = 0
    """This GPU's models keep this much in the host's memory."""

    def add(self, name: str, other: "Load") -> None:
        self.names.append(name)
        for part in ("shares", "sampling", "training", "host"):
            setattr(self, part, getattr(self, part) + getattr(other, part))


@dataclass
class Estimate:
    loads: list[Load]
    lines: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return not (self.problems or self.warnings)


@dataclass(frozen=True)
class TrainerMemory:
    """The trainer needs these amounts of memory for each GPU, in GB, not counting CUDA's own."""

    resident: float
    """This much stays on the GPU during rollouts."""
    state: float
    """Weights, gradients and optimiser state take at most this much of the GPU at once."""
    working: float
    """An update takes this much beyond `state`."""
    host: float


def servers(plan: Plan) -> list[Service]:
    """Return the services that the plan runs beside the trainer, the policy's sampler first."""
    if plan.stage != "train" and not plan.local_policy:
        return list(plan.placement.services)
    shared = replace(policy_service(plan.config, plan.placement.policy_gpus), sleeps=plan.stage == "train")
    policy = plan.placement.sampler or shared
    apart = (each for each in plan.placement.services if plan.stage == "train" or not same_servers(each, policy))
    return [policy, *apart]


def estimate(plan: Plan, card_gb: float) -> Estimate:
    found = Estimate([Load() for _ in range(plan.placement.gpus)])
    if plan.stage in ("train", "sft"):
        trainer = trainer_memory(plan)
        sampling, training = trainer.resident + PROCESS_GB, trainer.state + trainer.working + PROCESS_GB
        for load in found.loads[: plan.placement.policy_gpus]:
            load.add("the trainer", Load(sampling=sampling, training=training, host=trainer.host))
        if trainer.state > card_gb:
            found.problems.append(
                f"The trainer's weights, gradients and optimiser take {trainer.state:.0f} GB of each {card_gb:.0f} GB "
                "GPU. Use more GPUs, LoRA, qlora=true or a smaller model."
            )
    for service in servers(plan):
        found.problems += _server_problems(plan.config, service, card_gb)
        name = service.name + (f" ({service.quantization})" if service.quantization else "")
        taken = server_load(plan, service, card_gb)
        for gpu in (gpu for gpus in service.gpus for gpu in gpus):
            found.loads[gpu].add(name, taken)
    _describe(found, plan.stage, card_gb)
    return found


def _describe(found: Estimate, stage: str, card_gb: float) -> None:
    for load, alike in groupby(range(len(found.loads)), found.loads.__getitem__):
        first, *rest = alike
        gpus = f"GPUs {first}-{rest[-1]}" if rest else f"GPU {first}"
        phases = {"sampling": load.sampling} if stage != "sft" else {}
        phases |= {"training": load.training} if stage in ("train", "sft") else {}
        needs = " and ".join(f"{gb:.0f} GB in {phase}" for phase, gb in phases.items())
        found.lines.append(f"{gpus}: {', '.join(load.names) or 'unused'}. About {needs}, of {card_gb:.0f}.")
        if load.shares > _MAX_SHARES:
            found.problems.append(
                f"On {gpus} the shares of memory add up to {load.shares:.2f}, and {_MAX_SHARES} is the most. Lower a "
                "gpu_memory_utilization, or give a role placement=own."
            )
        elif max(phases.values()) > card_gb:
            found.warnings.append(f"{gpus} may run out of memory. docs/clusters.md lists what saves some.")


def trainer_memory(plan: Plan) -> TrainerMemory:
    config, gpus, actor = plan.config, plan.placement.policy_gpus, plan.config.actor_rollout_ref.actor
    if plan.stage == "sft":
        trained, tokens = [(config.sft.model, config.sft.engine)], config.sft.data.max_token_len_per_gpu
    else:
        trained, tokens = [(config.actor_rollout_ref.model, actor.fsdp_config)], actor.ppo_max_token_len_per_gpu
        trained += [(config.critic.model, config.critic.fsdp)] * has_critic(config)
    frozen_tower = (config.sft if plan.stage == "sft" else actor).freeze_vision_tower
    unpackable = plan.stage == "train" and (actor.calculate_sum_pi_squared or scaled_by_micro_batch(actor))
    shares = config.savings.share_prefixes and not unpackable
    resident = loaded = working = host = 0.0
    for model, fsdp in trained:
        size = Size.of(model.path, model.trust_remote_code)
        each = (4 if "32" in fsdp.model_dtype else 2) / (min(fsdp.fsdp_size, gpus) if fsdp.fsdp_size > 0 else gpus)
        adapter = model.lora_rank * size.lora_parameters
        packed_count = size.linear_parameters * uses_qlora(model)
        weights = each * (size.parameters - packed_count + adapter)
        gradients = each * (adapter or size.parameters - frozen_tower * size.tower_parameters)
        if fsdp.offload_policy:
            host, weights, gradients = host + weights + 3 * gradients, 0, 0
        weights += BYTES_A_WEIGHT * packed_count  # Every rank has them all.
        stays = weights * (not fsdp.param_offload) + 2 * gradients * (not fsdp.optimizer_offload)
        resident, loaded = resident + stays, max(loaded, weights + 3 * gradients - stays)
        host += weights + 2 * gradients - stays
        # Adam's step, which comes when the activations are gone, takes as much again as the gradients.
        packed = shares and not (size.has_dropout or model.use_fused_kernels or fsdp.ulysses_sequence_parallel_size > 1)
        reloaded = BYTES_A_WEIGHT * packed_count  # veRL holds a second copy while it broadcasts or resumes them.
        working = max(working, gradients, reloaded, _activations(size, model, tokens, packed))
    policy = trained[0][0]
    if plan.stage == "train" and (actor.use_kl_loss or config.algorithm.use_kl_in_reward) and not policy.lora_rank:
        host += 4 * Size.of(policy.path, policy.trust_remote_code).parameters / gpus  # The reference model.
    return TrainerMemory(resident / GB, (resident + loaded) / GB, working / GB, host / GB)


def _activations(size: Size, model: DictConfig, tokens: int, packed: bool) -> float:
    """Return the bytes that the activations and logits of a full micro-batch take."""
    kept = size.layers * size.layer_bytes
    if model.enable_gradient_checkpointing:
        kept = 2 * size.layers * size.width + size.layer_bytes
    count = tokens * size.vocabulary
    logits = 20 * (count if size.alters_logits else min(count, LOGITS_AT_ONCE)) if packed else 8 * count
    # FSDP's half-precision copy of the embeddings and, if they are trained, two of their gradient.
    return tokens * kept + logits + (2 if model.lora_rank else 6) * size.vocabulary * size.width


def server_load(plan: Plan, service: Service, card_gb: float) -> Load:
    """Return the memory that one server takes on each of its GPUs."""
    config, share = plan.config, service.share * card_gb
    if service.model is None:
        return Load(shares=service.share, sampling=share, training=share)
    size, is_policy = size_of(config, service), service.key == POLICY
    sleeps, weights = service.sleeps, _weights_gb(size, service)
    if capabilities(config).reserves_memory:
        # Asleep, vLLM drops the weights that an update will replace, and moves any others to the host.
        kept = sleeps and (not is_policy or bool(config.actor_rollout_ref.model.lora_rank))
        return Load([], service.share, share, PROCESS_GB if sleeps else share, weights * kept)
    rollout, local = config.actor_rollout_ref.rollout, config.actor_rollout_ref.rollout.engine_kwargs.local
    width = 4 if rollout.dtype in ("float32", "float") else 2
    in_trainer = is_policy and sleeps
    packed_count = size.linear_parameters * (in_trainer and config.qlora)
    weights = ((size.parameters - packed_count) * width + packed_count * BYTES_A_WEIGHT) / GB
    requests = min(rollout.max_num_seqs, config.env.max_concurrent)
    if plan.stage == "train" and not is_asynchronous(config):
        requests = min(requests, config.data.train_batch_size * rollout.n)
    awake = weights + local.cache_gb + requests * (1 + local.draft_tokens) * size.vocabulary * width / GB
    if in_trainer:  # It keeps its weights.
        return Load(sampling=awake, training=weights)
    return Load(sampling=awake + PROCESS_GB, training=PROCESS_GB + awake * (not sleeps), host=weights * sleeps)


def size_of(config: DictConfig, service: Service) -> Size:
    return Size.of(str(service.model), _is_trusted(config, service))


def _is_trusted(config: DictConfig, service: Service) -> bool:
    policy = config.actor_rollout_ref.model
    return bool(policy.trust_remote_code and service.model == policy.path)


def _weights_gb(size: Size, service: Service) -> float:
    each = 2 if not service.quantization else 1 if "8" in service.quantization else 0.5
    return min(size.stored_bytes, size.parameters * each) / service.tensor_parallel / GB


def least_gb(config: DictConfig, service: Service) -> float:
    """Return the GB that a server needs on each of its GPUs for its weights and one whole context."""
    size, length = size_of(config, service), served_length(config, str(service.model), _is_trusted(config, service))
    if service.key == POLICY:
        length = config.actor_rollout_ref.rollout.max_model_len or length
    return _weights_gb(size, service) + length * size.cache_bytes / service.tensor_parallel / GB + PROCESS_GB


def _server_problems(config: DictConfig, service: Service, card_gb: float) -> Iterator[str]:
    if service.model is None:
        return
    heads, least = size_of(config, service).heads, least_gb(config, service)
    if heads % service.tensor_parallel:
        yield f"The {heads} attention heads of {service.name} cannot be split over {service.tensor_parallel} GPUs."
    needs = f"The weights of {service.name} and one whole context need {least:.1f} GB a GPU"
    if not capabilities(config).reserves_memory:
        yield from [f"{needs}, and there are {card_gb:.0f}. Use a smaller model."] * (least > card_gb)
    elif least > service.share * card_gb:
        yield (
            f"{needs}, and its share is {service.share * card_gb:.1f}. Raise {service.key}.gpu_memory_utilization "
            f"above {least / card_gb:.2f}, or its tensor parallelism, or quantise it."
        )
