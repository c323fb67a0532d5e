"""Define the rubric task's `env.*` keys, which config/env/rubric.yaml explains."""

from pathlib import Path

from pydantic import Field

from envs.core.env import EnvConfig, Settings


class Rewards(Settings):
    rubric: float
    length_cost: float = Field(ge=0)
    free_characters: int = Field(ge=0)


class RubricConfig(EnvConfig):
    prompts: Path | None
    rewards: Rewards
