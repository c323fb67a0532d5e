"""Define the comparative task's `env.*` keys, which config/env/comparative.yaml explains."""

from pathlib import Path

from pydantic import Field

from envs.core import EnvConfig
from envs.core.env import Settings


class Rewards(Settings):
    right: float
    wrong: float
    unreadable: float
    thinking_tags: float
    answer_tags: float
    comparing: float
    naming_an_image: float
    feature: float
    features_at_most: float
    weighing: float
    explaining: float
    words_need_a_right_answer: bool
    max_keyword_share: float = Field(ge=0, le=1)


class Terms(Settings):
    comparing: tuple[str, ...]
    features: tuple[str, ...]
    explaining: tuple[str, ...]


class ComparativeConfig(EnvConfig):
    rewards: Rewards
    terms: Terms
    prompts: Path | None
