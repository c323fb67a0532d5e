"""What `env.abstain.*` means for a run: its advantage estimator, and where a threshold can be applied."""

from collections.abc import Iterator

from envs.core.abstaining import abstaining_of
from envs.core.mix import tasks_of
from verl_ext.planning.plan import Plan

_ESTIMATOR, _DIVIDES = "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
_DIVIDING_ESTIMATORS = ("grpo", "grpo_vectorized", "grpo_passk")


def resolve_estimator(plan: Plan) -> None:
    """Default to `rloo` where the policy may abstain.

    Divided by its deviation, a group of abstentions and wrong answers has the same advantages at any cost.
    """
    config, sections = plan.config, (abstaining_of(task.config) for task in tasks_of(plan.env).values())
    if plan.stage != "train" or not any(each and each.allowed for each in sections):
        return
    if config.algo == "grpo" and not any(map(plan.is_set, ("algo", _ESTIMATOR, _DIVIDES))):
        config.algo = config.algorithm.adv_estimator = "rloo"
        plan.notes.append("The policy may abstain, so algo=rloo, which keeps the size of a wrong answer's cost.")
    elif config.algorithm.adv_estimator in _DIVIDING_ESTIMATORS and config.algorithm.norm_adv_by_std_in_grpo:
        plan.warnings.append(
            f"{_ESTIMATOR}={config.algorithm.adv_estimator} divides by each group's deviation, which hides the size of "
            f"env.abstain.wrong_cost. To keep it, set {_ESTIMATOR}=rloo or {_DIVIDES}=false."
        )


def threshold_problems(plan: Plan) -> Iterator[str]:
    """Yield why a threshold that is set would have no effect."""
    for section, task in tasks_of(plan.env).items():
        if not (settings := abstaining_of(task.config)) or settings.below_log_prob is None:
            continue
        key = f"{section}.abstain.below_log_prob"
        if plan.stage != "eval" or plan.person:
            yield f"{key} is for `medrl eval` and `medrl predict`. Leave it out here."
        elif not plan.local_policy:
            yield f"{key} needs log-probabilities, which a model behind an API does not give. Leave it out."
        elif section != "env":
            yield f"{key} is chosen for one task. Evaluate that task by itself."
