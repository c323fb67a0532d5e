"""The base class of every task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic

from pydantic import BaseModel, ConfigDict, Field

from envs.core.case import AnyCase, Case
from envs.core.chat import Message
from envs.core.episode import Episode
from envs.core.record import Outcome
from envs.core.scripted import Script
from envs.core.strategy import Strategy


class Settings(BaseModel):
    """A section of config. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class CustomReward(Settings):
    function: str
    weight: float = 1.0
    role: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)


LIMITS = ("deadline", "max_failed_share", "max_concurrent")
"""The keys that bound a run, and are no rules of its task."""


class EnvConfig(Settings):
    """The `env.*` keys that every task has; config/train.yaml explains them. Subclasses add their own."""

    name: str
    deadline: float = Field(gt=0)
    max_failed_share: float = Field(ge=0, le=1)
    max_concurrent: int = Field(gt=0)
    custom_rewards: dict[str, CustomReward] = Field(default_factory=dict)


class Env(ABC, Generic[AnyCase]):
    """One instance plays every episode, many at once, so it keeps no state of any."""

    ability: ClassVar[str]
    """The `ability` column of the rows that it plays."""
    roles: ClassVar[tuple[str, ...]]
    scripted_roles: ClassVar[tuple[str, ...]] = ()
    case_type: ClassVar[type[Case]]
    config_type: ClassVar[type[EnvConfig]] = EnvConfig
    headline: ClassVar[tuple[str, ...]] = ()
    """The metrics that the console shows beside the reward."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    async def play(self, case: AnyCase, episode: Episode) -> None:
        """Open chats, ask them, and reward the policy's."""

    @abstractmethod
    def opening(self, case: AnyCase) -> list[Message]:
        """The policy's first prompt, at its longest. It is checked against `data.max_prompt_length` before a run."""

    @property
    def abilities(self) -> tuple[str, ...]:
        return (self.ability,)

    def case_of(self, row: Mapping[str, Any]) -> Case:
        return self.case_type.from_row(row)

    def sample_cases(self) -> Sequence[AnyCase]:
        """Made-up cases, for a run that is given no data files."""
        return []

    def required_roles(self) -> tuple[str, ...]:
        """Those of `roles` that somebody must play under these settings."""
        return self.roles

    def strategies(self, train: Sequence[AnyCase]) -> list[Strategy]:
        """For the audit and the baselines. Whatever they fit, they fit on `train`."""
        return []

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """Metrics of scored episodes that are no mean over them, such as BLEU. It is called once a resample."""
        return {}

    async def predict(self, case: AnyCase, episode: Episode) -> dict[str, Any]:
        """Return the fields of a line of `medrl predict`: by default, the policy's `answer` to the `opening`."""
        *earlier, request = self.opening(case)
        system = earlier.pop(0).content if earlier and earlier[0].role == "system" else None
        chat = episode.chat(next(iter(episode.policy_roles)), system=system, history=earlier)
        return {"answer": (await chat.ask(request.content, images=request.images)).text}

    def data_warnings(self, cases: Sequence[AnyCase]) -> list[str]:
        """Return what the user should know before these cases are played. It is given a sample of them."""
        return []

    def typed(self, text: str) -> str:
        """The reply that stands for what a person typed in `medrl play`."""
        return text

    def script(self, role: str, case: AnyCase) -> Script:
        """How one of `scripted_roles` answers in this case."""
        raise NotImplementedError(f"{type(self).__name__} has no script for the {role}")
