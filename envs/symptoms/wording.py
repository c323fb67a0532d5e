"""Render the doctor's prompts and the patient's words, which RL and the SFT files share."""

from functools import lru_cache
from pathlib import Path
from typing import Literal

from envs.core import Message
from envs.core.prompts import Prompts
from envs.symptoms.case import Answer, SymptomCase

Fault = Literal["malformed", "repeated"]
SPOKEN: dict[Answer, str] = {"yes": "Yes.", "no": "No.", "unknown": "I don't know."}
_VARIABLES = {
    "doctor": {"diseases", "symptoms", "max_questions"},
    "complaint": {"present", "absent"},
    "turn": {"heard", "fault", "questions_left"},
}


class Wording:
    def __init__(self, replacements: Path | None = None) -> None:
        prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)
        self._render = lru_cache(maxsize=4096)(prompts.render)

    def opening(self, case: SymptomCase, max_questions: int) -> list[Message]:
        lists = {"diseases": case.all_diseases, "symptoms": case.all_symptoms}
        present, absent = (tuple(each.name for each in case.explicit if each.answer == said) for said in ("yes", "no"))
        complaint = self._render("complaint", present=present, absent=absent)
        return [
            Message("system", self._render("doctor", **lists, max_questions=max_questions)),
            Message("user", self.turn(complaint, max_questions)),
        ]

    def turn(self, heard: str, questions_left: int, fault: Fault | None = None) -> str:
        return self._render("turn", heard=heard, fault=fault, questions_left=questions_left)
