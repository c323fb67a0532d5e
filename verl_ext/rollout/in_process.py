"""Host models in the command's own process, for runs that train nothing and so need no Ray."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from transformers.utils import logging

from envs.core import Case, Env, Message
from verl_ext.cpu.environment import CORES_VARIABLE, SCRATCH_VARIABLE
from verl_ext.models import checks
from verl_ext.planning.hardware import core_count
from verl_ext.planning.placement import Service, policy_service, same_servers, services
from verl_ext.planning.plan import Plan
from verl_ext.rollout.backends import backend_for
from verl_ext.rollout.servers import Generate
from verl_ext.rollout.tool_checks import check_tools
from verl_ext.runs.checkpoints import is_weights


def check(config: DictConfig, env: Env[Any], cases: Sequence[Case], with_policy: bool, scratch: Path) -> None:
    """Check that the models load. A checkpoint is first exported to `scratch`, and the config then names the export."""
    logging.disable_progress_bar()
    model, obstacle = config.actor_rollout_ref.model, backend_for(config).obstacle

    def openings() -> Iterator[tuple[str, list[Message]]]:
        return ((f"case {case.id}", env.opening(case)) for case in cases)

    if with_policy:
        if is_weights(Path(model.path)):
            from verl_ext.models.export import export

            export(Path(model.path), scratch / "policy", trust_remote_code=model.trust_remote_code)
            model.path = str(scratch / "policy")
        checks.check_policy(config, openings(), obstacle)
    checks.check_served(config, env.opening(cases[0]), obstacle)
    check_tools(config, openings if with_policy else None)


@contextmanager
def host(plan: Plan, scratch: Path) -> Iterator[tuple[Sequence[Generate], dict[str, Sequence[Generate]]]]:
    """Yield the policy's replicas, and each served model's by its folder. A served role may share the policy's."""
    config, backend = plan.config, backend_for(plan.config)
    os.environ.update({CORES_VARIABLE: str(core_count()), SCRATCH_VARIABLE: str(scratch)})
    served = [each for each in (plan.placement.services or services(config, plan.stage)) if each.model]
    own = policy_service(config, plan.placement.policy_gpus) if plan.local_policy else None
    with ExitStack() as running:

        def start(service: Service) -> Sequence[Generate]:
            with checks.as_user_error(f"The model {service.model} will not load"):
                replicas = [range(0)] if config.hardware == "cpu" else service.gpus
                return [running.enter_context(backend.host(service, gpus, service is own)) for gpus in replicas]

        policy = start(own) if own else []
        yield policy, {str(each.model): policy if own and same_servers(each, own) else start(each) for each in served}
