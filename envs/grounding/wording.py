"""Render the questions that the data builders write, and the prompt that the environment wraps them in."""

from pathlib import Path

from envs.core.episode import derive_seed
from envs.core.prompts import Prompts
from envs.grounding.conventions import Name

_VARIABLES = {"question": {"phrase", "luck"}, "request": {"question", "convention"}}


class Wording:
    def __init__(self, replacements: Path | None = None) -> None:
        self._prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)

    def question(self, phrase: str, case: str) -> str:
        """Return a question about the phrase. The case's name seeds the choice among the template's phrasings."""
        return self._prompts.render("question", phrase=phrase.rstrip("."), luck=derive_seed("question", case))

    def request(self, question: str, convention: Name) -> str:
        return self._prompts.render("request", question=question, convention=convention)
