"""Render the comparative task's prompts, which RL and the SFT files share."""

from pathlib import Path

from envs.comparative.case import ComparativeCase
from envs.core.prompts import Prompts

_VARIABLES = {"single": {"classes"}, "comparison": {"classes", "target", "letters"}}


class Wording:
    def __init__(self, replacements: Path | None = None) -> None:
        self._prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)

    def question(self, case: ComparativeCase) -> str:
        if case.target is None:
            return self._prompts.render("single", classes=case.classes)
        return self._prompts.render("comparison", classes=case.classes, target=case.target, letters=case.options)
