"""Find the local folder of each model that a run loads."""

from collections.abc import Callable
from pathlib import Path

from omegaconf import OmegaConf

from envs.core.errors import UserError
from verl_ext.models.hub import base_model, local_folder
from verl_ext.planning.own_code import absolute
from verl_ext.planning.plan import POLICY_PATH, Plan
from verl_ext.runs.checkpoints import find_weights, is_trained_here, run_of, trained_from
from verl_ext.runs.run_folder import read_run
from verl_ext.settings.sections import roles


def resolve_training_models(plan: Plan) -> None:
    config = plan.config
    keys = [POLICY_PATH, "critic.model.path"] if plan.stage == "train" else ["sft.model.path"]
    plan.models = {key: str(OmegaConf.select(config, key)) for key in keys}
    for key, name in plan.models.items():
        OmegaConf.update(config, key, str(local_folder(name)))
    origin = plan.base_model = base_model(plan.models[keys[0]])
    if plan.stage == "train":
        _resolve_served(plan, lambda: origin)
    model = config.sft.model if plan.stage == "sft" else config.actor_rollout_ref.model
    for key in ("tokenizer_path", "hf_config_path", "lora_adapter_path"):
        if model[key] and Path(absolute(model[key])).exists():
            model[key] = absolute(model[key])


def _resolve_served(plan: Plan, default: Callable[[], str]) -> None:
    for name, role in roles(plan.config).items():
        if role.kind == "served":
            key = f"roles.{name}.model"
            plan.models[key] = role.model or default()
            OmegaConf.update(plan.config, key, str(local_folder(plan.models[key])), force_add=True)


def resolve_evaluation_models(plan: Plan) -> None:
    config = plan.config
    name = str(OmegaConf.select(config, POLICY_PATH))
    path = Path(name).expanduser()
    weights = find_weights(path).resolve() if is_trained_here(path) else None

    def origin() -> str:
        found = base_model(name) if weights is None else trained_from(weights)
        if found is None:
            raise UserError(f"{name} lies in no run's folder, so its base model is unknown. Set roles.NAME.model.")
        return found

    if plan.local_policy:
        plan.models[POLICY_PATH] = name
        OmegaConf.update(config, POLICY_PATH, str(weights or local_folder(name)))
    elif plan.stage == "eval" and {"model", POLICY_PATH} & set(plan.overridden):
        plan.notes.append(f"The policy is the API's model, and not {name}.")
    # A served role that was made smaller for training stays so, or scores would not be those of the run's validation.
    fitted = read_run(run).get("fitted", {}) if weights and (run := run_of(weights)) else {}
    for role, settings in roles(config).items():
        if settings.kind == "served" and not settings.model and (smaller := fitted.get(key := f"roles.{role}.model")):
            OmegaConf.update(config, key, smaller, force_add=True)
    _resolve_served(plan, origin)
