"""Define the self-play task's `env.*` keys, which config/env/selfplay.yaml explains."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from envs.core.env import EnvConfig, Settings
from envs.selfplay.case import NoteCase

Game = Literal["error", "harmless", "real"]

# The data builders filter their demonstrations too, and read no config. So the filter's numbers stand here.
_PRESETS = {
    "published": {"min_jaccard": 0.85, "max_jaccard": 0.99, "max_word_edits": 6},
    "lenient": {"min_jaccard": 0.85, "max_jaccard": 1.0, "max_word_edits": 12},
}


class FilterSettings(Settings):
    preset: Literal["published", "lenient"] = "published"
    min_jaccard: float = Field(ge=0, le=1)
    max_jaccard: float = Field(ge=0, le=1)
    max_word_edits: int = Field(ge=1)
    max_chars: int = Field(default=20_000, ge=1)
    reserved_words: tuple[str, ...] = ("correct", "incorrect", "assessor", "referee", "verdict")
    filters: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: dict[str, object]) -> dict[str, object]:
        chosen = {name: value for name, value in given.items() if value is not None}
        if isinstance(chosen.get("filters"), str):
            chosen["filters"] = [chosen["filters"]]
        return _PRESETS.get(str(chosen.get("preset")), _PRESETS["published"]) | chosen

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_jaccard > self.max_jaccard:
            raise ValueError(f"min_jaccard={self.min_jaccard} is above max_jaccard={self.max_jaccard}")
        return self


class Mix(Settings):
    error: float = Field(ge=0)
    harmless: float = Field(ge=0)
    real: float = Field(ge=0)

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.error + self.harmless + self.real:
            raise ValueError("at least one kind of game needs a weight above 0")
        return self

    def weights(self, case: NoteCase, trains_assessor: bool) -> dict[Game, float]:
        """Return the weight of each kind of game, with 0 for those that this note does not allow."""
        editable = case.clean is not None
        return {
            "error": self.error * editable,
            "harmless": self.harmless * editable,
            "real": self.real * (case.labelled and trains_assessor),
        }


class Rewards(Settings):
    win: float = Field(gt=0)
    format: float = Field(ge=0)
    rejected: float
    sentence: float = Field(ge=0)
    correction: float = Field(ge=0)

    @model_validator(mode="after")
    def _rejection_is_worst(self) -> Self:
        if self.rejected >= -self.win:
            raise ValueError(f"rejected must be below a loss, which is {-self.win:g}, or a bad edit is the safe move")
        return self


class SelfPlayConfig(EnvConfig):
    mix: Mix
    attempts: int = Field(ge=1)
    vcf: FilterSettings
    prompts: Path | None
    rewards: Rewards
