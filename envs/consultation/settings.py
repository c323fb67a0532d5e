"""Define the consultation task's `env.*` keys, which config/env/consultation.yaml explains."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from envs.core.env import EnvConfig, Hosting, Settings
from rewards.same_disease import Synonyms

ENTAILMENT = "entailment"
"""The name of the model of entailment among an episode's scorers."""


class Rewards(Settings):
    malformed: float
    not_one_question: float
    repeated_question: float
    unanswered: float
    answered: float
    new_fact: float
    max_paid_facts: int = Field(ge=0)
    out_of_turns: float
    diagnosis: float
    recommendation: float
    overlap: Literal["meaning", "concise_f1", "content_f1", "published_f1", "judge"]
    relevance: float


class Tests(Settings):
    # A stored run's config may lack this section, so it has defaults of its own.
    enable: bool = False
    cost: float = Field(default=0.25, ge=0)
    missing: Literal["unavailable", "normal"] = "unavailable"


class Entailment(Settings):
    enable: bool | None
    model: str


class Scorers(Hosting):
    entailment: Entailment


class ConsultationConfig(EnvConfig):
    max_turns: int
    repeat_similarity: float = Field(gt=0, le=1)
    withhold_diagnosis: bool
    prompts: Path | None
    synonyms: Synonyms
    rewards: Rewards
    scorers: Scorers
    tests: Tests = Tests()

    @field_validator("max_turns")
    @classmethod
    def _budget(cls, turns: int) -> int:
        if turns < 1 and turns != -1:
            raise ValueError("must be at least 1, or -1 to draw a budget for each case")
        return turns
