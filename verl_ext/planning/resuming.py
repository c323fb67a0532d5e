"""Read the settings of the run that a command resumes, which are the base for its overrides."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from verl_ext.planning.scaling import optimiser_key
from verl_ext.runs import run_folder
from verl_ext.runs.episode_store import played_episodes
from verl_ext.settings.sections import Stage, leaves

_ROLLOUT = "actor_rollout_ref.rollout"
_HUB_FOLDER = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/\w+")
_DERIVED = {
    "trainer.total_epochs": ["trainer.total_training_steps"],
    "data.max_prompt_length": [f"{_ROLLOUT}.max_model_len"],
    "data.max_response_length": [f"{_ROLLOUT}.max_model_len"],
    "actor_rollout_ref.actor.ppo_mini_batch_size": ["trainer.v1.separate_async.parameter_sync_step"],
    "trainer.v1.trainer_mode": [
        *("trainer.v1", "algorithm.rollout_correction.rollout_is", "env.deadline", "actor_rollout_ref.hybrid_engine"),
        *(f"{_ROLLOUT}.{name}" for name in ("nnodes", "n_gpus_per_node", "checkpoint_engine")),
        *(f"{_ROLLOUT}.gpu_memory_utilization", "actor_rollout_ref.model.lora.merge"),
    ],
}
"""Where a command sets one of these keys, those that the plan derives from it are derived again."""


def stored_config(folder: Path, stage: Stage, typed: dict[str, Any]) -> dict[str, Any]:
    """Return the config of the run in `folder`, with its paths as they are now, or nothing if it starts anew."""
    if not (folder / "run.json").is_file() or not (folder / "config.yaml").is_file():
        return {}
    run_folder.choose(folder, stage)
    run = run_folder.read_run(folder)
    log = folder / run_folder.INTERACTIONS
    began = any(played_episodes(log)) if stage == "eval" else run_folder.has_results(folder)
    # A run without results may have failed for its settings, which a whole command replaces.
    names_task = any(key in ("experiment", "env", "env.name") or key.startswith("env.tasks") for key in typed)
    if run["command"] != stage or (names_task and not began):
        return {}
    config = run_folder.read_config(folder)
    if typed.get("experiment", config["experiment"]) != config["experiment"]:
        return {}  # Its settings are then all the command's own, and are compared with the run's.
    flat, moved = dict(leaves(config, "")), {config["run_dir"]: str(folder)}
    for key, name in run.get("models", {}).items():
        # A hub's model is found again by its name, on another machine too.
        found = name if f"models--{name.replace('/', '--')}" in Path(flat[key]).parts else flat[key]
        moved[flat[key]] = found
        if name == config["model"]:
            config["model"] = found
    for key, value in flat.items():
        if ".scorers." in key and (cached := _HUB_FOLDER.fullmatch(str(value))) and not Path(value).exists():
            moved[value] = f"{cached[1]}/{cached[2]}"
    prefix = "sft." if stage == "sft" else ""
    for key in ("trainer.resume_mode", *_derived(flat, stage, typed)):
        *sections, name = f"{prefix}{key}".split(".")
        section = config
        for each in sections:
            section = section.get(each, {})
        section.pop(name, None)
    return dict(_with_paths(config, moved))


def _derived(stored: dict[str, Any], stage: Stage, typed: dict[str, Any]) -> Iterator[str]:
    """Yield the stored keys that this command derives again."""
    prefix, optim = "sft." if stage == "sft" else "", optimiser_key(stage)
    for key in typed:
        yield from _DERIVED.get(key, ())
        if key.startswith("scaling.") and typed[key] != stored.get(key):
            yield from ("data.train_batch_size", f"{optim}.lr", f"{optim}.lr_warmup_steps")
    if typed.get(ratio := f"{optim}.lr_warmup_steps_ratio", stored[prefix + ratio]) != stored[prefix + ratio]:
        yield f"{optim}.lr_warmup_steps"
    if "trainer.test_freq" in typed and stored[f"{prefix}trainer.save_freq"] == stored[f"{prefix}trainer.test_freq"]:
        yield "trainer.save_freq"
    if "qlora" not in stored and stage == "train":  # The first release stored veRL's 8 here, and used no workers.
        yield f"{_ROLLOUT}.agent.num_workers"
    files = {"data.train_files", "data.val_files"}
    if stage == "eval" and files & typed.keys():
        yield from files
    # A run that never validated has its training files there, since veRL needs some.
    validated = stage != "train" or stored["trainer.test_freq"] > 0 or stored["trainer.val_before_train"]
    stand_in = not validated and stored["data.val_files"] == stored["data.train_files"]
    if stand_in or typed.get("split", stored.get("split")) != stored.get("split"):
        yield "data.val_files"


def _with_paths(node: Any, moved: dict[str, str]) -> Any:
    if isinstance(node, dict):
        return {name: _with_paths(value, moved) for name, value in node.items()}
    if isinstance(node, list):
        return [_with_paths(value, moved) for value in node]
    within = (old for old in moved if isinstance(node, str) and f"{node}/".startswith(f"{old}/"))
    return moved[old] + node.removeprefix(old) if (old := next(within, None)) else node


def restore_mix(config: DictConfig, stored: dict[str, Any], all_named: bool) -> set[str]:
    """Give the config the stored mix's tasks, unless the command has named them all. Return the keys that are done."""
    tasks = stored["env"]["tasks"]
    given = {name: OmegaConf.select(config, f"env.tasks.{name}") for name in tasks}
    kept = {name for name, own in given.items() if own is not None or not all_named}
    for name in kept:
        own = given[name] if isinstance(given[name], DictConfig) else {"weight": given[name]}
        both = {key: tasks[name][key] for key in ("name", "weight")} | {k: v for k, v in own.items() if v is not None}
        OmegaConf.update(config, f"env.tasks.{name}", both, merge=False, force_add=True)
    return {f"env.tasks.{name}{end}" for name in tasks for end in ((".name", ".weight") if name in kept else ("",))}


def overlay(config: DictConfig, stored: dict[str, Any], left_out: Collection[str]) -> None:
    """Write the stored values into the config. A key that follows another goes on doing so, if they still agree."""
    following = []

    def write(node: DictConfig, values: dict[str, Any], path: str) -> None:
        for name, value in values.items():
            if (key := f"{path}{name}") in left_out:
                continue
            if name in node.keys() and OmegaConf.is_interpolation(node, name):  # noqa: SIM118
                following.append((node, name, str(node._get_node(name)), value))
                node[name] = value
            elif isinstance(value, dict) and isinstance(node.get(name), DictConfig):
                write(node[name], value, f"{key}.")
            elif not isinstance(value, dict) or not {leaf for leaf, _ in leaves(value, key)} & {*left_out}:
                node[name] = value

    with open_dict(config):
        write(config, stored, "")
        for node, name, interpolation, value in following:
            node[name] = interpolation
            if node[name] != value:
                node[name] = value


def missing_secrets(config: DictConfig) -> list[str]:
    return [
        f"{key} is a secret, which the run's folder does not keep. Give it again."
        for key, value in leaves(OmegaConf.to_container(config), "")
        if run_folder.HIDDEN in str(value)
    ]
