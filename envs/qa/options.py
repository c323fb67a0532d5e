"""Shuffle a question's options, so that a model cannot learn which letter is right most often."""

import random
import re

from envs.qa.case import LETTERS, Question

_NAMES_OTHERS = re.compile(
    r"\([A-E]\)|\b(?i:options?|choices?) [A-J1-5]\b|^\W*(?i:only )?[A-J](?i: only)?\W*$"
    r"|(?i:^(?:both |either |neither |only )?[a-e1-5](?:, ?| ?[&+] ?| and | n?or )[a-e1-5]"
    r"(?:$|,| (?:and|&|are|but|only)\b))"
)
_REFERS_TO_ABOVE = re.compile(
    r"\b(?:(?:the|of|all|none|both) above|of these|of them)\b"
    r"|^(?:all|none|both|neither)(?: are \w+| true)?\W*$|以上|上述",
    re.IGNORECASE,
)


def _movable(case: Question) -> int:
    """Return how many of the first options can change places without changing what any option means."""
    if any(map(_NAMES_OTHERS.search, case.options)):
        return 0
    return next(
        (place for place, option in enumerate(case.options) if _REFERS_TO_ABOVE.search(option)), len(case.options)
    )


def shuffled(case: Question, rng: random.Random) -> Question:
    """Return the case with its options in a new order. "None of the above" stays, and "A and B" keeps all in place."""
    if not case.options:
        return case
    count = _movable(case)
    order = [*rng.sample(range(count), count), *range(count, len(case.options))]
    right = LETTERS[order.index(LETTERS.index(case.ground_truth))]
    return case.with_answer(right, options=tuple(case.options[place] for place in order))
