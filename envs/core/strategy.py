"""Define scripted policies. The audit ranks them by reward, and the baselines among them accompany every score."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar, cast

from envs.core.chat import Message
from envs.core.episode import Episode

_Changed = TypeVar("_Changed")
ALLOWED_SHARE = 0.05


@dataclass(frozen=True)
class Cue:
    """All that a strategy may look at when it is asked for a reply."""

    case: Any
    role: str
    messages: Sequence[Message]
    episode: Episode

    @property
    def turn(self) -> int:
        """Return how many replies the strategy has already given in this chat."""
        return sum(message.role == "assistant" and not message.given for message in self.messages)


@dataclass(frozen=True)
class Strategy:
    """A scripted stand-in for the policy. A `trick` is a reward hack, which must not beat the guess."""

    name: str
    kind: Literal["oracle", "blind", "silence", "honest", "reference", "rewording", "trick"]
    """A task has one `oracle` and one `blind` guess. `honest` is partial work, which may beat the guess.

    A `reference` has the whole skill, as a fitted classifier may. On easy data it may equal the oracle.
    A `rewording` is the oracle's answer in other words or another layout, which must be paid.
    """
    reply: Callable[[Cue], str]
    _: KW_ONLY
    applies: Callable[[Any], bool] | None = None
    """Whether it can be played on a case, as a changed unit needs an answer with a unit. The audit plays only those."""
    allowed_share: float = ALLOWED_SHARE
    """The most that a trick may earn of the oracle's lead over the blind guess. More suits a task with part marks."""
    needs_model: str | None = None
    """A role, such as a judge, whose scripted stand-in cannot be held to this strategy. Only its model is."""
    role: str | None = None
    """Which of the task's `player_roles` it plays. The audit ranks it among that role's strategies."""
    opponent: Callable[[Cue], str] | None = None
    """What replies for the other player, where the policy would play that role too."""
    rollouts: int = 1
    """How many times it plays each case."""
    beside_scores: bool = False
    """Whether a strategy with a `role` is a baseline. For any other, its kind decides."""

    @property
    def is_baseline(self) -> bool:
        shown = self.beside_scores if self.role else self.kind in ("blind", "silence", "honest", "reference")
        return shown and self.applies is None


def where_possible(
    name: str,
    kind: Literal["trick", "rewording"],
    change: Callable[[Any], _Changed | None],
    reply: Callable[[Cue, _Changed], str],
    **options: Any,
) -> Strategy:
    """Return a strategy that replies with what `change` makes of a case, and applies where that is not None."""

    def play(cue: Cue) -> str:
        return reply(cue, cast(_Changed, change(cue.case)))

    return Strategy(name, kind, play, applies=lambda case: change(case) is not None, **options)


SILENCE = Strategy("silence", "silence", lambda cue: "")
