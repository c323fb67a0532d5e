"""Find the config keys that name users' own code, templates and synonyms, and make them independent of the folder."""

from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from data_builders.reader import Reader
from envs.core.loading import in_file
from verl_ext.planning.tasks import task_sections
from verl_ext.registry import find_task
from verl_ext.settings.sections import file_list


def absolute(path: object) -> str:
    return str(Path(str(path)).expanduser().resolve())


def _anchored(name: str) -> str:
    return f"{absolute(at[0])}:{at[1]}" if (at := in_file(name)) else name


def code_keys(config: DictConfig) -> dict[str, list[str]]:
    """Return the code that each such key names. A malformed value is left for its section's own check."""
    found = {}
    for key, own in ({"env": config.env} | task_sections(config)).items():
        if in_file(str(own.get("name"))):
            found[f"{key}.name"] = [str(own.name)]
        for name in find_task(_anchored(str(own.name)), f"{key}.name").code_keys if own.get("name") else ():
            if listed := file_list(OmegaConf.select(own, name)):
                found[f"{key}.{name}"] = listed
        rewards = own.get("custom_rewards")
        for part, reward in rewards.items() if isinstance(rewards, DictConfig) else ():
            if isinstance(reward, DictConfig) and reward.get("function"):
                found[f"{key}.custom_rewards.{part!s}.function"] = [str(reward.function)]
    for player, role in config.roles.items():
        if isinstance(role, DictConfig) and (listed := file_list(role.get("tools"))):
            found[f"roles.{player}.tools"] = listed
    return found


def make_paths_absolute(config: DictConfig) -> None:
    """Make the paths of users' code and prompts absolute, since the run's processes work in the run's folder."""
    for key, names in code_keys(config).items():
        anchored = list(map(_anchored, names))
        OmegaConf.update(config, key, anchored[0] if key.endswith((".name", ".function")) else anchored)
    for own in task_sections(config).values():
        if own.get("prompts"):
            own.prompts = absolute(own.prompts)
        if isinstance(own.get("synonyms"), str):
            own.synonyms = _synonyms(Path(own.synonyms).expanduser())


def _synonyms(path: Path) -> list[list[str]]:
    """Return a table's groups of names. The config keeps them, so that a run resumes without the file."""
    groups: dict[str, list[str]] = {}
    for row in Reader().rows(path, required=["name", "synonym"]):
        with row.parsing():
            name, others = row.text("name"), [each.strip() for each in row.text("synonym").split("|") if each.strip()]
            if not name or not others:
                raise ValueError("it needs both a name and a synonym")
        groups.setdefault(name, [name]).extend(others)
    return [[each.replace("${", "$ {") for each in group] for group in groups.values()]
