"""MedRL's own sections of the config, parsed into typed values."""

from collections.abc import Sequence
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, ValidationError

from envs.core import Env
from envs.core.chat import RoleKind
from envs.core.env import Settings
from envs.core.errors import UserError, complaints
from envs.core.registry import env_class

Section = TypeVar("Section", bound=Settings)


class Role(Settings):
    kind: RoleKind
    model: str | None = None
    max_tokens: int = Field(default=256, gt=0)
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = None
    gpu_memory_utilization: float = Field(default=0.15, gt=0, lt=1)


class Savings(Settings):
    share_prefixes: bool
    skip_old_log_probs: bool
    skip_zero_advantage: bool
    reuse_greedy_replies: bool


def section(config: DictConfig, key: str, kind: type[Section]) -> Section:
    node = OmegaConf.select(config, key)
    try:
        return kind.model_validate(OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node)
    except ValidationError as error:
        raise UserError(*complaints(error, key)) from error


def make_env(config: DictConfig) -> Env[Any]:
    if config.env.name is None:
        raise UserError("No task was chosen. Add experiment=consultation, or env.name=FILE.py:Class.")
    kind = env_class(str(config.env.name))
    return kind(section(config, "env", kind.config_type))


def roles(config: DictConfig) -> dict[str, Role]:
    return {name: section(config, f"roles.{name}", Role) for name in config.roles}


def file_list(files: str | Sequence[str] | None) -> list[str]:
    """veRL takes one file or a list of them."""
    if files is None:
        return []
    return [str(file) for file in files] if OmegaConf.is_list(files) or isinstance(files, list) else [str(files)]
