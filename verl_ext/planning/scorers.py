"""Find and download the frozen scoring models that a run's tasks need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from envs.core import Case, Env
from envs.core.env import Hosting
from envs.core.errors import UserError
from envs.core.mix import cases_of, tasks_of
from verl_ext.planning.tasks import task_config, task_sections
from verl_ext.registry import find_task
from verl_ext.task import ScorerLoader


@dataclass(frozen=True)
class ScoringModels:
    """These are a run's scoring models. A Ray actor is sent the config, and finds the loaders itself."""

    config: DictConfig
    names: list[str]
    hosting: Hosting

    def loaders(self) -> dict[str, ScorerLoader]:
        return {name: load for _, task, own in _tasks(self.config) for name, load in task.scorers(own).items()}

    def task_files(self) -> dict[str, Path]:
        """Return the users' files that declare scorers, by their key. The actor imports them on its own node."""
        files = {
            f"{key}.name": Path(task_sections(self.config)[key].name.rpartition(":")[0])
            for key, _, _ in _tasks(self.config)
        }
        return {key: file for key, file in files.items() if file.suffix == ".py"}


def _tasks(config: DictConfig) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key, the declaration and the parsed settings of each task that needs a scorer."""
    for key, section in task_sections(config).items():
        if (task := find_task(str(section.name))).scorers(own := task_config(config, key)):
            yield key, task, own


def scoring_models(config: DictConfig, stage: str) -> ScoringModels | None:
    """Return the run's scoring models, or None if it needs none. SFT and `medrl predict` score nothing."""
    if stage == "sft" or config.get("unscored") or not (tasks := list(_tasks(config))):
        return None
    chosen = tasks[0][2].model_dump().get("scorers") or {}
    chosen |= {"batch_size": 1} if config.repeatable else {}  # Rounding depends on the batch.
    hosting = Hosting.model_validate(chosen, extra="ignore")
    return ScoringModels(config, [name for _, task, own in tasks for name in task.scorers(own)], hosting)


def choose_scorers(config: DictConfig, env: Env[Any], cases: Sequence[Case]) -> None:
    """Write into the config which scorers these cases need, since a run's other processes see only the config."""
    for key, task in tasks_of(env).items():
        if own := cases_of(key, cases):
            for name, value in task.scorer_settings(own).items():
                OmegaConf.update(config, f"{key}.{name}", value)


def fetch_scorers(config: DictConfig, stage: str) -> dict[str, Path]:
    """Make the config name the scorers' files on this machine. Return the weights in use, by their key."""
    if (chosen := scoring_models(config, stage)) is None:
        return {}
    if chosen.hosting.gpu and config.hardware != "gpu":
        raise UserError("env.scorers.gpu=true needs hardware=gpu.")
    files: dict[str, Path] = {}
    for key, task, own in list(_tasks(config)):
        settings, weights = task.fetch_scorers(own)
        if config.repeatable and OmegaConf.select(config, f"{key}.scorers.batch_size"):
            settings = {**settings, "scorers.batch_size": 1}  # A resumed run is compared with its stored config.
        for name, value in settings.items():
            OmegaConf.update(config, f"{key}.{name}", value)
        files |= {f"{key}.{name}": file for name, file in weights.items()}
    return files
