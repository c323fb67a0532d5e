"""Read the arguments of `medrl compare`: runs, their steps or baselines, and pools of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from envs.core import Outcome
from envs.core.env import LIMITS
from envs.core.errors import UserError, suggestion
from verl_ext.reporting import variants
from verl_ext.reporting.datasets import Files, data_of, distinct_names, partition
from verl_ext.reporting.faults import read_summary
from verl_ext.reporting.repeats import with_repeat_metrics
from verl_ext.runs.case_names import CaseNames
from verl_ext.runs.episode_store import read_episodes
from verl_ext.runs.run_folder import BASELINES, INTERACTIONS, read_config, read_run

_WHERE_SCORERS_RUN = ("gpu", "placement", "replicas", "gpu_memory_utilization", "batch_size")
DATA_MARK = "\0"
"""This stands between a case's id and the name of its data, where ids alone would not tell cases apart."""


@dataclass(frozen=True)
class Run:
    folder: Path
    outcomes: list[Outcome]
    env_name: str
    conditions: dict[str, Any]
    """The settings that must be equal in two runs for their scores to be comparable."""
    data: Files
    player: str
    """What played: a baseline, by its name, or else the model, in `eval` or in `train`."""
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

    Runs that differ only in seed or fold are one system. Others are named by their task, data and settings.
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
        key, own = repr((settings, run.player)), own or name
        if key not in alike and any(system.name == own for system in alike.values()):
            own += f" ({run.folder.name})"
        alike.setdefault(key, System(own, [])).runs.append(run)
    return list(alike.values())


def with_ids(systems: Sequence[System]) -> tuple[list[System], CaseNames]:
    """Return the systems with their cases' own ids, by which they are paired, and the way back to pseudonyms."""
    runs = [run for system in systems for run in system.runs]
    logged = (name for run in runs for each in run.outcomes for name in (each.case, each.patient))
    names = CaseNames([run.folder for run in runs], logged)

    def restored(run: Run) -> Run:
        own = [replace(each, case=names.real(each.case), patient=names.real(each.patient)) for each in run.outcomes]
        return replace(run, outcomes=own)

    return [System(system.name, list(map(restored, system.runs))) for system in systems], names


def with_distinct_cases(systems: Sequence[System]) -> list[System]:
    """Return the systems with ids that are equal only where the cases are, so that no others are paired or averaged."""
    data = [run.data for system in systems for run in system.runs]
    firsts = partition(data, Files.agrees_with)
    if not any(firsts):
        return list(systems)
    names = iter(distinct_names(data, firsts))

    def marked(run: Run, name: str) -> Run:
        return replace(run, outcomes=[replace(each, case=f"{each.case}{DATA_MARK}{name}") for each in run.outcomes])

    return [System(system.name, [marked(run, next(names)) for run in system.runs]) for system in systems]


def _read_run(folder: Path, part: str) -> Run:
    described, config, summary = read_run(folder), read_config(folder), read_summary(folder)
    if described["command"] not in ("eval", "train"):
        raise UserError(
            f"{folder} is a run of `medrl {described['command']}`, which scores no model. Use `medrl eval`."
        )
    if not summary:
        raise UserError(
            f"{folder} holds no finished evaluation or validation. Run the same command with run_dir={folder} to its "
            "end, or score a checkpoint with `medrl eval`."
        )
    trained = described["command"] == "train"
    key, file, wanted = "step", folder / INTERACTIONS, None
    if part and not part.isdecimal():
        key, file, wanted = "strategy", folder / BASELINES, part
    elif part or trained:
        wanted = part or str(summary.get("step"))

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
    # A baseline's score does not depend on how the model's episodes ended.
    if reasons := _incomplete({} if key == "strategy" else summary, by_part[wanted]):
        way_out = "score the model with `medrl eval`" if trained else f"evaluate again (run_dir={folder} resumes)"
        raise UserError(f"{folder} has no whole score. {' '.join(reasons)} Remove the cause, and {way_out}.")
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
    data, player = data_of(folder, described, config).held_out, part if key == "strategy" else described["command"]
    return Run(folder, outcomes, config["env"]["name"], rules | others, data, player, chosen, model)


def _incomplete(summary: dict[str, Any], outcomes: Sequence[Outcome]) -> list[str]:
    """Return why these episodes give no score. The cases that failed are seldom like the rest."""
    if summary.get("complete") is False:
        return list(summary["incomplete"])
    failed = sum(each.status == "failed" for each in outcomes)
    return [f"{failed} of its {len(outcomes)} episodes failed."] if failed else []
