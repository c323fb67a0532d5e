"""Check the settings of veRL's asynchronous modes, and choose those that the user has left alone."""

import math
from collections.abc import Iterator

from omegaconf import DictConfig, OmegaConf

from verl_ext.planning.hardware import computes_on_cpu, nodes_for
from verl_ext.planning.placement import OWN_SHARE
from verl_ext.planning.plan import Plan
from verl_ext.planning.scheduling import working
from verl_ext.settings.sections import has_own_sampler, is_asynchronous

MODES = ("sync", "colocate_async", "separate_async")
_ROLLOUT, _MODEL = "actor_rollout_ref.rollout", "actor_rollout_ref.model"
_MINI_BATCH, _SYNC_STEP = "actor_rollout_ref.actor.ppo_mini_batch_size", "trainer.v1.separate_async.parameter_sync_step"
_THRESHOLD, _STRATEGY = (f"trainer.v1.sampler.max_off_policy_{name}" for name in ("threshold", "strategy"))
_CORRECTION, _TRANSFER = "algorithm.rollout_correction", f"{_ROLLOUT}.checkpoint_engine"
_VERSIONS, _BATCHES_AHEAD = 4, 2
"""These are the default threshold and warm-up. A judge may then take two updates' time and hold nothing up."""


def may_be_stale(config: DictConfig) -> bool:
    """Return whether a step may train on episodes that earlier weights sampled."""
    return is_asynchronous(config) and OmegaConf.select(config, _THRESHOLD) != 1


def _warm_up_key(config: DictConfig) -> str:
    return f"trainer.v1.{config.trainer.v1.trainer_mode}.num_warmup_batches"


def resolve_asynchronous(plan: Plan) -> Iterator[str]:
    """Set the mode's defaults, and yield its problems. A synchronous run's config is left as it is."""
    config = plan.config
    if (mode := config.trainer.v1.trainer_mode) not in MODES:
        yield f"trainer.v1.trainer_mode={mode} must be one of {', '.join(MODES)}."
    elif is_asynchronous(config):
        yield from _resolve_staleness(plan)
        if has_own_sampler(config):
            yield from _resolve_sampler(plan)
    elif config.actor_rollout_ref.rollout.nnodes:
        plan.warnings.append(f"{_ROLLOUT}.nnodes has no effect without trainer.v1.trainer_mode=separate_async.")


def _resolve_staleness(plan: Plan) -> Iterator[str]:
    config, warm_up_key = plan.config, _warm_up_key(plan.config)
    plan.default(_STRATEGY, "wait")
    plan.default(_THRESHOLD, _VERSIONS)
    if type(threshold := OmegaConf.select(config, _THRESHOLD)) is not int or threshold < 0:
        yield f"{_THRESHOLD}={threshold} must be a whole number above 0, so that staleness has a bound."
        return
    if threshold == 0:
        plan.notes.append(f"{_THRESHOLD} counts versions of the weights, so no staleness at all is 1, which is used.")
        OmegaConf.update(config, _THRESHOLD, threshold := 1)
    plan.default(warm_up_key, min(_BATCHES_AHEAD, threshold - 1))
    if type(ahead := OmegaConf.select(config, warm_up_key)) not in (int, float) or not 0 <= ahead < math.inf:
        yield f"{warm_up_key}={ahead} must be a number, at least 0."
    elif ahead > threshold - 1:
        yield f"{warm_up_key}={ahead} plays too far ahead for {_THRESHOLD}={threshold}. Lower it to {threshold - 1}."
    if (strategy := OmegaConf.select(config, _STRATEGY)) not in ("wait", "drop"):
        yield f"{_STRATEGY}={strategy} must be wait or drop."
    if config.trainer.v1.sampler.custom_sampler.path:
        yield "trainer.v1.sampler.custom_sampler cannot replace the buffer of an asynchronous run."
    if may_be_stale(config):
        # An episode's clock runs on while it waits behind earlier batches, and through their updates.
        plan.default("env.deadline", config.env.deadline * threshold)
        correction = config.algorithm.rollout_correction
        if not (correction.rollout_rs or correction.bypass_mode):
            plan.default(f"{_CORRECTION}.rollout_is", "token")
        if not (correction.rollout_is or correction.rollout_rs or correction.bypass_mode):
            plan.warnings.append(f"Stale episodes are not corrected for. Consider {_CORRECTION}.rollout_is=token.")
        if config.repeatable:
            yield f"What an asynchronous run samples depends on timing. For repeatable=true, set {_THRESHOLD}=1."


def _resolve_sampler(plan: Plan) -> Iterator[str]:
    config, rollout = plan.config, plan.config.actor_rollout_ref.rollout
    plan.default("actor_rollout_ref.hybrid_engine", False)
    if config.actor_rollout_ref.hybrid_engine or config.trainer.v1.separate_async.hybrid_rollout.enable_switch:
        yield (
            "With separate_async the trainer's GPUs never sample. Leave actor_rollout_ref.hybrid_engine and "
            "trainer.v1.separate_async.hybrid_rollout.enable_switch off."
        )
    yield from _resolve_updates(plan)
    plan.default(f"{_ROLLOUT}.nnodes", 1)
    if any(type(count) is not int or count < 1 for count in (rollout.nnodes, rollout.n_gpus_per_node)):
        yield f"{_ROLLOUT}.nnodes and {_ROLLOUT}.n_gpus_per_node size the sampler, and must be whole numbers above 0."
    plan.default(f"{_ROLLOUT}.gpu_memory_utilization", OWN_SHARE)
    has_nccl = not computes_on_cpu(config) and all("cupy" in node.packages for node in working(nodes_for("train")))
    plan.default(f"{_TRANSFER}.backend", "nccl" if has_nccl else "ray")
    if (backend := rollout.checkpoint_engine.backend) == "ray":
        rollout.checkpoint_engine.custom_backend_module = "verl_ext.cluster.weight_transfer"
    elif backend == "naive" or (computes_on_cpu(config) and not rollout.checkpoint_engine.custom_backend_module):
        yield f"{_TRANSFER}.backend={backend} cannot reach this sampler. Set it to ray."
    # veRL's checkpoint engines carry no adapter. Unmerged, the sampler would get the base weights again and again.
    plan.default(f"{_MODEL}.lora.merge", True)
    if not config.actor_rollout_ref.model.lora.merge:
        yield f"A sampler of its own takes merged weights. Leave {_MODEL}.lora.merge=true."


def _resolve_updates(plan: Plan) -> Iterator[str]:
    """Make veRL's two keys for the number of updates between two versions of the sampler's weights agree."""
    batch, given = plan.config.data.train_batch_size, OmegaConf.select(plan.config, _SYNC_STEP)
    if _SYNC_STEP in plan.set_keys and all(type(each) is int and each > 0 for each in (batch, given)):
        plan.default(_MINI_BATCH, max(1, batch // given))
    mini_batch = OmegaConf.select(plan.config, _MINI_BATCH)
    if all(type(each) is int and each > 0 for each in (batch, mini_batch)):
        plan.default(_SYNC_STEP, batch // mini_batch)
        if _SYNC_STEP in plan.set_keys and given != batch / mini_batch:
            yield f"{_SYNC_STEP}={given} times {_MINI_BATCH}={mini_batch} must equal data.train_batch_size={batch}."


def describe(config: DictConfig) -> Iterator[str]:
    """Yield the lines that tell the user where an asynchronous run samples, and how stale its episodes may be."""
    if not is_asynchronous(config):
        return
    rollout, sampler = config.actor_rollout_ref.rollout, config.trainer.v1.sampler
    place = "on the trainer's ranks, paused during updates"
    if has_own_sampler(config):
        count = rollout.nnodes * rollout.n_gpus_per_node
        place = f"{count} {'process(es)' if config.hardware == 'cpu' else 'GPU(s)'} of its own"
        place += f", sent the weights through {rollout.checkpoint_engine.backend}"
    yield f"Sampler: {place} ({config.trainer.v1.trainer_mode})"
    correction, ahead = config.algorithm.rollout_correction.rollout_is, OmegaConf.select(config, _warm_up_key(config))
    yield (
        f"Staleness: at most {sampler.max_off_policy_threshold - 1} step(s) ({sampler.max_off_policy_strategy}), "
        f"playing {ahead} batch(es) ahead; importance weights: {correction or 'none'}"
    )
