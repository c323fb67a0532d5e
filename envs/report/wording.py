"""Render the report task's prompts, and the target reply for SFT."""

from itertools import product
from pathlib import Path
from typing import Literal

import jinja2

from envs.core import Message
from envs.core.errors import UserError
from envs.core.prompts import Prompts
from envs.report.case import ReportCase
from envs.report.replies import SECTIONS, parse

Variant = Literal["default", "detailed", "concise", "educational"]

_ASKED = {"variant", "indication", "views"}
_VARIABLES = {"system": _ASKED, "user": _ASKED, "assistant": set(SECTIONS)}


class Wording:
    def __init__(self, replacements: Path | None = None, variant: Variant = "default") -> None:
        self._prompts = Prompts(Path(__file__).parent / "prompts", _VARIABLES, replacements)
        self._variant = variant
        try:
            if problem := self._problem():
                raise UserError(f"{replacements}: {problem}.")
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UserError(f"{replacements}: a template fails when it is filled in: {error}") from error

    def opening(self, case: ReportCase, images: tuple[bytes, ...] = ()) -> list[Message]:
        system, user = self._asked(case.indication, case.views)
        return [*([Message("system", system)] if system else []), Message("user", user, images)]

    def demonstration(self, case: ReportCase) -> str:
        return self._prompts.render("assistant", **case.model_dump(include=set(SECTIONS)))

    def _asked(self, indication: str, views: tuple[str, ...]) -> list[str]:
        given = {"variant": self._variant, "indication": indication, "views": views}
        return [self._prompts.render(name, **given) for name in ("system", "user")]

    def _problem(self) -> str | None:
        studies = product(("", "Cough"), (("",), ("frontal",), ("frontal", "lateral")))
        if not all(self._asked(*study)[1] for study in studies):
            return "user.jinja gives no text"
        taught = parse(self._prompts.render("assistant", **{name: f"the {name}" for name in SECTIONS}))
        if not taught.well_formed or any(f"the {name}" not in getattr(taught, name) for name in SECTIONS):
            return "assistant.jinja must put findings, thinking and impression in their tags, in order, and no more"
        return None
