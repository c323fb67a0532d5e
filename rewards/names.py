"""Decide whether two texts spell the same name: of a class, a symptom, a disease, a column or a short answer."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import regex

from rewards.words import content_words

_DASH = re.compile("[\u2010-\u2013\u2212]")
_BOUNDS = "<>≤≥"
_TOKEN = regex.compile(
    rf"""\d++(?:\.\d++)? | \.\d++ | [\p{{L}}\p{{M}}\p{{Nl}}\p{{No}}]++
    | [+±↑↓%♂♀{_BOUNDS}] | (?<=\d)/(?=\d)
    | (?<=\w)-(?!\w) | (?<!\w)-(?=\d) | (?<!-)-(?=ve\b|\ ?(?:$|[)\]/,;]))  # A minus: ER-, -2, Rh -ve, ER (-).
    | \*(?<=^[^*]*\d\*)(?=[^*\d]*$)  # T2* is not T2. Asterisks in pairs are emphasis.
    """,
    regex.VERBOSE,
)


def with_plain_dashes(text: str) -> str:
    return _DASH.sub("-", text)


def name_tokens(name: str) -> list[str]:
    """Return a name's words, numbers and signs, in lower case. A hyphen between two words is no sign."""
    plain = with_plain_dashes(unicodedata.normalize("NFKC", name).casefold()).replace("_", " ").strip()
    return _TOKEN.findall(plain.replace("<=", "≤").replace(">=", "≥").replace("\N{FRACTION SLASH}", "/"))


def joined(tokens: Iterable[str]) -> str:
    """Join tokens, with a space only between two numbers, so that L4-5 is not L45."""
    return regex.sub(r"(?<!\d) | (?![\d.])", "", " ".join(tokens))


@lru_cache(maxsize=16384)
def name_key(name: str) -> str:
    """Return what tells a name from others: not case, spacing or punctuation, but signs, as in ER+ and ER-.

    A name that is all punctuation is its own key.
    """
    return joined(name_tokens(name)) or name.strip()


def name_words(name: str) -> frozenset[str]:
    """Return a name's content words, in any order, and each of its signs with the token that it belongs to."""
    tokens = ["", *name_tokens(name), ""]
    return content_words(name) | {
        sign + after if sign in _BOUNDS else before + sign
        for before, sign, after in zip(tokens, tokens[1:], tokens[2:], strict=False)
        if len(sign) == 1 and unicodedata.category(sign)[0] in "SP"
    }
