"""Build the players that take and return token ids: the policy, and served models."""

from collections.abc import Sequence
from dataclasses import replace

from omegaconf import DictConfig

from envs.core.chat import RoleKind, Speaker
from verl_ext.models.renderer import Renderer
from verl_ext.models.renderers import policy_renderer, served_renderer
from verl_ext.rollout.players import ChatContext, Player
from verl_ext.rollout.sampling import Sampling
from verl_ext.rollout.servers import CompletionCache, Generate
from verl_ext.rollout.tool_calls import CallParser
from verl_ext.rollout.transcript import GenerationSettings, ToolFormat, Transcript
from verl_ext.settings.sections import Role, tool_parser_name


class ModelPlayer(Player):
    def __init__(
        self,
        kind: RoleKind,
        training: GenerationSettings,
        validation: GenerationSettings,
        replicas: Sequence[Generate],
        config: DictConfig,
    ) -> None:
        self.kind, self._training, self._validation, self._replicas = kind, training, validation, replicas
        self.capacity = config.actor_rollout_ref.rollout.max_num_seqs * len(replicas)

    def speaker(self, context: ChatContext) -> Speaker:
        # A case keeps to one replica, whose cache then holds its prompt and its earlier turns.
        replica = self._replicas[context.position % len(self._replicas)]
        return Transcript(self._training if context.episode.training else self._validation, replica, context.seed)


def _tool_format(config: DictConfig, role: Role, renderer: Renderer) -> ToolFormat:
    return ToolFormat(CallParser(tool_parser_name(config, role), renderer), role.tools_in_prompt)


def served_player(config: DictConfig, name: str, role: Role, replicas: Sequence[Generate]) -> Player:
    if config.savings.reuse_greedy_replies or role.reuse_replies:
        replicas = [CompletionCache(replica, role.reuse_replies) for replica in replicas]
    renderer = served_renderer(str(role.model))
    temperature, top_p, top_k = role.temperature or 0.0, role.top_p or 1.0, role.top_k or -1
    max_tokens = role.max_tokens or config.data.max_response_length
    sampling = Sampling(max_tokens, temperature, top_p, top_k, stop_token_ids=renderer.stop_ids)
    # A frozen model is not trained, so only its own context limits it.
    generation = GenerationSettings(
        name, renderer, sampling, max_prompt=2**31, max_response=2**31, tools=_tool_format(config, role, renderer)
    )
    return ModelPlayer("served", generation, generation, replicas, config)


def policy_player(config: DictConfig, name: str, role: Role, replicas: Sequence[Generate]) -> Player:
    rollout, data = config.actor_rollout_ref.rollout, config.data
    renderer = policy_renderer(config.actor_rollout_ref.model, data)
    top_p, top_k = role.top_p or rollout.top_p, role.top_k or rollout.top_k
    stop_ids = () if rollout.ignore_eos else renderer.stop_ids
    max_tokens = role.max_tokens or data.max_response_length
    sampling = Sampling(max_tokens, rollout.temperature, top_p, top_k, stop_token_ids=stop_ids)
    generation = GenerationSettings(
        name, renderer, sampling, data.max_prompt_length, data.max_response_length, _tool_format(config, role, renderer)
    )
    val = rollout.val_kwargs
    val_sampling = replace(sampling, temperature=val.temperature, top_p=val.top_p, top_k=val.top_k)
    return ModelPlayer("policy", generation, replace(generation, sampling=val_sampling), replicas, config)
