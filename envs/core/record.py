"""What is kept of a finished episode."""

from dataclasses import dataclass
from typing import Any, Literal

from envs.core.case import Case
from envs.core.episode import Episode

Status = Literal["scored", "void", "failed"]


@dataclass(frozen=True)
class Record:
    case: Case
    rollout: int
    episode: Episode
    status: Status
    stop: str
    error: str | None = None

    @property
    def reward_parts(self) -> dict[str, float]:
        """The parts of all the policy's chats, summed by name."""
        parts: dict[str, float] = {}
        for chat in self.episode.chats:
            if chat.kind == "policy":
                for name, value in chat.rewards.items():
                    parts[name] = parts.get(name, 0.0) + value
        return parts

    @property
    def reward(self) -> float | None:
        return sum(self.reward_parts.values(), 0.0) if self.status == "scored" else None

    def as_json(self) -> dict[str, Any]:
        chats = [
            {
                "role": chat.role,
                "kind": chat.kind,
                "situation": chat.situation,
                "turns": [{"role": message.role, "content": message.content} for message in chat.messages],
                "rewards": chat.rewards,
            }
            for chat in self.episode.chats
        ]
        return self.episode.fields | {
            "case": self.case.id,
            "patient": self.case.patient,
            "group": self.case.group,
            "rollout": self.rollout,
            "status": self.status,
            "stop": self.stop,
            "error": self.error,
            "reward": self.reward,
            "metrics": self.episode.metrics,
            "chats": chats,
        }
