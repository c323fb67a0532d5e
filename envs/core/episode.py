"""What an environment is handed for one play of one case."""

import hashlib
import random
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from envs.core.chat import Chat, Message, RoleKind, Speaker, require_finite

SpeakerFactory = Callable[[str, int], tuple[RoleKind, Speaker]]
"""Gives a role's next chat, by its number in the episode, a speaker."""
Scorer = Callable[[str, bool], Awaitable[Any]]
"""A frozen model that reads a text. It is also told whether the text is a reference, and so worth remembering."""


class Void(Exception):
    """The rules drop this episode. It trains nothing, and is no failure."""


def derive_seed(*parts: object) -> int:
    """The same seed for the same parts, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


class Episode:
    def __init__(
        self,
        case_id: str,
        speaker_for: SpeakerFactory,
        *,
        seed: int,
        training: bool,
        roles: Collection[str] = (),
        policy_roles: Collection[str] = (),
        quantile: float = 0.0,
        rollout: int = 0,
        scorers: Mapping[str, Scorer] | None = None,
    ) -> None:
        self.training = training
        self.roles = roles
        """Those that somebody plays, which tells whether an optional one is there."""
        self.policy_roles = policy_roles
        self.rollout = rollout
        self.scorers = scorers or {}
        self.quantile = quantile
        """From 0 to 1, and spread evenly over the cases of a step: a mix that is drawn by it is met closely."""
        self.reported_role: str | None = None
        """Whose reward is the episode's. By default it is the sum over the policy's chats."""
        self.rng = random.Random(seed)
        """The same for every rollout of a case in a step, so that a group shares its luck."""
        self.chats: list[Chat] = []
        self.metrics: dict[str, float] = {}
        self.metric_prefix = ""
        """Its task's, in a run with several."""
        self.fields: dict[str, Any] = {}
        self.stop_reason = "done"
        self._case_id = case_id
        self._speaker_for = speaker_for

    def chat(
        self,
        role: str,
        *,
        system: str | None = None,
        history: Sequence[Message] = (),
        situation: str = "",
        game: str = "",
    ) -> Chat:
        """Open a chat. Each one that the policy speaks in is trained on, with its own reward.

        `history` has earlier turns, by user and assistant in pairs. They are context, and are never trained on.
        """
        if [message.role for message in history] != ["user", "assistant"] * (len(history) // 2):
            raise ValueError("a chat's history must be messages of the user and the assistant in turn, in pairs")
        kind, speaker = self._speaker_for(role, len(self.chats))
        chat = Chat(self._case_id, role, kind, speaker, situation, game=game)
        if system is not None:
            chat.messages.append(Message("system", system))
        chat.messages += [replace(message, given=True) for message in history]
        self.chats.append(chat)
        return chat

    def measure(self, **metrics: float) -> None:
        """Record numbers that earn nothing. Each is averaged over the episodes that have it."""
        self.metrics.update(require_finite(self._case_id, "metric", metrics))

    def log(self, **fields: Any) -> None:
        """Add fields to this episode's line in interactions.jsonl."""
        self.fields.update(fields)

    def stopped(self, reason: str) -> None:
        """Name the way in which the episode ended."""
        self.stop_reason = reason

    def void(self, reason: str) -> NoReturn:
        raise Void(reason)
