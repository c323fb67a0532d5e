"""Build a model's renderer from its folder and the config."""

from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import AutoTokenizer, GenerationConfig

from verl_ext.models.processing import processing_of
from verl_ext.models.renderer import Renderer
from verl_ext.settings.sections import processor_kwargs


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
    """Return the policy's renderer, given veRL's `model` and `data` config sections of RL or SFT."""
    processing = processing_of(model.path, processor_kwargs(data), model.custom_chat_template)
    if processing:
        tokenizer = processing.tokenizer
    else:
        tokenizer = _tokenizer(model.tokenizer_path or model.path, model.trust_remote_code, model.custom_chat_template)
    template_kwargs = OmegaConf.to_container(data.apply_chat_template_kwargs, resolve=True)
    assert isinstance(template_kwargs, dict)
    by_name = {str(key): value for key, value in template_kwargs.items()}
    return Renderer(tokenizer, _declared_stops(model.path), by_name, processing)


def served_renderer(folder: str) -> Renderer:
    processing = processing_of(folder)
    tokenizer = processing.tokenizer if processing else _tokenizer(folder, False, None)
    return Renderer(tokenizer, _declared_stops(folder), processing=processing)
