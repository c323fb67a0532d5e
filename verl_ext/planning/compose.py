"""Compose one config from the config files and the command line's overrides."""

import importlib.util
import math
import pickle
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from envs.core import Env
from envs.core.errors import UserError, suggestion
from verl_ext.planning.hardware import nodes_for
from verl_ext.planning.overrides import apply, overridden, parse, picks_a_file, unread_keys
from verl_ext.planning.resuming import missing_secrets, overlay, restore_mix, stored_config
from verl_ext.planning.rules import GROUP_ESTIMATORS
from verl_ext.planning.scheduling import size_by_hardware
from verl_ext.planning.tasks import fill_in_tasks, make_env
from verl_ext.registry import BUILT_IN, MIX
from verl_ext.settings.sections import Stage, leaves

_HYDRA_IN_USE = threading.Lock()
_PACKAGE = Path(__file__).parents[1]
CONFIG_DIR = _PACKAGE / "config_files" if (_PACKAGE / "config_files").is_dir() else _PACKAGE.parent / "config"
_NAMES_TASKS = re.compile(r"env\.tasks(\.\w+(\.(name|weight))?)?")
_ESTIMATORS = (*GROUP_ESTIMATORS, "gae", "reinforce_plus_plus", "brpo", "apo")

# Lets a published mini-batch follow a batch that the user has made smaller. The rules name a value that is no number.
OmegaConf.register_new_resolver("gcd", lambda a, b: math.gcd(a, b) if type(b) is int else a, replace=True)
OmegaConf.register_new_resolver(
    "largest_part",
    lambda n: max((size for size in range(1, n) if n % size == 0), default=1) if type(n) is int else 1,
    replace=True,
)
OmegaConf.register_new_resolver("by_hardware", lambda name, cpu, gpu: cpu if name == "cpu" else gpu, replace=True)
OmegaConf.register_new_resolver("if_policy", lambda kind, yes, no: yes if kind == "policy" else no, replace=True)
OmegaConf.register_new_resolver(
    "tokens_of", lambda rows, *parts: rows * sum(part for part in parts if type(part) is int), replace=True
)


def preset(experiment: str | None, stage: Stage) -> list[str]:
    """Return the keys that the chosen experiment's file sets, with the experiment files that it builds on."""
    names = [experiment] if experiment else []
    keys: list[str] = []
    while names:
        if (file := CONFIG_DIR / "experiment" / f"{names.pop()}.yaml").is_file():
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
            names += [each for each in content.get("defaults", ()) if isinstance(each, str)]
            keys += dict(leaves(content.get("sft", {}) if stage == "sft" else content, ""))
            if stage == "sft":  # The `sft` section's copy of this key follows it by default.
                keys += [key for key, _ in leaves(content, "") if key.endswith("freeze_vision_tower")]
    return keys


def resumed_config(arguments: Sequence[str], stage: Stage) -> dict[str, Any]:
    """Return the stored config of the run that these overrides resume, or nothing if they start a new one."""
    folder = (typed := overridden(arguments)).get("run_dir")
    if folder is None or stage not in ("train", "sft", "eval"):
        return {}
    if "${" in str(folder):
        folder = OmegaConf.select(compose_config(arguments, stage)[0], "run_dir", throw_on_resolution_failure=False)
    return stored_config(Path(str(folder)).expanduser().resolve(), stage, typed)


def compose_config(
    arguments: Sequence[str], stage: Stage = "train", stored: dict[str, Any] | None = None
) -> tuple[DictConfig, list[str]]:
    """Return the config and all that is wrong with the overrides. Hydra would stop at the first mistake.

    With the `stored` config of a run, the config files give only the keys that it lacks.
    """
    overrides, nodes, stored = parse(arguments), nodes_for(stage), stored or {}
    if several := next((each.input_line for each in overrides if each.is_sweep_override()), None):
        raise UserError(f"{several} gives several values. Add --multirun, or write a list as [a,b].")
    chosen = {"hardware": ("cpu", "gpu", "cluster")[min(2, sum(node.has_cards for node in nodes))]}
    began = _groups(stored)
    chosen |= began | {each.key_or_group: str(each.value()) for each in overrides if picks_a_file(each)}
    config: DictConfig = pickle.loads(_composed(tuple(chosen.items())))
    # Another algorithm or kind of hardware than the run's brings the keys in which it differs.
    same = not stored or began == _groups(config)
    left_out = set() if same else _differing(config, pickle.loads(_composed(tuple(began.items()))))
    size_by_hardware(config, nodes)
    # The tasks of a mix come first, since they bring keys that other overrides may set.
    mixing = [each for each in overrides if _NAMES_TASKS.fullmatch(each.key_or_group)]
    task = stored["env"]["name"] if stored else config.env.name
    if task not in (None, MIX) or any(each.key_or_group == "env.name" for each in overrides):
        if mixing and task in BUILT_IN:
            raise UserError("env.tasks takes the place of experiment. Give one of them.")
        mixing = []  # A user's own task may have a key of that name.
    problems = [apply(config, override, stage, adds=True) for override in mixing]
    if mixing and not isinstance(config.env.get("tasks"), DictConfig):
        raise UserError("env.tasks takes tasks and their weights, as in env.tasks={FIRST:2,SECOND:1}.")
    if task == MIX:
        left_out |= restore_mix(config, stored, all_named=any(each.key_or_group == "env.tasks" for each in mixing))
    if mixing or task == MIX:
        fill_in_tasks(config, CONFIG_DIR / "env")
    overlay(config, stored, left_out)
    known = OmegaConf.to_container(config)
    problems += [apply(config, each, stage) for each in overrides if not (picks_a_file(each) or each in mixing)]
    if any(each.is_add() or each.is_force_add() for each in overrides):
        problems += unread_keys(known, OmegaConf.to_container(config), " ".join(arguments))
    return config, [*filter(None, problems), *(missing_secrets(config) if stored else ())]


def _groups(config: Any) -> dict[str, str]:
    """Return the file of each config group from which a config was composed."""
    named = {group: config.get(group) for group in ("hardware", "experiment", "algo")}
    named["env"] = task if (task := config.get("env", {}).get("name")) in BUILT_IN else None
    return {group: name for group, name in named.items() if name}


def _differing(first: DictConfig, second: DictConfig) -> set[str]:
    one, other = (dict(leaves(OmegaConf.to_container(each), "")) for each in (first, second))
    return {key for key in one.keys() | other.keys() if one.get(key, ...) != other.get(key, ...)}


def default_env(name: str, prompts: Path | None) -> Env[Any]:
    """Return a task's environment with its default settings. It reads two files, since Hydra takes over a second."""
    files = ["train.yaml", *[f"env/{name}.yaml"] * (name in BUILT_IN)]
    sections = [OmegaConf.to_container(OmegaConf.load(CONFIG_DIR / file))["env"] for file in files]  # type: ignore
    given = {"name": name} | ({"prompts": str(prompts)} if prompts else {})
    return make_env(OmegaConf.create({"env": OmegaConf.merge(*sections, given)}))


@cache
def _composed(chosen: tuple[tuple[str, str], ...]) -> bytes:
    """Return the pickled config of these groups. It is cached for sweeps, since Hydra takes over a second."""
    return pickle.dumps(_compose_groups(dict(chosen)))


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Clear Hydra's global state and restore it afterwards, since a caller of `verl_ext.api` may be using it."""
    with _HYDRA_IN_USE:
        theirs = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            yield
        finally:
            GlobalHydra.instance().hydra = theirs


def _compose_groups(chosen: dict[str, str]) -> DictConfig:
    for group, name in chosen.items():
        names = sorted(file.stem for file in (CONFIG_DIR / group).glob("*.yaml"))
        if name not in names:
            hint = suggestion(name, names) * (name not in _ESTIMATORS)
            if group == "algo" and not hint:
                hint = f" For another of veRL's advantage estimators, write algorithm.adv_estimator={name}."
            raise UserError(f"{group}={name} does not exist. Choose from: {', '.join(names)}.{hint}")
    verl = importlib.util.find_spec("verl")
    if verl is None or verl.origin is None:
        raise UserError("veRL is not installed. Run `make install`.")
    # By folder, since pkg:// would import veRL.
    search = f"hydra.searchpath=['file://{Path(verl.origin).parent}/trainer/config']"
    with _own_hydra(), initialize_config_dir(str(CONFIG_DIR), version_base=None):
        return compose("train", [search, *(f"{group}={name}" for group, name in chosen.items())])
