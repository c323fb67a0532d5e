"""Read the command line's overrides, and apply them to a config. A key that nothing would read is refused."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from envs.core.errors import UserError, suggestion
from verl_ext.planning.other_trainers import translation
from verl_ext.registry import BUILT_IN
from verl_ext.settings.sections import Role, Stage, leaves

_GROUPS = ("experiment", "hardware", "algo", "env")
_SHARED_WITH_SFT = (*_GROUPS, "model", "run_dir", "seed", "qlora", "repeatable", "checkpoint_minutes", "gpu_memory_gb")
_SHARED_SECTIONS = ("env.", "roles.", "savings.", "default_models.", "small_gpu.", "scaling.", "token_caps.", "sft.")
_NULLABLE = re.compile(r".*(total_training_steps|ckpt_to_keep)|roles\.\w+\.temperature")
_KINDS = {bool: "true or false", int: "a number", float: "a number", dict: "a section", list: "a list"}
_ROLLOUTS = "actor_rollout_ref.rollout.n"
_CLOSED = re.compile(
    r"|sft|(sft\.)?(data|trainer)|trainer\.v1(\.\w+)?|algorithm(\.\w+)?|reward(\.\w+)?|actor_rollout_ref"
    r"|small_gpu|default_models|scaling(\.\w+)?|token_caps"
)
"""Nothing reads a key that is added to one of these sections. veRL's dataclasses and MedRL's check their own."""
_READ_IF_ADDED = re.compile(r"(sft\.)?trainer\.(wandb_proxy|rl_insight)\b")
_ALIASES = {"rollout.n_agent": _ROLLOUTS, "actor_rollout_ref.rollout.n_agent": _ROLLOUTS}


def parse(arguments: Sequence[str]) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides += OverridesParser.create().parse_overrides([argument])
        except HydraException as error:
            raise UserError(
                f"{argument} is not a key=value override. Put a value with special characters in quotes: \"key='a=b'\"."
            ) from error
    return overrides


def overridden(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the values that the command line sets, by their keys."""
    typed = ((_ALIASES.get(each.key_or_group, each.key_or_group), each.value()) for each in parse(arguments))
    return {leaf.removeprefix("sft."): item for key, value in typed for leaf, item in leaves(value, key)}


def sweep(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yield the overrides of each run of `--multirun`."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [argument]
        for argument, override in zip(arguments, parse(arguments), strict=True)
    ]
    return map(list, product(*choices))


def runs_of(arguments: Sequence[str], multirun: bool) -> list[list[str]]:
    """Return the overrides of each run that a command makes. Those of a sweep have a numbered folder in `run_dir`."""
    runs = list(sweep(arguments)) if multirun else [list(arguments)]
    for number, run in enumerate(runs if multirun else ()):
        if (folder := overridden(run).get("run_dir")) is not None:
            run.append(f"run_dir={QuotedString(f'{folder}/{number}', Quote.single).with_quotes()}")
    return runs


def picks_a_file(override: Override) -> bool:
    """Return whether an override chooses a config group's file. `env={max_turns:3}` sets that section's keys."""
    return override.key_or_group in _GROUPS and not (override.key_or_group == "env" and type(override.value()) is dict)


def apply(config: DictConfig, override: Override, stage: Stage, adds: bool = False) -> str | None:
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
                return f"{typed}: keys come from the environment. Name the key's variable in api_key_env."
            if translated := translation(typed, stage == "sft"):
                return translated
            adding = "" if _CLOSED.fullmatch(section_key) else f" To add a key on purpose, write +{typed}=..."
            return f"Unknown key {typed}.{_nearest(OmegaConf.to_container(config), key, stage)}{adding}"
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


def unread_keys(known: Any, now: Any, command: str, path: str = "") -> Iterator[str]:
    """Yield a problem for each key that has been added where nothing reads it, and to which no override refers."""
    closed = _CLOSED.fullmatch(path[:-1])
    for name, value in now.items():
        key, section = f"{path}{name}", known.get(name)
        if isinstance(section, dict) and isinstance(value, dict):
            yield from unread_keys(section, value, command, f"{key}.")
        elif name not in known and closed and not _READ_IF_ADDED.match(key) and f"${{{key}" not in command:
            shown = key.removeprefix("sft.")
            yield f"Neither MedRL nor veRL reads {shown}, so it would have no effect.{suggestion(name, known)}"


def _nearest(config: Any, key: str, stage: Stage) -> str:
    """Return a sentence that suggests a key which this command reads: one that ends alike, or else is spelt alike."""
    keys = [leaf for leaf, _ in leaves(config, "")]
    if stage == "sft":
        keys = [
            leaf.removeprefix("sft.") for leaf in keys if leaf.startswith(_SHARED_SECTIONS) or leaf in _SHARED_WITH_SFT
        ]
    else:
        keys = [leaf for leaf in keys if not leaf.startswith("sft.")]
    typed = key.removeprefix("sft.")
    alike = [each for each in keys if each.endswith(f".{typed}") or ("." in each and typed.endswith(f".{each}"))]
    # The policy's own keys come before the critic's and the reference model's.
    best = min(alike, key=lambda each: not re.match(r"actor_rollout_ref\.(?!ref)|optim|model", each), default=None)
    return f" Did you mean {best}?" if best else suggestion(typed, keys)
