"""Define the errors that end an episode, and those that the command prints without a traceback."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


class UserError(Exception):
    """The user has made mistakes that they can mend. Each problem names its cause and, where there is one, its fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"  - {problem}" for problem in self.problems)])


class RunFailed(Exception):
    """A run ended early, through no mistake that could be seen beforehand."""


class RoleFailed(Exception):
    """A role gave no usable reply, through no fault of the policy's. The episode fails, with `stop` as its reason."""

    def __init__(self, stop: str, cause: str) -> None:
        super().__init__(cause)
        self.stop = stop


class Void(Exception):
    """The task's rules discard this episode. It is not trained on, and does not count as a failure."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, or an empty string if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def complaints(error: ValidationError, prefix: str = "") -> list[str]:
    """Return a line for each validation error. The values are left out, since they may be patient text."""
    return [
        f"{'.'.join(filter(None, [prefix, *map(str, item['loc'])]))}: {item['msg'].removeprefix('Value error, ')}"
        for item in error.errors()
    ]
