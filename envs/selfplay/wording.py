"""Render the prompts of the injector, the assessor and the referee, which RL and the SFT files share."""

from collections.abc import Sequence
from pathlib import Path

from envs.core import Message
from envs.core.prompts import Prompts
from envs.selfplay.notes import numbered

_BRIEFED = ("injector", "assessor", "referee")
_VARIABLES = {role: set[str]() for role in _BRIEFED} | {"request": {"note", "wants_error"}}


class Wording:
    def __init__(self, replacements: Path | None = None) -> None:
        self._prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)
        self.briefing = {role: self._prompts.render(role) for role in _BRIEFED}

    def to_injector(self, sentences: Sequence[str], wants_error: bool) -> list[Message]:
        request = self._prompts.render("request", note=numbered(sentences), wants_error=wants_error)
        return [Message("system", self.briefing["injector"]), Message("user", request)]

    def to_assessor(self, sentences: Sequence[str]) -> list[Message]:
        """Return the assessor's prompt, which depends on the note alone."""
        return [Message("system", self.briefing["assessor"]), Message("user", numbered(sentences))]
