"""Find how a command's settings differ from those of the run that it would resume."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from envs.core.env import LIMITS
from verl_ext.runs.run_folder import read_config, read_run, without_secrets
from verl_ext.settings.sections import leaves


def _keys(*patterns: str) -> re.Pattern[str]:
    """Return a pattern that matches these config keys and all keys under them."""
    return re.compile(rf"(?:{'|'.join(patterns)})(?:\.|$)")


# These may change on resuming: a run's length, what it saves and shows, its speed, and paths of fingerprinted files.
_EXEMPT = _keys(
    *("run_dir", "model$", "experiment", "algo", "split", "savings", "ray_kwargs", "transfer_queue", "global_profiler"),
    r"trainer\.(total_training_steps|total_epochs|(save|test)_freq|val_before_train|max_\w*ckpt_to_keep|logger)",
    *("default_models", "checkpoint_minutes", "resource_timeout", "gpu_memory_gb", "served_memory_share"),
    *("small_gpu", "scaling", "token_caps"),  # What they chose is compared, under its own keys.
    r"trainer\.(default_local_dir|project_name|experiment_name|resume_mode|log_val_generations)",
    r"(roles\.\w+|env\..*scorers)\.(gpu|placement|replicas|tensor_parallel_size)",
    r"actor_rollout_ref\.rollout\.(agent\.num_workers|nnodes|n_gpus_per_node|checkpoint_engine)",
    r".*\b(use_remove_padding|attn_implementation)",
    *(rf"env\.{name}" for name in LIMITS),
    r"(policy|roles\.\w+)\.(url|api_key_env|concurrency|timeout|retries)",
    r".*\b(profiler|trace|engine_kwargs\.local|enable_prefix_caching|gpu_memory_utilization|max_num_\w+)",
    r".*\b(\w*max_token_len_per_gpu|enable_gradient_checkpointing|(param|optimizer)_offload)",
)
_ADDRESS = _keys(r"(policy|roles\.\w+)\.url")
_SCORING = _keys(
    *("env", "roles", "policy", "seed", "best_by", r"actor_rollout_ref\.rollout\.(val_kwargs|multi_turn)"),
    r"data\.(val_\w+|max_(prompt|response)_length|apply_chat_template_kwargs|mm_processor_kwargs)",
)
_EVALUATED = _keys(
    r"data\.train_files",
    r"actor_rollout_ref\.(model\.(path|tokenizer_path|custom_chat_template)|rollout\.quantization)",
)
# These choose an evaluation's episodes, or its baselines, and change nothing in an episode of the policy.
_EPISODE_SELECTION = _keys(r"data\.(train_files|val_max_samples)", r"actor_rollout_ref\.rollout\.val_kwargs\.n")
# These give the checkpoint's tensors their shapes, and their number.
_CHECKPOINT_SHAPE = _keys(
    r"trainer\.(nnodes|n_gpus_per_node)",
    r".*\b(qlora|lora_rank|target_modules|strategy|fsdp_size|optim\.optimizer)",
    r"critic\.enable",
    r".*\bfreeze_vision_tower",  # A frozen tower has no state in the optimiser.
)
# veRL's SFT trainer saves a position in the data, which would mean something else.
_SFT_ORDER = _keys(r"data\.(train_files|train_batch_size|train_max_samples)")
_FEATURE = re.compile(r"env\.(tasks\.\w+\.)?\w+\.enable")
_SHOWN = 80


@dataclass(frozen=True)
class Change:
    text: str
    can_be_forced: bool
    alters_scores: bool
    alters_episodes: bool


def since(
    folder: Path,
    config: DictConfig,
    stage: str,
    typed_keys: Sequence[str],
    fingerprints: Mapping[str, str],
    finished: bool,
) -> list[Change]:
    """Return the changes that matter. A server may move while it is asked, but a `finished` score is that server's."""
    old = _settings(read_config(folder), stage, read_run(folder)["fingerprints"])
    new = _settings(without_secrets(OmegaConf.to_container(config, resolve=True)), stage, fingerprints)
    old.setdefault("model.lora.qlora" if stage == "sft" else "qlora", False)  # An earlier release had none.
    found = []
    for key in dict.fromkeys([*new, *old]):
        before, after = old.get(key), new.get(key)
        # A key that a later release has added is no change, unless this command sets it.
        novel = key not in old and not any(f"{key}.".startswith(f"{typed}.") for typed in typed_keys)
        matters = stage != "eval" or _is_evaluated(key)
        exempt = _EXEMPT.match(key) and not (finished and _ADDRESS.match(key))
        if before == after or novel or exempt or not matters:
            continue
        text = f"{key} was {str(before)[:_SHOWN]}, and is now {str(after)[:_SHOWN]}."
        if key in fingerprints and before is not None:
            text = f"{key} has other content than it had."
        adds_critic = key == "algorithm.adv_estimator" and after == "gae"
        fixed = _CHECKPOINT_SHAPE.match(key) or adds_critic or (stage == "sft" and _SFT_ORDER.match(key))
        rescored = _SCORING.match(key) or key == "data.train_files"
        found.append(Change(text, not fixed, bool(rescored), not _EPISODE_SELECTION.match(key)))
    return found


def result_settings(config: Mapping[str, Any], stage: str, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Return those of a stored run's settings that can change its result. A file stands as its fingerprint."""
    found = _settings(config, stage, fingerprints)
    # A task's feature that is off changes nothing, and a run of an earlier release lacks its keys.
    off = [key.removesuffix("enable") for key, value in found.items() if _FEATURE.fullmatch(key) and value is False]
    found = {key: value for key, value in found.items() if not key.startswith(tuple(off))}
    if stage not in ("train", "sft"):
        return {key: value for key, value in found.items() if _is_evaluated(key) and not _EXEMPT.match(key)}
    return {
        key: value for key, value in found.items() if not _EXEMPT.match(key) or key.endswith("total_training_steps")
    }


def _is_evaluated(key: str) -> bool:
    return bool(_SCORING.match(key) or _EVALUATED.match(key))


def _settings(config: Mapping[str, Any], stage: str, fingerprints: Mapping[str, str]) -> dict[str, Any]:
    """Return the flat settings, keyed as this command takes them, with fingerprints in place of files."""
    tree = config["sft"] if stage == "sft" else {name: part for name, part in config.items() if name != "sft"}
    named = ((key, value) for key, value in leaves(tree, "") if value != {})
    flat = {key: "left out" if value is None and ".params." in key else value for key, value in named}
    # Other keys repeat a model's folder by interpolation.
    folders = {flat[key] for key in fingerprints if isinstance(flat.get(key), str)}
    flat = {key: "" if isinstance(value, str) and value in folders else value for key, value in flat.items()}
    return flat | {key: value for key, value in fingerprints.items() if key in flat}
