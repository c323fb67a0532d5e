"""The errors that the command prints without a traceback."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


class UserError(Exception):
    """Mistakes that the user can mend, each naming its cause and, where there is one, its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems)])


class RunFailed(Exception):
    """A run ended early, through no mistake that could be seen beforehand."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def complaints(error: ValidationError, prefix: str = "") -> list[str]:
    """Pydantic's findings, a line each, without the values: those may be patient text."""
    return [
        f"{'.'.join(filter(None, [prefix, *map(str, item['loc'])]))}: {item['msg'].removeprefix('Value error, ')}"
        for item in error.errors()
    ]
