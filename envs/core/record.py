"""Define the record of a finished episode, and its JSON form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from envs.core.case import Case
from envs.core.chat import Message
from envs.core.episode import Episode

Status = Literal["scored", "void", "failed"]

_OWN_KEYS = {
    *("case", "patient", "group", "rollout", "status", "stop", "error", "reward", "metrics", "chats"),
    *("step", "split", "strategy"),
}


@dataclass(frozen=True, slots=True)
class Outcome:
    """An outcome is a finished episode without its chats, which is all that a summary needs."""

    case: str
    patient: str
    group: str | None
    rollout: int
    status: Status
    metrics: Mapping[str, float]
    """The episode's metrics, including `reward`. They are empty unless the episode was scored."""
    fields: Mapping[str, Any]
    """The fields that the environment passed to `episode.log`."""

    @classmethod
    def from_json(cls, line: Mapping[str, Any]) -> "Outcome":
        metrics = {"reward": line["reward"], **line["metrics"]} if line["status"] == "scored" else {}
        fields = {name: value for name, value in line.items() if name not in _OWN_KEYS}
        return cls(line["case"], line["patient"], line["group"], line["rollout"], line["status"], metrics, fields)


@dataclass(frozen=True)
class Record:
    case: Case
    rollout: int
    episode: Episode
    status: Status
    stop: str
    error: str | None = None

    def __post_init__(self) -> None:
        # Both reach logs and trackers, and an environment's own messages may name the case.
        if self.status != "scored":
            object.__setattr__(self, "stop", self.case.without_ids(self.stop))
            object.__setattr__(self, "error", self.error and self.case.without_ids(self.error))

    @property
    def reward_parts(self) -> dict[str, float]:
        """Return the reward parts of the reported role's chats, or else of all the policy's, summed by name."""
        reported = self.episode.reported_role
        parts: dict[str, float] = {}
        for chat in self.episode.chats:
            if chat.role == reported if reported else chat.kind == "policy":
                for name, value in chat.rewards.items():
                    parts[name] = parts.get(name, 0.0) + value
        return parts

    @property
    def reward(self) -> float | None:
        return sum(self.reward_parts.values(), 0.0) if self.status == "scored" else None

    @property
    def outcome(self) -> Outcome:
        return Outcome.from_json(self._without_chats())

    def as_json(self) -> dict[str, Any]:
        """Return the episode's line in a log, with pseudonyms for its case and patient."""
        case, patient = self.case.logged_names()
        chats = [
            {
                "role": chat.role,
                "kind": chat.kind,
                "situation": chat.situation,
                "turns": list(map(_turn, chat.messages)),
                "rewards": chat.rewards,
                "cut_replies": chat.cut_replies,
            }
            for chat in self.episode.chats
        ]
        return self._without_chats() | {"case": case, "patient": patient, "chats": chats}

    def _without_chats(self) -> dict[str, Any]:
        return self.episode.fields | {
            "case": self.case.id,
            "patient": self.case.patient,
            "group": self.case.group,
            "rollout": self.rollout,
            "status": self.status,
            "stop": self.stop,
            "error": self.error,
            "reward": self.reward,
            "metrics": self._metrics(),
        }

    def _metrics(self) -> dict[str, float]:
        if not (prefix := self.episode.metric_prefix) or self.reward is None:
            return self.episode.metrics
        return {f"{prefix}{name}": value for name, value in ({"reward": self.reward} | self.episode.metrics).items()}


def _turn(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.given:
        turn["given"] = True
    if message.role == "tool":
        turn |= {"name": message.calls[0].name, "arguments": message.calls[0].arguments}
    return turn | {"images": len(message.images)} if message.images else turn
