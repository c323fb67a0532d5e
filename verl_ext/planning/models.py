"""Find the local folder of each model that a run loads."""

from pathlib import Path

from omegaconf import OmegaConf

from verl_ext.models.hub import base_model, local_folder
from verl_ext.planning.own_code import absolute
from verl_ext.planning.plan import POLICY_PATH, Plan
from verl_ext.runs.checkpoints import find_weights, is_trained_here
from verl_ext.settings.sections import roles


def resolve_training_models(plan: Plan) -> None:
    config = plan.config
    keys = [POLICY_PATH, "critic.model.path"] if plan.stage == "train" else ["sft.model.path"]
    plan.models = {key: str(OmegaConf.select(config, key)) for key in keys}
    for key, name in plan.models.items():
        OmegaConf.update(config, key, str(local_folder(name)))
    origin = plan.base_model = base_model(plan.models[keys[0]])
    if plan.stage == "train":
        _resolve_served(plan, origin)
    model = plan.model
    for key in ("tokenizer_path", "hf_config_path", "lora_adapter_path"):
        if model[key] and Path(absolute(model[key])).exists():
            model[key] = absolute(model[key])


def _resolve_served(plan: Plan, default: str) -> None:
    for name, role in roles(plan.config).items():
        if role.kind == "served":
            key = f"roles.{name}.model"
            plan.models[key] = role.model or default
            OmegaConf.update(plan.config, key, str(local_folder(plan.models[key])), force_add=True)


def resolve_evaluation_models(plan: Plan) -> None:
    config = plan.config
    name = str(OmegaConf.select(config, POLICY_PATH))
    if plan.local_policy:
        path = Path(name).expanduser()
        plan.models[POLICY_PATH] = name
        folder = find_weights(path).resolve() if is_trained_here(path) else local_folder(name)
        OmegaConf.update(config, POLICY_PATH, str(folder))
    elif plan.stage == "eval" and {"model", POLICY_PATH} & set(plan.overridden):
        plan.notes.append(f"The policy is the API's model, and not {name}.")
    # The scores of two models can be compared only if the same model is their patient, judge or opponent.
    _resolve_served(plan, config.default_models.text)
