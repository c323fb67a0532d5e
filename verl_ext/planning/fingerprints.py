"""Hash a run's input files, by the config key that names them, so that they are compared by content and not by path."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from omegaconf import OmegaConf

from envs.core.loading import in_file
from verl_ext.planning.own_code import code_keys
from verl_ext.planning.plan import Plan
from verl_ext.planning.tasks import task_sections
from verl_ext.settings.sections import file_list

_MODEL_FILES: tuple[str, ...] = ("*.safetensors", "model_world_size_*.pt", "config.json", "tokenizer*.json", "*.jinja")
_MODEL_FILES += ("*processor_config.json",)
_BLOCKS, _BLOCK_BYTES = 1024, 1 << 14


def fingerprints(plan: Plan) -> dict[str, str]:
    config = plan.config
    found = {f"data.{key}": _digest(map(Path, file_list(plan.tree.data[key]))) for key in ("train_files", "val_files")}
    for key in plan.models:
        folder = Path(OmegaConf.select(config, key))
        files = sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern))
        found[key.removeprefix("sft.")] = _digest(files, sampled=True)
    for key, own in task_sections(config).items():
        if own.get("prompts"):
            found[f"{key}.prompts"] = _digest(sorted(Path(own.prompts).glob("*.jinja")))
    found |= {key: ",".join(map(_code, names)) for key, names in code_keys(config).items()}
    return found | {key: _digest([file], sampled=True) for key, file in plan.scorer_files.items()}


def _code(name: str) -> str:
    return f"{_digest([at[0]])}:{at[1]}" if (at := in_file(name)) else name


def _digest(files: Iterable[Path], sampled: bool = False) -> str:
    """Hash files. `sampled` reads evenly spread blocks: weights take minutes to read, and any training alters those."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS if sampled else 0)):
                stream.seek(start)
                digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()
