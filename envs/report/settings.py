"""Define the report task's `env.*` keys, which config/env/report.yaml explains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from envs.core import EnvConfig
from envs.core.env import Hosting, Settings
from envs.report.wording import Variant
from rewards.reports.agreement import Level


class Weights(Settings):
    format_cxr: float = Field(ge=0)
    accuracy_cxr: float = Field(ge=0)
    coherence_cxr: float = Field(ge=0)


class Accuracy(Settings):
    pathologies: float | None = Field(ge=0)
    entities: float | None = Field(ge=0)
    hedging: float | None = Field(ge=0)
    level: Level

    @model_validator(mode="after")
    def _weighs_something(self) -> Self:
        if self.pathologies == self.entities == self.hedging == 0:
            raise ValueError("one of its weights must be above 0")
        return self


@dataclass(frozen=True)
class Mix:
    """The shares of the three measures that accuracy is made of, where it does not compare findings."""

    level: Level
    pathologies: float = 0.4
    entities: float = 0.4
    hedging: float = 0.2


class RadGraph(Settings):
    weights: str
    model_type: Literal["radgraph", "radgraph-xl"]

    @field_validator("model_type", mode="before")
    @classmethod
    def _works_here(cls, name: object) -> object:
        if name == "modern-radgraph-xl":
            raise ValueError("modern-radgraph-xl is reported to read wrongly under transformers 5. Use radgraph-xl")
        return name


class CheXbert(Settings):
    weights: str
    bert: str


class Scorers(Hosting):
    entities: Literal["rules", "radgraph"]
    pathologies: Literal["rules", "chexbert"]
    radgraph: RadGraph
    chexbert: CheXbert

    @property
    def models(self) -> list[str]:
        """Return the names of the scorers in use that have weights to load."""
        return [name for name in (self.entities, self.pathologies) if name != "rules"]


class ReportConfig(EnvConfig):
    variant: Variant
    prompts: Path | None
    rewards: Weights
    accuracy: Accuracy
    scorers: Scorers

    @property
    def mix(self) -> Mix | None:
        """Return accuracy's mix if the user has given a share or chosen a scoring model, and otherwise None."""
        given = self.accuracy.model_dump(exclude_none=True)
        return Mix(**given) if len(given) > 1 or self.scorers.models else None
