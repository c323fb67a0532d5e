"""Load the tools that the config gives each role."""

from omegaconf import DictConfig

from envs.core.errors import UserError
from envs.core.loading import load
from envs.core.tools import Toolbox, tool_of
from verl_ext.settings.sections import Role


def toolbox(config: DictConfig, name: str, role: Role) -> Toolbox:
    """Return a role's tools and limits. An environment may add tools of its own, under the same limits."""
    key, tools, multi_turn = f"roles.{name}.tools", [], config.actor_rollout_ref.rollout.multi_turn
    for target in role.tools:
        if not callable(function := load(target, key)):
            raise UserError(f"{key}: {target} is no function.")
        try:
            tools.append(tool_of(function))
        except Exception as error:  # pydantic has its own kinds, for annotations that it cannot describe.
            raise UserError(f"{key}: {str(error).splitlines()[0]}.") from error
    if multi_turn.tool_response_truncate_side not in ("left", "middle", "right"):
        raise UserError("actor_rollout_ref.rollout.multi_turn.tool_response_truncate_side is left, middle or right.")
    limits = (
        role.max_tool_calls,
        role.tool_timeout,
        multi_turn.max_tool_response_length,
        multi_turn.tool_response_truncate_side,
    )
    try:
        return Toolbox(tuple(tools), *limits)
    except ValueError as error:
        raise UserError(f"{key}: {error}.") from error
