"""Render the question task's prompts, which RL and the SFT files share."""

from pathlib import Path

from envs.core.prompts import Prompts
from envs.qa.case import Question

_VARIABLES = {"question": {"context", "question", "options", "form"}, "judge": set[str]()}


class Wording:
    def __init__(self, replacements: Path | None = None) -> None:
        self._prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)
        self.judge_briefing = self._prompts.render("judge")

    def question(self, case: Question) -> str:
        options = dict(zip(case.letters, case.options, strict=True))
        values = {"context": case.context, "question": case.question, "options": options, "form": case.form}
        return self._prompts.render("question", **values)
