"""Take the diagnosis out of a test's result, and leave the findings from which the doctor must infer it."""

import re
from functools import lru_cache

from envs.consultation.case import Finding
from rewards.diagnosis import PHRASING, aliases, gives_away, is_name
from rewards.words import content_words

WITHHELD = "[withheld]"

_CONCLUSION = re.compile(
    r"\b(?P<lead>(?:consistent|compatible|in keeping) with|(?:concerning|suspicious|worrisome) for|hinting at"
    r"|(?:suggestive|indicative|supportive|diagnostic|typical|characteristic|pathognomonic) (?:of|for)"
    r"|(?:suggest|confirm|support)(?:s|ing)|indicat(?:es?|ing)) "
    # It ends with its clause. The full stop of "C. difficile" or "2.5 cm" ends none.
    r"(?P<claim>(?:(?! (?:without|but|with no) )[^.,;()\n]|\([^()]*\)|\.(?=\d| (?-i:[a-z])))+)",
    re.IGNORECASE,
)
_DENIED = re.compile(r"\b(?:no|not)\b[^.,;]*$", re.IGNORECASE)
_WORD = re.compile(r"\w+(?:['’]s)?")
_NEIGHBOURS = re.compile(rf"{re.escape(WITHHELD)}(?:(?:[ -]|\b(?:of|the)\b)+{re.escape(WITHHELD)})+")
_STEM, _LONG_WORD, _ENDING = 5, 7, 2


@lru_cache(maxsize=16384)
def without_diagnosis(finding: Finding, diagnosis: str, ordered: str) -> Finding:
    """Return a finding without the record's conclusions, and without the diagnosis's name.

    A conclusion goes whatever it names, since that may be a synonym. A heading keeps what the doctor `ordered` it by.
    """
    telling = content_words(diagnosis) - PHRASING or content_words(diagnosis)

    def concluded(found: re.Match[str]) -> str:
        """Keep a conclusion that denies some other disease."""
        is_related = {word[:_STEM] for word in content_words(found["claim"])} & {word[:_STEM] for word in telling}
        is_denied = _DENIED.search(finding.result[: found.start()]) or found["claim"].lower().startswith("no ")
        return found[0] if is_denied and not is_related else f"{found['lead']} {WITHHELD}"

    headings, result = finding.headings, _CONCLUSION.sub(concluded, finding.result)
    if _tells(" ".join([*headings, result]), diagnosis):
        result = _masked(result, diagnosis, telling)
    if _tells(result, diagnosis):  # In a script without spaces, no single word could be masked.
        result = WITHHELD
    hidden = telling - content_words(ordered)
    headings = tuple(
        _masked(each, diagnosis, hidden) if _tells(each, diagnosis, ordered) else each for each in headings
    )
    if _tells(" ".join(headings), diagnosis, ordered):
        headings = tuple(_masked(each, diagnosis, hidden) for each in headings)
    return Finding(headings=headings, result=result)


def _tells(text: str, diagnosis: str, known: str = "") -> bool:
    """Return whether a text has the diagnosis: in full or by its last two words, inflected, or as its initials."""
    words = content_words(diagnosis)
    respelt = _WORD.sub(lambda found: _form_among(words, found[0]) or found[0], text)
    if gives_away(text, diagnosis, known) or gives_away(respelt, diagnosis, known):
        return True
    if not is_name(diagnosis):
        return False
    core = [word for each in _WORD.findall(_plain_name(diagnosis)) for word in content_words(each) - PHRASING][-2:]
    if len(core) == 2 and " ".join(core) in respelt and not set(core) <= content_words(known):
        return True
    return bool(_initials(diagnosis) & set(_WORD.findall(text)) - set(_WORD.findall(known.upper())))


def _masked(text: str, diagnosis: str, words: frozenset[str]) -> str:
    def mask(found: re.Match[str]) -> str:
        return WITHHELD if _form_among(words, found[0]) or found[0] in _initials(diagnosis) else found[0]

    return _NEIGHBOURS.sub(WITHHELD, _WORD.sub(mask, text))


def _form_among(words: frozenset[str], written: str) -> str | None:
    """Return the one of `words` that is written here, perhaps with another ending, as "keratosis" in "keratoses"."""
    for said in content_words(written):
        for word in sorted(words):
            shared = max(_LONG_WORD, len(said) - _ENDING, len(word) - _ENDING)
            if said[:shared] == word[:shared]:
                return word
    return None


def _plain_name(diagnosis: str) -> str:
    return aliases(diagnosis)[1]


@lru_cache(maxsize=1024)
def _initials(diagnosis: str) -> frozenset[str]:
    """Return the initials of a name and of its endings, from three letters up: NRDS and RDS."""
    letters = "".join(word[0] for word in _WORD.findall(_plain_name(diagnosis)) if content_words(word)).upper()
    return frozenset(letters[start:] for start in range(len(letters) - 2))
