"""Shuffle a question's options, so that a model cannot learn which letter is right most often."""

import random
import re

from envs.qa.case import LETTERS, Question

_CONNECTIVES = frozenset(
    ("both", "and", "or", "only", "option", "options", "either", "neither", "nor", "are", "is", "correct", "true", "of")
)
_NAMES_A_LETTER = re.compile(r"\([A-E]\)|\b(?i:options?|choices?) [A-J]\b")
_SUMS_UP = re.compile(
    r"\b(?:the above|of above|of these|of them)\b|^(?:all|none|both|neither)(?: are \w+| true)?\W*$", re.I
)


def _movable(case: Question) -> int:
    """Return how many of the first options can change places without changing what any option means."""
    for option in case.options:
        words = set(re.findall(r"\w+", option.casefold())) - _CONNECTIVES
        if _NAMES_A_LETTER.search(option) or (words and {word.upper() for word in words} <= set(case.letters)):
            return 0
    return next((place for place, option in enumerate(case.options) if _SUMS_UP.search(option)), len(case.options))


def shuffled(case: Question, rng: random.Random) -> Question:
    """Return the case with its options in a new order. "None of the above" stays, and "A and B" keeps all in place."""
    if not case.options:
        return case
    count = _movable(case)
    order = [*rng.sample(range(count), count), *range(count, len(case.options))]
    right = LETTERS[order.index(LETTERS.index(case.ground_truth))]
    return case.model_copy(update={"options": tuple(case.options[place] for place in order), "ground_truth": right})
