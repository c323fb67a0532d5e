"""Score a task in which the policy may abstain, and a wrong answer costs more than none."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from envs.core.chat import Chat
from envs.core.declining import ABSTAIN, abstains
from envs.core.env import EnvConfig, Settings
from envs.core.episode import Episode

__all__ = ["ABSTAIN", "Abstaining", "abstains"]

DECISION = "decision"
"""The field of an episode's log line that holds its `Decision`."""
REWARD_PART = "answer"
ACCURACY_ANSWERED = "accuracy_answered"
_COSTS = (0, 1, 10)


@dataclass(frozen=True)
class Decision:
    """Whether the policy answered a case, and with what success."""

    answerable: bool
    abstained: bool
    right: bool
    paid: bool
    wrong_cost: float
    withheld: bool = False
    """True if the policy answered, and a threshold made an abstention of that."""

    @property
    def answered(self) -> bool:
        return not (self.abstained or self.withheld)

    @property
    def reward(self) -> float:
        return self._worth(self.paid, self.wrong_cost)

    def reliability(self, cost: float) -> float:
        """Return EHRSQL's reliability score RS(cost) of this one case."""
        return self._worth(self.right, cost)

    def _worth(self, right: bool, cost: float) -> float:
        return float(not self.answerable) if not self.answered else 1.0 if right else 0.0 - cost

    @property
    def metrics(self) -> dict[str, float]:
        """Return the metrics. One that is a share of some cases is left out of the others."""
        right = float(self.answered and self.right)
        found = {f"rs{cost}": self.reliability(cost) for cost in _COSTS}
        found |= {"coverage": float(self.answered), "wrong": self.answered - right}
        if self.answered:
            found[ACCURACY_ANSWERED] = right
        if self.answerable:
            found |= {"accuracy": right, "coverage_answerable": float(self.answered)}
        return found


def decision_in(fields: Mapping[str, Any]) -> Decision | None:
    """Return the `Decision` among an episode's fields. A user's task may log something else by that name."""
    try:
        return Decision(**fields[DECISION])
    except (KeyError, TypeError):
        return None


class Abstaining(Settings):
    """The keys `env.abstain.*`. A task that lets the policy abstain has this as the field `abstain` of its config."""

    allowed: bool = False
    wrong_cost: float = Field(default=1.0, ge=0)
    below_log_prob: float | Path | None = None
    """In `eval` and `predict`, a less likely answer is withheld. A validation run's folder stands for its best."""

    @model_validator(mode="after")
    def _usable_threshold(self) -> Self:
        if self.below_log_prob is not None and not self.allowed:
            raise ValueError("below_log_prob needs allowed=true")
        if isinstance(self.below_log_prob, float) and self.below_log_prob > 0:
            raise ValueError("below_log_prob is the logarithm of a probability, and so is at most 0")
        return self

    def score(
        self, chat: Chat, episode: Episode, *, answerable: bool, abstained: bool, right: bool, paid: bool | None = None
    ) -> None:
        """Reward the chat, and record the metrics of abstaining. A reply that cannot be read is a wrong answer.

        The reward is 1 for a right answer or for abstaining on an unanswerable case, 0 for abstaining on another, and
        otherwise `-wrong_cost`. With `paid=False` a right answer counts in the metrics, but is rewarded as a wrong one.
        """
        right = bool(right and answerable and not abstained)
        paid = right and (paid is None or bool(paid))
        decision = Decision(bool(answerable), bool(abstained), right, paid, self.wrong_cost)
        chat.reward(**{REWARD_PART: decision.reward})
        episode.measure(**decision.metrics)
        episode.log(**{DECISION: asdict(decision)})


def abstaining_of(config: EnvConfig) -> Abstaining | None:
    """Return a task's `env.abstain` section, if it has one."""
    return section if isinstance(section := getattr(config, "abstain", None), Abstaining) else None
