"""Read the arguments of `medrl compare`: runs, their steps or baselines, and pools of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envs.core import Outcome
from envs.core.env import LIMITS
from envs.core.errors import UserError, suggestion
from verl_ext.reporting import variants
from verl_ext.reporting.repeats import with_repeat_metrics
from verl_ext.runs.episode_store import read_episodes
from verl_ext.runs.run_folder import BASELINES, INTERACTIONS, SUMMARY, read_config, read_run

_WHERE_SCORERS_RUN = ("gpu", "placement", "replicas", "gpu_memory_utilization", "batch_size")


@dataclass(frozen=True)
class Run:
    folder: Path
    outcomes: list[Outcome]
    env_name: str
    conditions: dict[str, Any]
    """The settings that must be equal in two runs for their scores to be comparable."""
    data: str
    chosen_on_these_cases: bool
    model: str | None = None


@dataclass(frozen=True)
class System:
    """A system is one column of a comparison: a run, or several that are pooled as its folds or seeds."""

    name: str
    runs: list[Run]

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for run in self.runs for outcome in run.outcomes]


def read_systems(argument: str) -> list[System]:
    """Read `[NAME=]RUN[:STEP_OR_BASELINE][,RUN...]`, where a folder of runs stands for them all.

    Runs that differ only in seed or fold are one system. Others are named by their settings.
    """
    name, places = argument, [argument]
    if not Path(argument).is_dir():
        name, named, listed = argument.partition("=")
        places = (listed if named else argument).split(",")
    runs = []
    for place in places:
        path, _, part = (place, "", "") if Path(place).is_dir() or ":" not in place else place.rpartition(":")
        folders = variants.runs_in(Path(path).expanduser())
        if not path or not folders:
            raise UserError(f"{path or argument} is neither a run's folder nor a folder of runs.")
        runs += [_read_run(folder, part) for folder in folders]
    if len({run.folder.resolve() for run in runs}) < len(runs):
        raise UserError(f"{argument} pools a run with itself.")
    alike: dict[str, System] = {}
    # Whoever lists runs one by one says that their models belong together.
    for run, settings in zip(runs, variants.differing([run.folder for run in runs], len(places) == 1), strict=True):
        own = " ".join(filter(None, [name if len(places) == 1 or name != argument else "", variants.name_of(settings)]))
        if repr(settings) not in alike and any(system.name == own for system in alike.values()):
            own += f" ({run.folder.name})"
        alike.setdefault(repr(settings), System(own or name, [])).runs.append(run)
    return list(alike.values())


def _read_run(folder: Path, part: str) -> Run:
    described, config = read_run(folder), read_config(folder)
    if described["command"] not in ("eval", "train") or not (folder / SUMMARY).exists():
        raise UserError(f"{folder} holds no finished evaluation or validation. Run `medrl eval` to its end first.")
    trained = described["command"] == "train"
    key, file, wanted = "step", folder / INTERACTIONS, None
    if part and not part.isdecimal():
        key, file, wanted = "strategy", folder / BASELINES, part
    elif part or trained:
        wanted = part or str(json.loads((folder / SUMMARY).read_text())["step"])

    by_part: dict[str | None, list[Outcome]] = {}
    for _, line in read_episodes(file) if file.exists() else ():
        if line is not None and line.get("split") != "train":
            by_part.setdefault(str(line[key]) if key in line else None, []).append(Outcome.from_json(line))
    if wanted not in by_part:
        choices = [name for name in by_part if name]
        raise UserError(
            f"{folder} has no episodes of {key} {wanted}. It has: {', '.join(choices) or 'none'}."
            + suggestion(str(wanted), choices)
        )
    hashes = described["fingerprints"]
    others = {
        f"roles.{name}": (role["kind"], hashes.get(f"roles.{name}.model") or role.get("model"))
        for name, role in config["roles"].items()
        if role and role.get("kind") not in (None, "policy")
    }
    rules = {f"env.{k}": hashes.get(f"env.{k}", v) for k, v in config["env"].items() if k not in LIMITS and v != {}}
    if scorers := rules.get("env.scorers"):
        rules["env.scorers"] = {key: value for key, value in scorers.items() if key not in _WHERE_SCORERS_RUN}
    chosen, model = trained and not part, described.get("models", {}).get("actor_rollout_ref.model.path")
    outcomes = by_part[wanted] if key == "strategy" else with_repeat_metrics(by_part[wanted])
    return Run(folder, outcomes, config["env"]["name"], rules | others, hashes["data.val_files"], chosen, model)
