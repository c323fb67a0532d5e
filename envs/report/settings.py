"""Define the report task's `env.*` keys, which config/env/report.yaml explains."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from envs.core import EnvConfig
from envs.core.env import Settings
from envs.report.wording import Variant
from rewards.reports.agreement import Level


class Weights(Settings):
    format_cxr: float = Field(ge=0)
    accuracy_cxr: float = Field(ge=0)
    coherence_cxr: float = Field(ge=0)


class Accuracy(Settings):
    pathologies: float = Field(ge=0)
    entities: float = Field(ge=0)
    hedging: float = Field(ge=0)
    level: Level

    @property
    def total(self) -> float:
        """Return the sum of the shares. Where it is 0, accuracy compares findings."""
        return self.pathologies + self.entities + self.hedging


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


class Scorers(Settings):
    entities: Literal["rules", "radgraph"]
    pathologies: Literal["rules", "chexbert"]
    gpu: bool
    placement: Literal["own", "shared"] | None = None
    replicas: int = Field(default=1, gt=0)
    gpu_memory_utilization: float | None = Field(default=None, gt=0, lt=1)
    batch_size: int = Field(gt=0)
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
