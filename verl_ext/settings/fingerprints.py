"""What a run's files hold, whatever they are called, by the config key that names them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from omegaconf import OmegaConf

from envs.core.loading import in_file
from verl_ext.settings.plan import Plan, users_filters, users_rewards
from verl_ext.settings.scorers import scorer_files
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
    if config.env.get("prompts"):
        found["env.prompts"] = _digest(sorted(Path(config.env.prompts).glob("*.jinja")))
    if names := users_filters(config):
        found["env.vcf.filters"] = ",".join(map(_code, names))
    found |= {key: _code(name) for key, name in users_rewards(config).items()}
    found |= {key: _digest([file], sampled=True) for key, file in scorer_files(plan).items()}
    file, _, name = str(config.env.name).rpartition(":")
    return found | {"env.name": f"{_digest([Path(file)])}:{name}"} if file else found


def _code(name: str) -> str:
    return f"{_digest([at[0]])}:{at[1]}" if (at := in_file(name)) else name


def _digest(files: Iterable[Path], sampled: bool = False) -> str:
    """Weights take minutes to read whole. Evenly spread blocks of them differ after any training."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        digest.update(str(size).encode())
        with file.open("rb") as stream:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS if sampled else 0)):
                stream.seek(start)
                digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()
