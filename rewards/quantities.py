"""Find the quantities in a text, with their units, bounds and precision, and decide whether two are equal.

pint converts between units. It is given only the spellings listed here, since it would read "a" as a year.
"""

import math
import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from rewards.words import with_plain_dashes

_PREFIXES = {"kilo": "k", "deci": "d", "centi": "c", "milli": "m", "micro": "μ u mc", "nano": "n", "pico": "p"}
_PREFIXES |= {"femto": "f", "": ""}
# Each of pint's names has its symbols, and its words. Both take prefixes.
_METRIC = {
    "gram": ("g gm", "gram gramme"),
    "liter": ("l", "liter litre"),
    "meter": ("m", "meter metre"),
    "second": ("s sec", "second"),
    "mole": ("mol", "mole"),
    "equivalent": ("eq", "equivalent"),
    "osmole": ("osm osmol", "osmole"),
    "activity": ("iu u", "unit"),
    "pascal": ("pa", "pascal"),
    "gray": ("gy", "gray"),
    "sievert": ("sv", "sievert"),
    "becquerel": ("bq", "becquerel"),
    "hertz": ("hz", "hertz"),
    "volt": ("v", "volt"),
    "joule": ("j", "joule"),
    "calorie": ("cal", "calorie"),
}
_OTHER = {
    "milliliter": "cc mls 毫升",
    "milligram": "mgs 毫克",
    "gram": "克",
    "kilogram": "kgs kilo 千克 公斤",
    "centimeter": "cms 厘米",
    "millimeter": "毫米",
    "micrometer": "micron",
    "activity": "internationalunit",
    "mmHg": "mmhg torr",
    "cmH2O": "cmh2o",
    "percent": "% percent",
    "degC": "°c ℃ degreec degreesc celsius degreecelsius degreescelsius",
    "degF": "°f ℉ degreef degreesf fahrenheit degreefahrenheit degreesfahrenheit",
    "1/minute": "bpm",
    "minute": "min minute 分钟",
    "hour": "h hr hrs hour 小时",
    "day": "day 天",
    "week": "wk wks week 周",
    "month": "mo mos month",
    "year": "yr yrs year",
    "pound": "lb lbs pound",
    "ounce": "oz ounce",
    "inch": "inch inches",
    "foot": "ft foot feet",
    "1": "° degree cell beat breath time copies",  # What is counted, as in cells/µL, is no unit.
}
_UNITS = {
    start + end: prefix + name
    for prefix, short in _PREFIXES.items()
    for name, (symbols, words) in _METRIC.items()
    for starts, ends in ((short.split(" "), symbols), ([prefix], words))
    for start in starts
    for end in ends.split()
    if start + end not in ("pm", "us", "fu")
} | {spelling: name for name, spellings in _OTHER.items() for spelling in spellings.split()}
_CASED_UNITS = {f"{short}M": f"{prefix}molar" for short, prefix in (("m", "milli"), ("μ", "micro"), ("n", "nano"))}
_CASED_UNITS |= {"M": "molar", "MBq": "megabecquerel", "MHz": "megahertz", "C": "degC", "F": "degF", "d": "day"}

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())}
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)} | {"once": 1, "twice": 2}
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_BOUNDS = {
    "≥": r"≥|>=|at least|not? (?:less|fewer) than",
    "≤": r"≤|<=|at most|up to|not? (?:more|greater) than",
    ">": r">|(?:more|greater|larger|bigger|higher|longer|older) than|over|above|exceed(?:s|ing)?|大于|超过",
    "<": r"<|(?:less|fewer|smaller|lower|shorter|younger) than|under|below|小于",
}
_BOUND = "|".join(rf"(?P<bound{place}>{spellings})" for place, spellings in enumerate(_BOUNDS.values()))
_EXPONENT = r"(?:\^|\*\*)[{(]?[+-]?\d{1,2}(?!\d)[})]?|⁻?[⁰¹²³⁴-⁹]{1,2}"
_NUMBER = re.compile(
    rf"""(?:(?:(?<![a-z])|(?![a-z]))(?:{_BOUND.replace(" ", "[ ]")})[ ]?)?
    (?<![a-z\d_^])(?<![a-z]-)(?<!\d\.)(?<!\bper[ ])
    (?: 10(?P<power>{_EXPONENT})
      | (?P<digits>-?(?:[1-9]\d{{0,2}}(?:,\d{{3}}(?!\d))++|\d++|(?=\.\d))(?:\.\d++)?+(?:e[+-]?\d{{1,3}})?+)
        (?:[ ]?[x*·][ ]?10(?P<scale>{_EXPONENT}))?
      | (?P<word>{"|".join(_WORDS)})(?:(?<=ty)[ -](?P<ones>{"|".join(_SMALL.split()[1:10])}))?\b
    )(?:[ ]?(?P<large>{"|".join(_POWERS)}))?""",
    re.IGNORECASE | re.VERBOSE,
)
_UNIT = re.compile(
    r"(?P<per> ?/ ?| per |(?:(?<=times)|(?<=once)|(?<=twice)) (?:an?|each|every) )?[ -]?"
    r"(?(per)(?:(?P<amount>[1-9]\d{0,5}(?:\.\d{1,3})?) ?)?)"
    r"(?P<name>mm ?hg|cm ?h2o|(?:° ?|degrees? )(?:celsius|fahrenheit|[cf])\b|international units?|[%°℃℉]|[a-zμ]++"
    rf"|{'|'.join(sorted((each for each in _UNITS if each >= '一'), key=len, reverse=True))})"
    r"(?:\^?\{?(?P<power>[23²³])\}?)?(?![a-z\d])",
    re.IGNORECASE,
)
_BRACKETED = re.compile(r" ?[(\[](?:in )?([^()\[\]]{1,30})[)\]]")
_HOW_OFTEN = re.compile(r"(?:(?<=times)|(?<=once)|(?<=twice)) (?:(daily)|weekly)\b", re.IGNORECASE)
_OR_BEYOND = re.compile(r" or (?:(more|greater|higher|above|older|longer)|less|fewer|lower|below)\b", re.IGNORECASE)
_COUNTED = re.compile(r" (?!(?:is|as|because|since|in|for|here|degrees?)\b)[^\W\d]")
_PART_OF_A_NAME = re.compile(r"(?!pts?\b|points?\b)[A-Za-wyz]|x(?![ \d])|-[A-Z]")
_SHARES_A_UNIT = re.compile(r" ?(?:[-/x*]|to|by|and|or) ?")
_PLAIN_SIGNS = str.maketrans("µº\u00d7\u00a0\u2009\u202f\uff1c\uff1e\uff05", "μ°*   <>%")
_PLAIN_DIGITS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-", "^*{}()")


@dataclass(frozen=True)
class Quantity:
    """A number as a text gives it, such as "more than 0.5 g"."""

    value: float
    unit: str = ""
    """The unit as pint spells it, or nothing."""
    bound: str = ""
    """One of <, ≤, ≥ and >, or nothing."""
    digits: str = field(default="", compare=False)
    """The number as written, which shows its precision."""
    scale: float = field(default=1.0, compare=False)
    """The power of ten of a unit such as x10^9/L. `value` includes it."""
    counts: bool = field(default=False, compare=False)
    """Whether a word that is no unit comes next, as in "5 tablets"."""
    span: tuple[int, int] = field(default=(0, 0), compare=False)
    """Where the quantity stands in its text."""

    def __str__(self) -> str:
        return f"{self.bound}{self.value} {self.unit}".strip()

    def value_in(self, unit: str) -> float | None:
        """Return the value in another unit, or None if that measures something else or only one of them is a unit."""
        if self.unit == unit or not (self.unit and unit):
            return self.value if self.unit == unit else None
        import pint

        try:
            own, other = _parsed(self.unit), _parsed(unit)
            value = _registry().Quantity(self.value * own.m, own.u).m_as(other.u) / other.m
            return float(f"{value:.12g}")  # Without the noise of the conversion, which could cross a limit.
        except pint.PintError:
            return None

    def equals(self, reference: "Quantity") -> bool:
        """Return whether this is the reference, to the last digit that the reference has: 22.86 is 22.9.

        Zeros count as digits, so 1001 is not 1000. A reference of one digit is taken for a count or a dose, so 4.4 is
        not 4, and 540 mg is not 0.5 g. But 0.33 is 0.3.
        """
        if self.bound != reference.bound or (value := self.value_in(reference.unit)) is None:
            return False
        if math.isclose(value, reference.value, rel_tol=1e-9):
            return True
        written = Decimal(reference.digits or 0)
        _, digits, exponent = written.as_tuple()
        if len(digits) == 1 and (int(exponent) >= 0 or self.unit != reference.unit):
            return False
        step = 10.0 ** int(exponent) * (reference.value / float(written) if float(written) else 1)
        return step > 0 and -0.5 <= round((value - reference.value) / math.copysign(step, reference.value), 6) < 0.5


@cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry()
    for name in ("equivalent", "osmole", "activity"):  # How many moles these are depends on the substance.
        registry.define(f"{name} = [medical_{name}]")
    return registry


@lru_cache(maxsize=1024)
def _parsed(unit: str) -> Any:
    return _registry().Quantity(unit)


def _unit_at(text: str, end: int) -> tuple[str, int]:
    """Return the unit that begins at a place in a text, and where it ends."""
    if (aside := _BRACKETED.match(text, end)) and (inner := _unit_at(aside[1], 0))[1] == len(aside[1]):
        return inner[0], aside.end()
    unit = ""
    for _ in range(4):
        if not (found := _UNIT.match(text, end)) or (not found["per"] if unit else found["amount"]):
            break
        spelt = found["name"].replace(" ", "")
        word = spelt.lower()
        name = _CASED_UNITS.get(spelt) or _UNITS.get(word) or (len(word) > 3 and _UNITS.get(word.removesuffix("s")))
        if not name:
            break
        name += f"**{found['power'].translate(_PLAIN_DIGITS)}" if found["power"] else ""
        if not found["per"]:
            unit = name
        elif found["amount"] != "1.73":  # A filtration rate is the same with its standard body surface or without.
            unit = f"{unit or 1}/({found['amount']}*{name})" if found["amount"] else f"{unit or 1}/{name}"
        end = found.end()
    if often := _HOW_OFTEN.match(text, end):
        return "1/day" if often[1] else "1/week", often.end()
    return "" if unit == "1" else unit, end


def _quantity(found: re.Match[str], text: str) -> Quantity | None:
    unit, end = _unit_at(text, found.end())
    word = (found["word"] or "").casefold()
    if end == found.end() and _PART_OF_A_NAME.match(text, end):
        return None
    if word in ("one", "once", "twice") and not (unit or found["large"]) and text.strip(" .").casefold() != "one":
        return None
    digits = (found["digits"] or "1").replace(",", "")
    if word:
        digits = str(_WORDS.get(word, 0) + _WORDS.get((found["ones"] or "").casefold(), 0))
    power = int((found["power"] or found["scale"] or "0").translate(_PLAIN_DIGITS))
    value = float(Decimal(digits).scaleb(power + _POWERS.get((found["large"] or "").casefold(), 0)))
    bound = next((sign for place, sign in enumerate(_BOUNDS) if found[f"bound{place}"]), "")
    if beyond := _OR_BEYOND.match(text, end):
        bound, end = "≥" if beyond[1] else "≤", beyond.end()
    scale = 10.0**power if found["scale"] and unit.startswith("1/") else 1.0
    counts = not unit and bool(_COUNTED.match(text, found.end()))
    return Quantity(value, unit, bound, digits, scale, counts, (found.start(), end)) if math.isfinite(value) else None


def quantities(text: str) -> list[Quantity]:
    """Return every quantity in a text, in order. Digits within a name, as in CURB-65, B12 or 5th, are none.

    A range, a ratio or a size gives each of its numbers, with the unit at its end. "Twice a day" is 2 per day.
    """
    text = with_plain_dashes(text).translate(_PLAIN_SIGNS)
    text = re.sub(r"(?<=\d)x(?=\d)", "*", text)
    found: list[Quantity] = []
    position = 0
    while number := _NUMBER.search(text, position):
        position = number.end()
        if each := _quantity(number, text):
            found.append(each)
            position = each.span[1]
    for place in reversed(range(len(found) - 1)):
        first, second = found[place : place + 2]
        if not first.unit and _SHARES_A_UNIT.fullmatch(text, first.span[1], second.span[0]):
            found[place] = replace(first, unit=second.unit)
    return found
