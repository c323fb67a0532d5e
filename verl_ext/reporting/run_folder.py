"""A run's folder and its files. docs/runs.md describes the format."""

import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from envs.core.errors import UserError

FORMAT_VERSION = 1
METRICS, INTERACTIONS, SUMMARY, LOG = "metrics.jsonl", "interactions.jsonl", "summary.json", "train.log"

_PACKAGES = ("medrl", "verl", "ray", "torch", "transformers", "peft", "TransferQueue")
_SECRET = re.compile(
    r"(^|_)(api_?key|secret|password|credentials?|token)$|^[A-Z0-9_]*(KEY|SECRET|TOKEN|PASSWORD)[A-Z0-9_]*$"
)
# What a run leaves that failed before it had any result.
_FALSE_START = {"config.yaml", "run.json", LOG, "data"}


def choose(requested: str | None, name: str) -> Path:
    """The folder for a new run. It is not created yet."""
    if requested is None:
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        folders = (Path("runs", stem if number == 1 else f"{stem}-{number}").resolve() for number in count(1))
        return next(folder for folder in folders if not folder.exists())
    folder = Path(requested).expanduser().resolve()
    if folder.is_file():
        raise UserError(f"run_dir={requested} is a file. Name a new folder.")
    present = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if present and not ("run.json" in present and present <= _FALSE_START):
        raise UserError(f"run_dir={requested} is not empty, and nothing in it is overwritten. Name a new folder.")
    return folder


def describe(folder: Path, config: Any, details: Mapping[str, Any]) -> None:
    """Write config.yaml and run.json."""
    (folder / "config.yaml").write_text(yaml.safe_dump(_without_secrets(config), sort_keys=False))
    versions = {"python": sys.version.split()[0]} | {name: version(name) for name in _PACKAGES}
    write_json(folder / "run.json", {"format_version": FORMAT_VERSION, **details, "versions": versions})


def check_format(folder: Path) -> None:
    try:
        found = json.loads((folder / "run.json").read_text())["format_version"]
    except (ValueError, KeyError) as error:
        raise UserError(f"{folder / 'run.json'} is damaged, or is not MedRL's.") from error
    if found > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer MedRL. Upgrade to read it.")


def _without_secrets(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            key: "<hidden>" if isinstance(value, str) and _SECRET.search(str(key)) else _without_secrets(value)
            for key, value in node.items()
        }
    return [_without_secrets(item) for item in node] if isinstance(node, list) else node


def _plain(value: Any) -> Any:
    """Strict JSON: numbers of numpy and torch become Python's, and those that are not finite null."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_lines(file: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
        stream.writelines(json.dumps(_plain(line), ensure_ascii=False, default=str) + "\n" for line in lines)


def read_lines(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as stream:
        return [json.loads(line) for line in stream]


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(json.dumps(_plain(content), indent=2) + "\n")
    partial.replace(file)
