"""Finding an environment by `env.name`."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from typing import Any

from envs.core.env import Env
from envs.core.episode import derive_seed
from envs.core.errors import UserError, suggestion

BUILT_IN = {"consultation": "envs.consultation.env:Consultation"}


@cache
def env_class(name: str) -> type[Env[Any]]:
    """A built-in name, or `FILE.py:Class`. A file is loaded by location, so its folder stays off the import path."""
    where, colon, class_name = BUILT_IN.get(name, name).rpartition(":")
    if name in BUILT_IN:
        module = importlib.import_module(where)
    elif not colon or not where.endswith(".py"):
        raise UserError(
            f"env.name={name} is neither built in ({', '.join(BUILT_IN)}) nor FILE.py:Class."
            + suggestion(name, BUILT_IN)
        )
    else:
        module = _load_file(Path(where))
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise UserError(f"env.name: {where} has no Env subclass called {class_name}.")
    return found


def _load_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"medrl_env_{derive_seed(str(path)):x}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"env.name: there is no file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"env.name: {path} does not load: {type(error).__name__}: {error}") from error
    return module
