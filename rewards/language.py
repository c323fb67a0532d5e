"""Detect whether text is in English, for the graders that read no other language."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import regex

_LANGUAGES = "en de es fr it pt nl sv da no fi pl cs hu ro tr id vi"
"""The model's other languages in Latin script are left out, since Latin and its kin would claim medical terms."""
_MARGIN = 25
"""Another language must lead English by this log-likelihood. A few Latin words, such as a diagnosis, do not."""
_FEW_WORDS, _ENOUGH = 2, 20_000
_LATIN, _LETTER = regex.compile(r"\p{Latin}"), regex.compile(r"\p{L}")


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(_LANGUAGES.split())
    return identifier


def is_english(texts: Iterable[str]) -> bool:
    """Return False if the texts are mostly in another script, or clearly in another language.

    Of many texts, an even sample is read. A text that is too short to tell counts as English.
    """
    texts = list(dict.fromkeys(texts))  # A repeated text is no more evidence.
    text = " ".join(texts[:: 1 + sum(map(len, texts)) // _ENOUGH])[:_ENOUGH].lower()
    if len(_LATIN.findall(text)) < 0.6 * len(_LETTER.findall(text)):
        return False
    if text.isascii() and len(text.split()) <= _FEW_WORDS:
        return True
    scores = dict(_identifier().rank(text))
    return bool(max(scores.values()) - scores["en"] <= _MARGIN)
