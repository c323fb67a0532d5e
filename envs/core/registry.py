"""Finding an environment by `env.name`."""

from typing import Any

from envs.core.env import Env
from envs.core.errors import UserError, suggestion
from envs.core.loading import in_file, load

BUILT_IN = {
    "consultation": "envs.consultation.env:Consultation",
    "selfplay": "envs.selfplay.env:SelfPlay",
    "grounding": "envs.grounding.env:Grounding",
    "comparative": "envs.comparative.env:Comparative",
    "report": "envs.report.env:Report",
}


def env_class(name: str) -> type[Env[Any]]:
    """A built-in name, or `FILE.py:Class`."""
    if name not in BUILT_IN and not in_file(name):
        raise UserError(
            f"env.name={name} is neither built in ({', '.join(BUILT_IN)}) nor FILE.py:Class."
            + suggestion(name, BUILT_IN)
        )
    found = load(BUILT_IN.get(name, name), "env.name")
    if not (isinstance(found, type) and issubclass(found, Env)):
        where, _, class_name = name.rpartition(":")
        raise UserError(f"env.name: {where} has no Env subclass called {class_name}.")
    return found
