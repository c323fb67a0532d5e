"""Let a resumed run keep the defaults of the earlier release with which it began."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from verl_ext.planning.compose import compose_config, overridden, sweep
from verl_ext.planning.own_code import make_paths_absolute
from verl_ext.planning.tasks import task_sections
from verl_ext.registry import built_in_tasks, find_task
from verl_ext.runs.run_folder import has_results, read_config
from verl_ext.settings.sections import Stage, leaves


def with_former_defaults(arguments: Sequence[str], stage: Stage, subfolder: str = "") -> list[str]:
    """Return the overrides, and those that a run already in `run_dir` needs to go on as it began."""
    if "run_dir" not in (typed := overridden(arguments)):
        return list(arguments)
    config, _ = compose_config(arguments, stage)
    folder = Path(str(config.run_dir), subfolder).expanduser()
    if stage == "sft" or not (folder / "config.yaml").is_file() or not has_results(folder):
        return list(arguments)
    stored = dict(leaves(read_config(folder), ""))
    former: dict[str, Any] = {}
    make_paths_absolute(config)
    for key, section in task_sections(config).items():
        defaults = find_task(section.name, f"{key}.name").former_defaults if section.get("name") else {}
        former |= {f"{key}.{name}": value for name, value in defaults.get("env", {}).items()}
    for task in built_in_tasks().values() if stage == "train" else ():
        former |= task.former_defaults.get(config.experiment, {})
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
