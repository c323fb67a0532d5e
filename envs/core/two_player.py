"""Define the environment class for tasks in which two roles play against each other."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from envs.core.case import AnyCase
from envs.core.chat import RoleKind
from envs.core.env import Env
from envs.core.record import Outcome, Record
from envs.core.strategy import Cue, Strategy


@dataclass(frozen=True)
class PlayerStrategy(Strategy):
    """This strategy plays one of the two roles. The audit ranks it among that role's strategies."""

    role: str
    opponent: Callable[[Cue], str]
    rollouts: int = 1
    beside_scores: bool = False

    @property
    def is_baseline(self) -> bool:
        return self.beside_scores and self.applies is None


@dataclass(frozen=True)
class Setup:
    """This describes the roles and the cases of a run that is about to begin."""

    kinds: Mapping[str, RoleKind | Literal["person"]]
    is_audit: bool
    trained_on: Sequence[Any]
    """The cases that are played by the rules of training."""
    evaluated_on: Sequence[Any]


@dataclass
class Review:
    idle_roles: list[str] = field(default_factory=list)
    """The roles that no model or script needs to play in this run."""
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    can_validate: bool = True
    """This is false if the evaluated cases would pick a model that always gives one answer."""


class TwoPlayerEnv(Env[AnyCase]):
    player_roles: ClassVar[tuple[str, str]]
    """The two opposing roles. The first that the policy plays is the one that is reported and evaluated."""

    @classmethod
    def lead(cls, policy_roles: Collection[str]) -> str | None:
        return next((role for role in cls.player_roles if role in policy_roles), None)

    @abstractmethod
    def review(self, setup: Setup) -> Review: ...

    @abstractmethod
    def round_figures(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return the fields that a training step adds to metrics.jsonl."""

    @abstractmethod
    def training_warnings(self, lines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
        """Return warnings by name, given the lines of metrics.jsonl so far."""

    @abstractmethod
    def result_files(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        """Return the text of further files for an evaluation's folder, by file name."""
