"""The config of a run with several tasks."""

from pathlib import Path

from omegaconf import DictConfig, OmegaConf, open_dict

from envs.core.imaging import ImageEnv
from envs.core.registry import BUILT_IN, MIX, env_class


def fill_in_tasks(config: DictConfig, env_files: Path) -> None:
    """A built-in task brings its keys and its roles. Where two have the same role, the first one's settings stand."""
    config.env.name = config.env.name or MIX
    with open_dict(config):
        for name, given in config.env.tasks.items():
            given = {} if given is None else given if isinstance(given, DictConfig) else {"weight": given}
            kind = str(given.get("name", name))
            brought = OmegaConf.load(env_files / f"{kind}.yaml") if kind in BUILT_IN else OmegaConf.create()
            assert isinstance(brought, DictConfig)
            config.env.tasks[name] = OmegaConf.merge({"name": kind, "weight": 1}, brought.get("env", {}), given)
            for role, settings in brought.get("roles", {}).items():
                if role not in config.roles:
                    config.roles[role] = settings
            if kind in BUILT_IN and issubclass(env_class(kind), ImageEnv):
                config.model = "${default_models.vision}"
                config.actor_rollout_ref.actor.freeze_vision_tower = True
