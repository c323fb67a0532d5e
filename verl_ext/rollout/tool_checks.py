"""Check before a run that each model which the config gives tools can be offered them."""

import asyncio
from collections.abc import Callable, Iterable

from omegaconf import DictConfig

from envs.core import Message
from verl_ext.models.checks import as_user_error, refuse_longer
from verl_ext.models.renderers import policy_renderer, served_renderer
from verl_ext.planning.tools import toolbox
from verl_ext.rollout.tool_calls import CallParser
from verl_ext.settings.sections import roles, tool_parser_name


def check_tools(config: DictConfig, openings: Callable[[], Iterable[tuple[str, list[Message]]]] | None) -> None:
    """Check the templates and the parsers. `openings` gives the policy's first prompts, if its model is loaded."""
    for name, role in roles(config).items():
        if not role.tools or not (role.kind == "served" or (role.kind == "policy" and openings)):
            continue
        tools, own = toolbox(config, name, role).tools, role.kind == "policy"
        renderer = (
            policy_renderer(config.actor_rollout_ref.model, config.data) if own else served_renderer(str(role.model))
        )
        with as_user_error(f"The {name}'s model cannot be offered roles.{name}.tools"):
            prompts = openings() if own and openings else [("", [Message("user", "?")])]
            lengths = [
                (place, len(renderer.opening(each, True, tools, role.tools_in_prompt))) for place, each in prompts
            ]
            if not role.tools_in_prompt:
                asyncio.run(CallParser(tool_parser_name(config, role), renderer).check_template(tools))
        if own:
            refuse_longer(lengths, "data.max_prompt_length", config.data.max_prompt_length, "; the tools take room too")
