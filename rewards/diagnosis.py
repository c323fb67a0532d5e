"""Decide whether a text names a disease."""

import re
from functools import lru_cache

from rewards.same_disease import Synonyms, same_disease
from rewards.words import concise_f1, content_words

# Words that a name can lose and still be the same disease.
_GENERIC = content_words("disease syndrome disorder")
# Words that a name can gain. Any other may make it another disease, as "pulmonary" does to "hypertension".
_QUALIFIERS = content_words(
    "acute chronic mild moderate severe early recurrent left right bilateral viral bacterial community acquired "
    "急性 慢性"
)
_MODIFIERS = _GENERIC | _QUALIFIERS
PHRASING = _MODIFIERS | content_words("medical history examination test results findings")
"""The content words of a diagnosis that do not say what is wrong."""
_ORGANS = content_words("heart kidney liver lung skin")
_PARENTHESIS = re.compile(r"\(([^()]*)\)")
_DISEASE_ENDINGS = ("itis", "osis", "iasis", "emia", "oma", "pathy")
_DISEASE_WORDS = content_words(
    "asthma cancer diabetes dyspepsia eczema gerd gout hemorrhoids ibs influenza migraine pneumonia reflux ulcer"
)
_MAX_NAME_WORDS = 16


def is_name(reference: str) -> bool:
    """Return whether a reference diagnosis is the name of a disease, rather than a sentence about one."""
    sentence = re.search(
        r"\b(?:you|your|is|are|has|have|appears?|seems?|likely)\b|\w{3}\. \w|[你您是]|可能|考虑|。.",
        reference,
        re.IGNORECASE,
    )
    return sentence is None and max(len(reference.split()), len(content_words(reference))) <= _MAX_NAME_WORDS


def aliases(name: str) -> list[str]:
    """Return the forms of a name: "Acute otitis media (AOM)" is also "Acute otitis media" and "AOM" by itself."""
    short = [aside for aside in _PARENTHESIS.findall(name) if aside.isupper() or len(aside.split()) > 1]
    return [name, _PARENTHESIS.sub(" ", name), *short]


def _essential_words(name: str) -> frozenset[str]:
    words = content_words(name)
    return words if words - _MODIFIERS <= _ORGANS else words - _GENERIC


def names_disease(stated: str, name: str, own_synonyms: Synonyms = ()) -> bool:
    """Return whether `stated` is one diagnosis, and is `name` or a kind of it. A list or a denial is not."""
    return bool(same_disease(stated, name, own_synonyms))


def concise_diagnosis_f1(stated: str, reference: str) -> float:
    """Return `concise_f1`, or 0 if they share only phrasing, as "acute renal failure" and "acute otitis" do."""
    telling = content_words(reference) - PHRASING
    return 0.0 if telling and not telling & content_words(stated) else concise_f1(stated, reference)


def _is_disease_word(word: str) -> bool:
    return word in _DISEASE_WORDS or (len(word) > 6 and word.endswith(_DISEASE_ENDINGS))


@lru_cache(maxsize=4096)
def gives_away(text: str, reference: str, known: str = "") -> bool:
    """Return whether `text` reveals the reference diagnosis to someone who has only heard `known`."""
    said, heard = content_words(text), content_words(known)
    untold = content_words(reference) - heard
    if any(map(_is_disease_word, untold & said)):
        return True
    if is_name(reference):
        names = (_essential_words(name) - _QUALIFIERS for name in aliases(reference))
        return any(words <= said and not words <= heard for words in names if words)
    # A sentence has no one name to look for, so most of its wording counts as telling it.
    return bool(untold) and len(untold & said) >= 0.8 * len(untold)
