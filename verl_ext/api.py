"""The Python interface to MedRL. A run is a process of its own, so it also works in a notebook or a thread."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from envs.core.errors import RunFailed, UserError
from verl_ext.planning.compose import compose_config, overridden, resumed_config
from verl_ext.runs import run_folder


@dataclass(frozen=True)
class Config:
    overrides: tuple[str, ...]
    """The overrides that give this config, as the `medrl` command takes them."""
    values: Any = field(repr=False)
    """The resulting value of every key, defaults included, read as in `values.data.train_batch_size`."""


__all__ = ["Config", "RunFailed", "UserError", "agreement", "compose", "evaluate", "train"]

Settings = str | Mapping[str, Any] | Config


def compose(*settings: Settings) -> Config:
    """Merge overrides such as "seed=1", mappings of keys to values and `Config`s into a config. Later ones win."""
    overrides = tuple(override for each in settings for override in _overrides(each))
    folder = Path(str(overridden(overrides).get("run_dir"))).expanduser()
    command = run_folder.read_run(folder)["command"] if (folder / "run.json").is_file() else "eval"
    values, problems = compose_config(overrides, "eval", resumed_config(overrides, command))
    if problems:
        raise UserError(*problems)
    OmegaConf.set_readonly(values, True)
    return Config(overrides, values)


def train(*settings: Settings) -> Path:
    """Run `medrl train`, and return the run's folder."""
    return _run("train", compose(*settings))


def evaluate(*settings: Settings) -> dict[str, Any]:
    """Run `medrl eval`, and return its summary.json, with the `run_dir` added."""
    return _summary(_run("eval", compose(*settings)))


def agreement(data_path: str | Path, *settings: Settings, threshold: float = 0.5, grade: str = "") -> dict[str, Any]:
    """Run `medrl agreement` on a table of labelled replies, and return its summary.json, with the `run_dir` added."""
    flags = [f"--data_path={data_path}", f"--threshold={threshold}", f"--grade={grade}"]
    return _summary(_run("agreement", compose(*settings), *flags))


def _summary(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / run_folder.SUMMARY).read_text())) | {"run_dir": folder}


def _overrides(settings: Settings) -> Iterator[str]:
    if isinstance(settings, Mapping):
        yield from (f"{key}={_as_override_value(value)}" for key, value in settings.items())
    else:
        yield from settings.overrides if isinstance(settings, Config) else [settings]


def _as_override_value(value: Any) -> str:
    """Return a value written in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_override_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_override_value, value))}]"
    if isinstance(value, str | Path):
        return QuotedString(str(value), Quote.single).with_quotes()
    return "null" if value is None else str(value)


def _run(command: str, config: Config, *flags: str) -> Path:
    name = run_folder.run_name(config.values.experiment, command)
    folder = Path(str(config.values.run_dir or run_folder.fresh(name))).expanduser().resolve()
    arguments = [
        sys.executable,
        "-u",
        "-m",
        "verl_ext",
        command,
        *flags,
        *config.overrides,
        f"run_dir={_as_override_value(folder)}",
    ]
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)  # A notebook shows only what this process prints.
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                raise
        errors.seek(0)
        cause = ("\n" + errors.read()).rpartition("\nError: ")[2].strip()
    if process.returncode:
        if config.values.run_dir is None and not any(folder.iterdir()):
            folder.rmdir()
        raise (UserError if process.returncode == 2 else RunFailed)(cause or f"It ended with {process.returncode}.")
    return folder
