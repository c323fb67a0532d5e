"""Finding an environment by `env.name`."""

from importlib.metadata import entry_points
from typing import Any

from envs.core.env import Env
from envs.core.errors import UserError, suggestion
from envs.core.loading import load

BUILT_IN = {
    "consultation": "envs.consultation.env:Consultation",
    "selfplay": "envs.selfplay.env:SelfPlay",
    "grounding": "envs.grounding.env:Grounding",
    "comparative": "envs.comparative.env:Comparative",
    "report": "envs.report.env:Report",
}
MIX = "mix"
_OURS = BUILT_IN | {MIX: "envs.core.mix:Mix"}
_ENTRY_POINTS = "medrl.envs"


def env_class(name: str, key: str = "env.name") -> type[Env[Any]]:
    """A built-in name, an installed package's entry point, `FILE.py:Class` or `package.module:Class`."""
    target = _OURS.get(name, name)
    if ":" not in target:
        installed = {point.name: point.value for point in entry_points(group=_ENTRY_POINTS)}
        if name not in installed:
            known = [*BUILT_IN, *installed]
            raise UserError(
                f"{key}={name} is neither built in or installed ({', '.join(known)}) nor FILE.py:Class."
                + suggestion(name, known)
            )
        target = installed[name]
    found = load(target, key)
    if not (isinstance(found, type) and issubclass(found, Env)):
        where, _, class_name = target.rpartition(":")
        raise UserError(f"{key}: {where} has no Env subclass called {class_name}.")
    return found


def built_in_or_plain(name: str) -> type[Env[Any]]:
    """For a name in a run's folder. That may come from anyone, so no file that it names is executed."""
    return env_class(name) if name in _OURS else Env
