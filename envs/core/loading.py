"""Load a user's own code. A file is loaded by location, so its folder stays off the import path."""

import importlib
import importlib.util
import sys
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

from envs.core.episode import derive_seed
from envs.core.errors import UserError


def in_file(name: str) -> tuple[Path, str] | None:
    """Split `FILE.py:name` into the path and the name. Return None for any other form."""
    where, _, attribute = name.rpartition(":")
    return (Path(where), attribute) if where.endswith(".py") else None


def load(name: str, key: str) -> object:
    """Return the object at `FILE.py:name` or `package.module:name`, or None. Errors name the config key `key`."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise UserError(f"{key}: write {name} as FILE.py:name or package.module:name.")
    if in_file(name) and not Path(where).is_file():
        raise UserError(f"{key}: there is no file {where}.")
    try:
        module = _run_file(str(Path(where).absolute())) if in_file(name) else importlib.import_module(where)
    except BaseException as error:  # A script that parses its arguments as it is imported, for one, exits.
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        raise UserError(f"{key}: {where} does not load: {type(error).__name__}: {error}") from error
    return getattr(module, attribute, None)


@cache
def _run_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"medrl_env_{derive_seed(path):x}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
