"""The threshold of log-probability in commands: an evaluation on validation chooses it, and later ones read it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from envs.core import Outcome
from envs.core.abstaining import abstaining_of
from envs.core.errors import UserError
from verl_ext.cli.folders import fingerprints
from verl_ext.evaluation.threshold import best_threshold, has_log_probs, risk_coverage, threshold_of
from verl_ext.planning.plan import POLICY_PATH, Plan
from verl_ext.planning.tasks import make_env
from verl_ext.reporting.faults import read_summary
from verl_ext.reporting.variants import data_of, rows_of
from verl_ext.runs.resuming import result_settings
from verl_ext.runs.run_folder import read_config, read_run
from verl_ext.settings.sections import file_list

_KEY = "env.abstain.below_log_prob"
_DECODING = ("actor_rollout_ref.rollout.val_kwargs.t", "actor_rollout_ref.rollout.quant")


def confidence_summary(plan: Plan, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return summary.json's curve of risk against coverage and, on validation cases, the best threshold."""
    if not (settings := abstaining_of(plan.env.config)) or not plan.local_policy:
        return {}
    if not has_log_probs(outcomes):
        if threshold_of(plan.env) is not None:
            raise UserError(f"{_KEY} has no effect unless the task scores every episode with `Abstaining.score`.")
        return {}
    found: dict[str, Any] = {"risk_coverage": risk_coverage(outcomes)}
    if settings.allowed and {row.split for row in rows_of(file_list(plan.config.data.val_files))} == {"val"}:
        best, cost = best_threshold(outcomes, settings.wrong_cost), settings.wrong_cost
        found["best_threshold"] = {"below_log_prob": best, "wrong_cost": cost}
    return found


def describe_confidence(summary: dict[str, Any], folder: Path) -> Iterator[str]:
    if (area := summary.get("risk_coverage", {}).get("area")) is not None:
        end = summary["risk_coverage"]["points"][-1]["coverage"]
        yield f"The area under the curve of risk against coverage is {area:.3f}, up to a coverage of {end:.3f}."
    if best := summary.get("best_threshold"):
        chosen = "none" if best["below_log_prob"] is None else f"{best['below_log_prob']:.6g}"
        yield (
            f"For a wrong answer's cost of {best['wrong_cost']:g}, the best threshold of log-probability here is "
            f"{chosen}. To use it on other cases, add {_KEY}={folder}"
        )


def resolve_threshold(plan: Plan) -> None:
    """Replace a validation run's folder by the threshold that it chose, if that is fit for this model and cases."""
    if not (settings := abstaining_of(plan.env.config)) or not isinstance(settings.below_log_prob, Path):
        return
    folder, given = settings.below_log_prob.expanduser().resolve(), f"{_KEY}={settings.below_log_prob}"
    way_out = "Run `medrl eval` with split=val on this model, and give that run's folder."
    if not (folder / "run.json").is_file():
        raise UserError(f"{given} is neither a number nor a run's folder. {way_out}")
    if not (best := read_summary(folder).get("best_threshold")):
        raise UserError(f"{given} is no finished evaluation of a local model on the validation split. {way_out}")
    described, config, hashes = read_run(folder), read_config(folder), fingerprints(plan)
    if described["fingerprints"].get(POLICY_PATH) != hashes[POLICY_PATH]:
        raise UserError(f"{given} was chosen for another model. {way_out}")
    own: Any = OmegaConf.to_container(plan.config, resolve=True)
    theirs, ours = result_settings(config, "eval", described["fingerprints"]), result_settings(own, "eval", hashes)
    for key in ("env.name", "env.abstain.wrong_cost"):
        if theirs.get(key, settings.wrong_cost) != ours.get(key, settings.wrong_cost):
            raise UserError(f"{given} was chosen with another {key}. {way_out}")
    if plan.scores:
        chosen_on = {(row.id, row.content) for row in data_of(folder, described, config).held_out.rows}
        rows = rows_of(file_list(plan.config.data.val_files))
        if any(row.split == "val" or (row.id, row.content) in chosen_on for row in rows):
            raise UserError(f"{given} was chosen on validation, which would flatter a score there. Add split=test.")
    shaping = ("env.", "roles.") * plan.scores + _DECODING  # A prediction plays no judge.
    if odd := [key for key in ours if key.startswith(shaping) and key != _KEY and theirs.get(key) != ours[key]]:
        plan.warnings.append(f"The threshold was chosen with other values of {', '.join(odd)}.")
    plan.config.env.abstain.below_log_prob = threshold = best["below_log_prob"]
    plan.env = make_env(plan.config)
    found = "found that no threshold helps" if threshold is None else f"gives {_KEY}={threshold:.6g}"
    plan.notes.append(f"The validation in {folder} {found}.")
