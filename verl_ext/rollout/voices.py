"""Players that are asked in tokens: the policy, and served models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import AutoTokenizer, GenerationConfig

from envs.core.chat import RoleKind, Speaker
from verl_ext.models.processing import processing_of
from verl_ext.rollout.players import Player, Seat
from verl_ext.rollout.renderer import Renderer
from verl_ext.rollout.sampling import Sampling
from verl_ext.rollout.servers import Generate, GreedyOnce
from verl_ext.rollout.transcript import Transcript, Voice
from verl_ext.settings.sections import Role, processor_kwargs


@cache
def _tokenizer(folder: str, trust_remote_code: bool, chat_template: str | None) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    return tokenizer


def _declared_stops(folder: str) -> list[int]:
    if not Path(folder, "generation_config.json").exists():
        return []
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])


def policy_renderer(model: DictConfig, data: DictConfig) -> Renderer:
    """From veRL's `model` and `data` sections, of RL or SFT."""
    processing = processing_of(model.path, processor_kwargs(data), model.custom_chat_template)
    if processing:
        tokenizer = processing.tokenizer
    else:
        tokenizer = _tokenizer(model.tokenizer_path or model.path, model.trust_remote_code, model.custom_chat_template)
    template_kwargs = OmegaConf.to_container(data.apply_chat_template_kwargs, resolve=True)
    assert isinstance(template_kwargs, dict)
    return Renderer(
        tokenizer, _declared_stops(model.path), {str(key): value for key, value in template_kwargs.items()}, processing
    )


def served_renderer(folder: str) -> Renderer:
    processing = processing_of(folder)
    tokenizer = processing.tokenizer if processing else _tokenizer(folder, False, None)
    return Renderer(tokenizer, _declared_stops(folder), processing=processing)


class ModelPlayer(Player):
    def __init__(
        self, kind: RoleKind, training: Voice, validation: Voice, replicas: Sequence[Generate], config: DictConfig
    ) -> None:
        self.kind, self._training, self._validation, self._replicas = kind, training, validation, replicas
        self.capacity = config.actor_rollout_ref.rollout.max_num_seqs * len(replicas)

    def speaker(self, seat: Seat) -> Speaker:
        # A case keeps to one replica, whose cache then holds its prompt and its earlier turns.
        replica = self._replicas[seat.position % len(self._replicas)]
        return Transcript(self._training if seat.episode.training else self._validation, replica, seat.seed)


def served_player(config: DictConfig, name: str, role: Role, replicas: Sequence[Generate]) -> Player:
    if config.savings.reuse_greedy_replies:
        replicas = [GreedyOnce(replica) for replica in replicas]
    renderer = served_renderer(str(role.model))
    sampling = Sampling(
        role.max_tokens, role.temperature or 0.0, role.top_p or 1.0, role.top_k or -1, None, renderer.stop_ids
    )
    # A frozen model is not trained, so only its own context limits it.
    voice = Voice(name, renderer, sampling, max_prompt=2**31, max_response=2**31)
    return ModelPlayer("served", voice, voice, replicas, config)


def policy_player(config: DictConfig, name: str, role: Role, replicas: Sequence[Generate]) -> Player:
    rollout, data = config.actor_rollout_ref.rollout, config.data
    renderer = policy_renderer(config.actor_rollout_ref.model, data)
    sampling = Sampling(
        role.max_tokens,
        rollout.temperature,
        role.top_p or rollout.top_p,
        role.top_k or rollout.top_k,
        stop_token_ids=() if rollout.ignore_eos else renderer.stop_ids,
    )
    voice = Voice(name, renderer, sampling, data.max_prompt_length, data.max_response_length)
    val = rollout.val_kwargs
    val_sampling = replace(sampling, temperature=val.temperature, top_p=val.top_p, top_k=val.top_k)
    return ModelPlayer("policy", voice, replace(voice, sampling=val_sampling), replicas, config)
