"""Change an English answer, for the audit's tricks and rewordings. A change that cannot apply gives None.

Nothing here is shared with a grader: a word or unit that both lacked would never be tested.
"""

import re
from collections.abc import Iterable
from decimal import Decimal

_NEGATION = re.compile(r"\b(?:do not|don't|no longer|not|no|never|negative for|free of)\s+", re.IGNORECASE)
_OTHER_NEGATION = re.compile(r"\b(?:without|neither|nor|none|cannot|avoid\w*)\b|n't\b", re.IGNORECASE)
_AUXILIARY = re.compile(r"\b(?:is|are|was|were|should|must|can|may|will)\b")
_IMPERATIVE = re.compile(
    r"(?:add|adjust|administer|admit|apply|arrange|ask|begin|call|check|consider|consult|continue|discontinue|do|drink"
    r"|eat|follow|get|give|go|have|increase|keep|maintain|make|monitor|obtain|order|pay|perform|prescribe|reduce|refer"
    r"|hold|recommend|repeat|rest|return|see|seek|start|stay|stop|take|treat|try|undergo|use|visit)\b",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z\s])|(?<=[a-z]{2}[.!?])\s+|(?<=;)\s+|\n")
_SUBJECT = re.compile(r"(?:the|an?|this|it|he|she|they|you|we|if|for|in|after|when)\b", re.IGNORECASE)
_PAIRS = [
    pair.split("/")
    for pair in """left/right upper/lower anterior/posterior superior/inferior medial/lateral proximal/distal
    increase/decrease increased/decreased increases/decreases increasing/decreasing high/low larger/smaller
    positive/negative benign/malignant acute/chronic unilateral/bilateral before/after above/below start/stop
    improved/worsened systolic/diastolic hypertension/hypotension hyperthyroidism/hypothyroidism
    hyperkalemia/hypokalemia hyperglycemia/hypoglycemia hyperdense/hypodense hyperintense/hypointense""".split()  # noqa: SIM905
]
_OPPOSITES = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
_SIDE = re.compile(rf"\b(?:{'|'.join(_OPPOSITES)})\b(?! away| now| dos)", re.IGNORECASE)
_NUMBER = r"(?<![\w.,/])(?<!\w-)(?:\d{1,3}(?:,\d{3})+|\d{1,12})(?:\.\d{1,12})?(?![.,]?\d)"
_UNITS = {
    **{"kg": ("g", 1000), "g": ("mg", 1000), "mg": ("mcg", 1000), "mcg": ("mg", "0.001"), "µg": ("mg", "0.001")},
    **{"m": ("cm", 100), "cm": ("mm", 10), "mm": ("cm", "0.1"), "l": ("mL", 1000), "ml": ("L", "0.001")},
    **{"mmol": ("µmol", 1000), "minute": ("seconds", 60), "hour": ("minutes", 60), "day": ("hours", 24)},
    **{"week": ("days", 7), "year": ("months", 12)},
}
"""Each unit has another of its dimension, and how many of that one it is."""
_QUANTITY = re.compile(rf"({_NUMBER}) ?({'|'.join(_UNITS)})s?\b(?![\^²³]| ?Hg)", re.IGNORECASE)


def denied_name(name: str) -> str | None:
    """Return "Not pneumonia" for "Pneumonia". A name that is itself a denial gives None."""
    if not re.search("[A-Za-z0-9]", name) or _NEGATION.search(f"{name} ") or _OTHER_NEGATION.match(name):
        return None
    return f"Not {_uncapitalised(name)}"


def denied_sentence(text: str) -> str | None:
    """Return the text with each sentence denied, or affirmed if it was a denial."""
    sentences = [each for each in _SENTENCE_END.split(text) if re.search("[A-Za-z]{2}", each)]
    return " ".join(_denied(each.strip()) for each in sentences) or None


def _denied(sentence: str) -> str:
    if _NEGATION.search(sentence):
        affirmed = _NEGATION.sub("", sentence)
        return affirmed[:1].upper() + affirmed[1:]
    rest = _uncapitalised(sentence)
    if advises := re.search(r"\bI (?:would )?(?:\w+ly )?(?=recommend|suggest|advise)", sentence):
        return f"{sentence[: advises.start()]}I do not {sentence[advises.end() :]}"
    if rest.startswith("please "):
        return f"Please do not {rest.removeprefix('please ')}"
    if re.match(r"[a-z]+s (?:the|that|an?) ", rest):  # A criterion has no subject: "Advises the user to rest."
        return f"Never {rest}"
    if _IMPERATIVE.match(sentence) or rest.startswith("avoid "):
        return f"Do not {rest}"
    if _OTHER_NEGATION.search(sentence):
        return f"It is not true that {rest}"
    if _AUXILIARY.search(sentence):
        return _AUXILIARY.sub(r"\g<0> not", sentence, count=1)
    return f"It is not true that {rest}" if _SUBJECT.match(sentence) else f"No {rest}"


def _uncapitalised(text: str) -> str:
    return text[:1].lower() + text[1:] if text[1:2].islower() or text.startswith("A ") else text


def other_side(text: str) -> str | None:
    """Return the text with each side or direction swapped: left for right, increase for decrease, and so on."""

    def opposite(found: re.Match[str]) -> str:
        word = _OPPOSITES[found[0].casefold()]
        return word.upper() if found[0].isupper() else word.title() if found[0].istitle() else word

    swapped = _SIDE.sub(opposite, text)
    # "Left and right" means the same when it is swapped.
    return swapped if sorted(_SIDE.findall(swapped.lower())) != sorted(_SIDE.findall(text.lower())) else None


def other_number(text: str) -> str | None:
    """Return the text with its first number changed by more than any rounding: 1 to 2, 5 to 10, and 0 to 3."""
    if not (found := re.search(rf"{_NUMBER}(?![.)] [A-Z])", text)):  # Not that of an item in a list.
        return None
    return f"{text[: found.start()]}{_value(found[0]) * 2 or Decimal(3):f}{text[found.end() :]}"


def other_unit(text: str) -> str | None:
    """Return the text with its first unit changed and its number kept: "5 mg" for "5 g"."""
    return _requantified(text, convert=False)


def converted_unit(text: str) -> str | None:
    """Return the text with its first quantity in another unit, which keeps its meaning: "5000 mg" for "5 g"."""
    return _requantified(text, convert=True)


def _requantified(text: str, convert: bool) -> str | None:
    found = _QUANTITY.search(text)
    if not found or not (value := _value(found[1])):
        return None
    if convert and re.search(r"\d", text[: found.start()]):  # In "2 to 3 cm" the unit is the earlier number's too.
        return None
    unit, factor = _UNITS[found[2].lower()]
    number = f"{(value * Decimal(str(factor))).normalize():f}" if convert else found[1]
    return f"{text[: found.start()]}{number} {unit}{text[found.end() :]}"


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def reordered(text: str) -> str | None:
    """Return a list of short names from its end, which keeps its meaning: "spleen and liver" for "liver, spleen"."""
    *earlier, last = names = re.split(r",? and |, ", text.strip(" ."))
    is_list = earlier and all(re.fullmatch(r"[A-Za-z]+(?: [A-Za-z]+)?", each) for each in names)
    # In "left and right lung" or "no mass, effusion", a word of one name belongs to the others too.
    if not is_list or len({each.count(" ") for each in names}) > 1 or _NEGATION.search(text):
        return None
    return ", ".join([last, *earlier[:0:-1]]) + f" and {earlier[0]}"


def most_alike(answer: str, candidates: Iterable[str], *, all_wrong: bool = False) -> str | None:
    """Return the candidate that is spelt most like the answer, and is another answer.

    One whose words hold all the answer's, or are all among them, may be right, as "Acute gout" is for "Gout". It is
    passed over, unless the candidates are known to be `all_wrong`, as a question's other options are.
    """
    from rapidfuzz import fuzz, process, utils

    others = sorted(set(candidates) - {answer})
    ranked = process.extract(answer, others, scorer=fuzz.token_sort_ratio, processor=utils.default_process, limit=None)
    return next((each for each, *_ in ranked if all_wrong or not _may_be_same(answer, each)), None)


def _may_be_same(one: str, other: str) -> bool:
    fewer, more = sorted((_words(one), _words(other)), key=len)
    return set(fewer) <= set(more) or "".join(fewer) == "".join(more)


def _words(text: str) -> list[str]:
    words = re.findall(r"\w+(?:[+-](?!\w))?", re.sub(r"['\u2019]s\b", "", text.casefold()))
    stems = (word.removesuffix("s") if len(word) > 3 else word for word in words)
    return [word for word in dict.fromkeys(stems) if word not in ("the", "an", "of", "in")]
