"""Tell the user where a run's models go, and refuse a run that the machines cannot take."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from omegaconf import OmegaConf

from envs.core.errors import UserError
from verl_ext.planning.hardware import cluster_address, nodes_for, survey
from verl_ext.planning.plan import Plan
from verl_ext.planning.scheduling import working
from verl_ext.planning.scorers import scoring_models
from verl_ext.startup import quick_imports

_USUAL_CARD_GB = 80
_USABLE_HOST_SHARE = 0.7
"""The share of a node's memory that models may take. The processes and Ray's object store need the rest."""


def review_machines(plan: Plan) -> None:
    """Check GPU memory and shared storage. Call it once run_dir is resolved and any named checkpoint is exported."""
    if plan.config.hardware == "gpu" and plan.placement.gpus:
        _review_memory(plan)
    if plan.stage == "train" and (address := cluster_address()):
        plan.machine_problems += _unshared_paths(plan, address)
    if "working_dir_files" in _run_dir(plan).parts:
        plan.machine_problems.append(
            "The run's folder would lie in Ray's copy of the job's files, which Ray deletes. Set an absolute run_dir."
        )


def require_machines(plan: Plan) -> list[str]:
    """Raise the machine problems. Without GPUs, return them as notes: the check is then meant for another machine."""
    elsewhere = not any(node.has_cards for node in nodes_for(plan.stage)) and not cluster_address()
    if plan.machine_problems and not elsewhere:
        raise UserError(*plan.machine_problems)
    return [f"Not on this machine: {problem}" for problem in plan.machine_problems]


def _review_memory(plan: Plan) -> None:
    with warnings.catch_warnings(action="ignore"), quick_imports():
        from verl_ext.cluster.fitting import fit
        from verl_ext.cluster.memory import estimate
    measured = [node.card_gb for node in working(nodes_for(plan.stage)) if node.card_gb]
    known = plan.config.gpu_memory_gb or min(measured, default=None)
    solved = fit(plan, known)
    found = estimate(plan, known or _USUAL_CARD_GB)
    if not solved:
        (found.problems or found.warnings).append(
            "The defaults for small GPUs, such as LoRA, would not be enough with the keys that are set, so none was "
            "taken. Use a smaller model, or shorter episodes and a lower limit on a micro-batch's tokens."
        )
    if known and found.problems:
        raise UserError(*found.problems, *plan.machine_problems)
    plan.layout = found.lines
    plan.warnings += [*found.problems, *found.warnings]
    _review_host(plan, [load.host for load in found.loads])
    if not known:
        plan.notes.append(f"No GPU gives its memory, so {_USUAL_CARD_GB} GB is assumed. Set gpu_memory_gb.")


def _review_host(plan: Plan, gb_by_gpu: list[float]) -> None:
    needed = sum(gb_by_gpu) / (plan.config.trainer.nnodes if plan.stage == "train" else 1)
    if needed < 1:
        return
    plan.layout.append(f"Sleeping servers and offloaded state take about {needed:.0f} GB of each node's own memory.")
    for node in working(nodes_for(plan.stage)):
        if node.has_cards and node.host_gb and needed > _USABLE_HOST_SHARE * node.host_gb:
            plan.warnings.append(
                f"The {node.host_gb:.0f} GB of {node.address} may be too few for that. Serve fewer replicas, or give "
                "a role placement=own, which never sleeps."
            )


def _run_dir(plan: Plan) -> Path:
    return Path(plan.config.run_dir or "runs").resolve()


def _unshared_paths(plan: Plan, address: str) -> Iterator[str]:
    """Yield the paths that some node cannot see. Only the driver reads data, prompts and code without scorers."""
    config, run_dir = plan.config, _run_dir(plan)
    paths = {key: Path(OmegaConf.select(config, key), "config.json") for key in plan.models} | plan.scorer_files
    if scorers := scoring_models(config, plan.stage):
        paths |= scorers.task_files()
    for key in ("tokenizer_path", "hf_config_path", "lora_adapter_path"):
        if Path(given := config.actor_rollout_ref.model[key] or "").is_absolute():
            paths[f"actor_rollout_ref.model.{key}"] = Path(given)
    existing = next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())
    if not os.access(existing, os.W_OK):
        raise UserError(f"Cannot write to the run's folder {run_dir}.")
    # Each node may have a folder of that name. Only a new file shows that it is the same one.
    with tempfile.NamedTemporaryFile(dir=existing, prefix=".medrl-") as marker:
        shown = {
            str(path): f"{path.parent if key in plan.models else path} ({key})" for key, path in reversed(paths.items())
        }
        shown[marker.name] = f"{run_dir} (run_dir)"
        nodes = working(survey(address, list(shown)))
    for path, name in shown.items():
        if cut_off := [node.address for node in nodes if path in node.unseen]:
            yield f"{name} cannot be seen from {', '.join(cut_off)}. Put it on storage that all nodes share."
