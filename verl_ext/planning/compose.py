"""Compose one config from the config files and the command line's overrides."""

import importlib.util
import math
import pickle
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from envs.core import Env
from envs.core.errors import UserError, suggestion
from verl_ext.planning.hardware import nodes_for
from verl_ext.planning.other_trainers import translation
from verl_ext.planning.scheduling import size_by_hardware
from verl_ext.planning.tasks import fill_in_tasks, make_env
from verl_ext.registry import BUILT_IN
from verl_ext.settings.sections import Role, Stage, leaves

_HYDRA_IN_USE = threading.Lock()
_PACKAGE = Path(__file__).parents[1]
CONFIG_DIR = _PACKAGE / "config_files" if (_PACKAGE / "config_files").is_dir() else _PACKAGE.parent / "config"
_GROUPS = ("experiment", "hardware", "algo", "env")
_SHARED_WITH_SFT = (*_GROUPS, "model", "run_dir", "seed", "qlora", "repeatable", "checkpoint_minutes", "gpu_memory_gb")
_SHARED_SECTIONS = ("env.", "roles.", "savings.", "small_gpu.", "scaling.", "token_caps.", "sft.")
_NULLABLE = re.compile(r".*(total_training_steps|ckpt_to_keep)|roles\.\w+\.temperature")
_NAMES_TASKS = re.compile(r"env\.tasks(\.\w+(\.(name|weight))?)?")
_KINDS = {bool: "true or false", int: "a number", float: "a number", dict: "a section", list: "a list"}
_ROLLOUTS = "actor_rollout_ref.rollout.n"
_ALIASES = {"rollout.n_agent": _ROLLOUTS, "actor_rollout_ref.rollout.n_agent": _ROLLOUTS}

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


def overridden(arguments: Sequence[str]) -> list[str]:
    typed = {_ALIASES.get(each.key_or_group, each.key_or_group): each for each in _parse(arguments)}
    return [leaf.removeprefix("sft.") for key, each in typed.items() for leaf in dict(leaves(each.value(), key))]


def preset(arguments: Sequence[str], stage: Stage) -> list[str]:
    """Return the keys that the chosen experiment's file sets, with the experiment files that it builds on."""
    names = [str(each.value()) for each in _parse(arguments) if each.key_or_group == "experiment"][-1:]
    keys: list[str] = []
    while names:
        if (file := CONFIG_DIR / "experiment" / f"{names.pop()}.yaml").is_file():
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
            names += [each for each in content.get("defaults", ()) if isinstance(each, str)]
            keys += dict(leaves(content.get("sft", {}) if stage == "sft" else content, ""))
            if stage == "sft":  # The `sft` section's copy of this key follows it by default.
                keys += [key for key, _ in leaves(content, "") if key.endswith("freeze_vision_tower")]
    return keys


def sweep(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yield the overrides of each run of `--multirun`."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [argument]
        for argument, override in zip(arguments, _parse(arguments), strict=True)
    ]
    return map(list, product(*choices))


def compose_config(arguments: Sequence[str], stage: Stage = "train") -> tuple[DictConfig, list[str]]:
    """Return the config and all that is wrong with the overrides. Hydra would stop at the first mistake."""
    overrides = _parse(arguments)
    for override in overrides:
        if override.is_sweep_override():
            raise UserError(f"{override.input_line} gives several values. Add --multirun, or write a list as [a,b].")
    nodes = nodes_for(stage)
    chosen = {"hardware": ("cpu", "gpu", "cluster")[min(2, sum(node.has_cards for node in nodes))]}
    chosen |= {override.key_or_group: str(override.value()) for override in overrides if _picks_a_file(override)}
    config: DictConfig = pickle.loads(_composed(tuple(chosen.items())))
    size_by_hardware(config, nodes)
    # The tasks of a mix come first, since they bring keys that other overrides may set.
    mixing = [each for each in overrides if _NAMES_TASKS.fullmatch(each.key_or_group)]
    if config.env.name or any(each.key_or_group == "env.name" for each in overrides):
        if mixing and config.env.name in BUILT_IN:
            raise UserError("env.tasks takes the place of experiment. Give one of them.")
        mixing = []  # A user's own task may have a key of that name.
    problems = [_apply(config, override, stage, adds=True) for override in mixing]
    if mixing and not isinstance(config.env.get("tasks"), DictConfig):
        raise UserError("env.tasks takes tasks and their weights, as in env.tasks={FIRST:2,SECOND:1}.")
    if mixing:
        fill_in_tasks(config, CONFIG_DIR / "env")
    problems += [_apply(config, each, stage) for each in overrides if not (_picks_a_file(each) or each in mixing)]
    return config, [problem for problem in problems if problem]


def default_env(name: str, prompts: Path | None) -> Env[Any]:
    """Return a task's environment with its default settings. It reads two files, since Hydra takes over a second."""
    files = ["train.yaml", *[f"env/{name}.yaml"] * (name in BUILT_IN)]
    sections = [OmegaConf.to_container(OmegaConf.load(CONFIG_DIR / file))["env"] for file in files]  # type: ignore
    given = {"name": name} | ({"prompts": str(prompts)} if prompts else {})
    return make_env(OmegaConf.create({"env": OmegaConf.merge(*sections, given)}))


def _picks_a_file(override: Override) -> bool:
    """Return whether an override chooses a config group's file. `env={max_turns:3}` sets that section's keys."""
    return override.key_or_group in _GROUPS and not (override.key_or_group == "env" and type(override.value()) is dict)


def _parse(arguments: Sequence[str]) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides += OverridesParser.create().parse_overrides([argument])
        except HydraException as error:
            raise UserError(
                f"{argument} is not a key=value override. Put a value with special characters in quotes: \"key='a=b'\"."
            ) from error
    return overrides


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
            raise UserError(f"{group}={name} does not exist. Choose from: {', '.join(names)}.{suggestion(name, names)}")
    verl = importlib.util.find_spec("verl")
    if verl is None or verl.origin is None:
        raise UserError("veRL is not installed. Run `make install`.")
    # By folder, since pkg:// would import veRL.
    search = f"hydra.searchpath=['file://{Path(verl.origin).parent}/trainer/config']"
    with _own_hydra(), initialize_config_dir(str(CONFIG_DIR), version_base=None):
        return compose("train", [search, *(f"{group}={name}" for group, name in chosen.items())])


def _apply(config: DictConfig, override: Override, stage: Stage, adds: bool = False) -> str | None:
    typed = override.key_or_group
    key = _ALIASES.get(typed, typed)
    if stage == "sft" and key not in _SHARED_WITH_SFT and not key.startswith(_SHARED_SECTIONS):
        key = f"sft.{key}"
    section_key, _, name = key.rpartition(".")
    try:
        section = OmegaConf.select(config, section_key) if section_key else config
        values = OmegaConf.to_container(section) if isinstance(section, DictConfig) else {}
        assert isinstance(values, dict)
        role_setting = key.startswith("roles.") and key.count(".") == 2 and name in Role.model_fields
        # Built-in tasks name their roles in config, so there a misspelt one is caught here.
        role_setting &= bool(values) or config.env.name not in BUILT_IN
        adds |= (
            role_setting
            or bool(re.fullmatch(r"(policy|roles\.\w+)\.params\.\w+|.*data\.mm_processor_kwargs\.\w+", key))
            or bool(re.match(r"env(\.tasks\.\w+)?\.custom_rewards", key))
            or override.is_add()
            or override.is_force_add()
        )
        if name not in values and not adds:
            if name in ("api_key", "key"):
                return f"{typed}: keys come from the environment. Export OPENAI_API_KEY, or set api_key_env."
            if translated := translation(typed, stage == "sft"):
                return translated
            return f"Unknown key {typed}.{_nearest(config, key, typed)} To add a key on purpose, write +{typed}=..."
        if override.is_delete():
            with open_dict(section):
                del section[name]
        elif kind := _other_kind(key, values.get(name), override.value()):
            return f"{override.input_line}: this key takes {kind}."
        else:
            is_open = adds or name in ("params", "mm_processor_kwargs") or not isinstance(values.get(name), dict)
            is_open |= section_key == "roles"  # Its keys are checked as it is parsed.
            OmegaConf.update(config, key, override.value(), force_add=is_open)
    except OmegaConfBaseException as error:
        return f"{override.input_line}: {str(error).splitlines()[0]}"
    return None


def _other_kind(key: str, default: Any, value: Any) -> str | None:
    """Return the type that a key takes, if the value has another. veRL's untyped config would fail in a worker."""
    if isinstance(default, dict) and isinstance(value, dict):
        inner = ((name, _other_kind(f"{key}.{name}", default.get(name), item)) for name, item in value.items())
        return next((f"{kind} for {name}" for name, kind in inner if kind), None)
    wanted = "a number" if key.endswith(("_freq", ".lr")) else _KINDS.get(type(default))
    passes = (
        "${" in str(value)
        or (value is None and _NULLABLE.fullmatch(key))
        or (value == "after_each_epoch" and key.startswith("sft."))
        or (wanted == "a list" and type(value) is str)
    )
    return wanted if not passes and wanted != _KINDS.get(type(value)) else None


def _nearest(config: DictConfig, key: str, typed: str) -> str:
    prefix = key.removesuffix(typed)
    keys = dict(leaves(OmegaConf.to_container(config), ""))
    return suggestion(typed, [leaf.removeprefix(prefix) for leaf in keys if leaf.startswith(prefix)])
