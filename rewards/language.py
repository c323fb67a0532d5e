"""Detect whether data is in English, for the rules that know no other language."""

from collections.abc import Iterable

import regex

from rewards.tokens import tokens

# Frequent small words that belong only to English or only to other languages, and are no medical abbreviations.
_ENGLISH_TEXT = "the and with of is are was have has my it for not there this that since without"
_OTHER_TEXT = """
de del la las el los que una con por sin desde tengo le les des une et est dans avec pas du je sans der das und ist mit
nicht ich seit keine kein im che di il della non sono senza da em não uma com sem het een en van niet och ikke jeg jag
nie się jest od bez ve bir yok yang dan tidak và không
"""
_ENGLISH, _OTHER = frozenset(_ENGLISH_TEXT.split()), frozenset(_OTHER_TEXT.split())
_LATIN, _LETTER = regex.compile(r"\p{Latin}"), regex.compile(r"\p{L}")


def is_english(texts: Iterable[str]) -> bool:
    """Return False if the texts are mostly in another script, or have more of another language's small words."""
    text = " ".join(texts)
    if len(_LATIN.findall(text)) < 0.6 * len(_LETTER.findall(text)):
        return False
    words = tokens(text)
    return sum(word in _OTHER for word in words) <= sum(word in _ENGLISH for word in words) + 0.02 * len(words)
