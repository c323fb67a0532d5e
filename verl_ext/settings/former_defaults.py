"""Defaults that an earlier release had. A run that began with one keeps it when it is resumed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from verl_ext.reporting.run_folder import has_results, read_config
from verl_ext.settings.compose import Stage, compose_config, overridden, sweep
from verl_ext.settings.sections import leaves

_OPTIMISER, _ROLLOUT = "actor_rollout_ref.actor.optim", "actor_rollout_ref.rollout"
_CONSULTATION = {f"{_OPTIMISER}.lr_warmup_steps_ratio": 0.0, f"{_ROLLOUT}.temperature": 1.0}
_BY_EXPERIMENT: dict[str, dict[str, Any]] = {
    "consultation": _CONSULTATION,
    "consultation_demo": _CONSULTATION
    | {"data.shuffle": False, "data.train_batch_size": 6, f"{_ROLLOUT}.n": 8}
    | {f"{_OPTIMISER}.lr_warmup_steps": -1, f"{_OPTIMISER}.betas": [0.9, 0.999], "trainer.total_training_steps": 18},
}
_BY_TASK = {"consultation": {"rewards.unanswered": -1.0}}


def with_former_defaults(arguments: Sequence[str], stage: Stage, subfolder: str = "") -> list[str]:
    """Return the overrides, and those that a run already in `run_dir` needs to go on as it began."""
    if "run_dir" not in (typed := overridden(arguments)):
        return list(arguments)
    config, _ = compose_config(arguments, stage)
    folder = Path(str(config.run_dir), subfolder).expanduser()
    if stage == "sft" or not (folder / "config.yaml").is_file() or not has_results(folder):
        return list(arguments)
    stored = dict(leaves(read_config(folder), ""))
    former = dict(_BY_EXPERIMENT.get(config.experiment, {})) if stage == "train" else {}
    for key, task in stored.items():
        if key.startswith("env.") and key.endswith(".name") and isinstance(task, str):
            section = key.removesuffix("name")
            former |= {section + own: value for own, value in _BY_TASK.get(task, {}).items()}
    kept = {
        key: value
        for key, value in former.items()
        if key not in typed and stored.get(key) == value and OmegaConf.select(config, key, default=value) != value
    }
    for key, value in kept.items():
        print(f"Note: this run keeps {key}={json.dumps(value)}, with which it began. The default has changed since.")
    return [*arguments, *(f"{key}={json.dumps(value)}" for key, value in kept.items())]


def runs_of(arguments: Sequence[str], stage: Stage, multirun: bool) -> list[list[str]]:
    """Return the overrides of each run that a command makes."""
    if not multirun:
        return [with_former_defaults(arguments, stage)]
    return [with_former_defaults(run, stage, str(number)) for number, run in enumerate(sweep(arguments))]
