"""The keys that name users' own code and templates."""

from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from envs.core.loading import in_file
from verl_ext.settings.sections import file_list
from verl_ext.settings.tasks import task_sections


def absolute(path: object) -> str:
    return str(Path(str(path)).expanduser().resolve())


def code_keys(config: DictConfig) -> dict[str, list[str]]:
    """What each names. What is malformed is left for its section's own check."""
    found = {}
    for key, own in ({"env": config.env} | task_sections(config)).items():
        if in_file(str(own.name)):
            found[f"{key}.name"] = [str(own.name)]
        if filters := file_list(OmegaConf.select(own, "vcf.filters")):
            found[f"{key}.vcf.filters"] = filters
        rewards = own.get("custom_rewards")
        for name, reward in rewards.items() if isinstance(rewards, DictConfig) else ():
            if isinstance(reward, DictConfig) and reward.get("function"):
                found[f"{key}.custom_rewards.{name!s}.function"] = [str(reward.function)]
    return found


def anchor_env(config: DictConfig) -> None:
    """The run's processes work in its own folder."""
    for key, names in code_keys(config).items():
        anchored = [f"{absolute(at[0])}:{at[1]}" if (at := in_file(name)) else name for name in names]
        OmegaConf.update(config, key, anchored if key.endswith("filters") else anchored[0])
    for own in task_sections(config).values():
        if own.get("prompts"):
            own.prompts = absolute(own.prompts)
