"""Compare texts by their words: score their overlap, and decide whether two spell the same name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

import regex

from rewards.sets import jaccard, set_f1
from rewards.tokens import SPACED_LETTER, UNSPACED_LETTER, tokens

# Grammar, and the phrases that frame any medical answer ("based on your symptoms, it appears...").
_STOP_WORD_TEXT = """
a about above after again all also although am an and another any anything are around as at be because been before
being both but by can could did do does doing during each either else even ever few for from get getting got had has
have having he hello her here hers hi him his how however i if in into is it its itself just let like may me might
more most much must my myself no nor not now of off oh ok okay on once one only or other our out over own per please
quite rather really s said same seem she should so some something still such t than thank that the their them then
there these they thing this those though through to too under until up us very was we well were what when where
whether which while who whom why will with within would yes yet you your yourself d ll m re ve don didn doesn haven
hasn isn aren wasn weren won
advice advise appear based cause caused causing condition consider consistent current currently described description
diagnosed diagnosis doctor due experience experienced experiencing given indicate indicating likely noticed patient
possible possibly probable probably recommend recommendation recommended related suffer suffering suggest suggestive
suspect suspected symptom tell
"""
_CHINESE_STOP_WORDS = "我你您他她它们的了吗呢吧啊是有和或请"
_CHINESE_QUALIFIERS = "急性|慢性"
_WORD = regex.compile(rf"(?:{SPACED_LETTER})+|{_CHINESE_QUALIFIERS}")
_UNSPACED_RUN = regex.compile(rf"(?:(?![{_CHINESE_STOP_WORDS}])(?P<letter>{UNSPACED_LETTER}))+")
# Latin, Greek and Cyrillic accents, and Hebrew and Arabic vowel points. Other marks, as in Hindi, are letters.
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u065f]")
_LETTERED = re.compile(
    r"\b(hepatitis|hemophilia|haemophilia|vitamin|influenza|type|group) ([adi])"
    r"(?= *(?:$|[^\w ]|infection|deficiency|virus))"
)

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


@lru_cache(maxsize=16384)
def _singular(word: str) -> str:
    if len(word) > 4 and word.endswith("ies"):
        return word[:-3] + "y"
    if word.endswith(("shes", "sses", "xes")):
        return word[:-2]
    if len(word) > 3 and word.endswith("s") and not word.endswith(("ss", "us", "is")):
        return word[:-1]
    return word


_STOP_WORDS = frozenset(map(_singular, _STOP_WORD_TEXT.split()))


@lru_cache(maxsize=32768)
def content_words(text: str) -> frozenset[str]:
    """Return the distinct words that carry meaning, without case, accents or plural endings.

    In a script without spaces, such as Chinese, each pair of neighbouring characters stands for a word.
    """
    plain = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold())))
    words = {_singular(word) for word in _WORD.findall(plain)} - _STOP_WORDS
    for run in () if plain.isascii() else _UNSPACED_RUN.finditer(re.sub(_CHINESE_QUALIFIERS, " ", plain)):
        words.update(list(map("".join, pairwise(run.captures("letter")))) or [run[0]])
    # The "A" of "hepatitis A" is no article.
    return frozenset(words | {match[2] for match in _LETTERED.finditer(plain)})


def content_f1(answer: str, reference: str) -> float:
    return set_f1(content_words(answer), content_words(reference))


def concise_f1(answer: str, reference: str) -> float:
    """Return content F1, scaled down in proportion if the answer has more content words than the reference.

    Plain F1 gives 2/3 for naming both of two open diseases, and so more than the 1/2 that a guess earns on average.
    """
    said, wanted = len(content_words(answer)), len(content_words(reference))
    return content_f1(answer, reference) * min(1.0, wanted / said) if said else 0.0


@lru_cache(maxsize=4096)
def _published_words(text: str) -> frozenset[tuple[str, int]]:
    """Return the text's tokens with each repeat numbered, so that a set intersection counts repeats."""
    counts = Counter(re.findall(r"\w+|\W", text))
    return frozenset((word, repeat) for word, count in counts.items() for repeat in range(count))


def published_f1(answer: str, reference: str) -> float:
    """Return F1 in the manner of DoctorAgent-RL, in which case matters and every space is a word."""
    return set_f1(_published_words(answer), _published_words(reference))


def similarity(first: str, second: str) -> float:
    """Return the Jaccard similarity of the content words, or of all words if neither text has content words."""
    left, right = content_words(first), content_words(second)
    if not left and not right:
        left, right = (frozenset(tokens(text)) for text in (first, second))
    return jaccard(left, right)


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
