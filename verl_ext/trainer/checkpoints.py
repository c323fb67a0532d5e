"""Which checkpoints a run keeps, and which one it is known by."""

import json
import shutil
from pathlib import Path

from envs.core.errors import UserError
from verl_ext.reporting.run_folder import check_format, write_json

_BEST = "best.json"
_LATEST = "latest_checkpointed_iteration.txt"


def step_folder(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"global_step_{step}"


def mark_best(checkpoints: Path, step: int, reward: float) -> None:
    write_json(checkpoints / _BEST, {"step": step, "reward": reward})


def _best_step(checkpoints: Path) -> int | None:
    return int(json.loads((checkpoints / _BEST).read_text())["step"]) if (checkpoints / _BEST).exists() else None


def prune(checkpoints: Path, keep_last: int | None) -> None:
    """Keep the best and the last few; all of them, if `keep_last` is None."""
    steps = sorted(int(folder.name.rpartition("_")[2]) for folder in checkpoints.glob("global_step_*"))
    for step in steps[:-keep_last] if keep_last else ():
        if step != _best_step(checkpoints):
            shutil.rmtree(step_folder(checkpoints, step))


def find_weights(path: Path) -> Path:
    """The folder of shards that `path` stands for. A run stands for its best checkpoint, or else its latest."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}.")
    if (path / "run.json").exists():
        check_format(path)
        path = path / "checkpoints"
    if (path / _LATEST).exists():
        path = step_folder(path, _best_step(path) or int((path / _LATEST).read_text()))
    for folder in (path / "actor", path):
        if (folder / "fsdp_config.json").exists():
            return folder
    raise UserError(f"{path} holds no checkpoint. Give a run that has saved one, or a global_step_N folder.")
