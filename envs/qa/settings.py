"""Define the question task's `env.*` keys, which config/env/qa.yaml explains."""

from pathlib import Path
from typing import Literal

from envs.core.env import EnvConfig, Settings
from rewards.same_disease import Synonyms


class Rewards(Settings):
    right: float
    wrong: float
    unreadable: float


class QaConfig(EnvConfig):
    shuffle_options: Literal["training", "always", "never"]
    short_answers: Literal["match", "judge"]
    synonyms: Synonyms
    hide_images: bool
    image_sample: bool
    prompts: Path | None
    rewards: Rewards
