"""Read one short answer from a text (yes or no, a number, a date, a gestational age, a few words), and compare two.

Each reader returns None for a text that gives no answer or several, so that a list of guesses earns nothing.
"""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import TypeVar

import regex

from rewards.quantities import Quantity, quantities
from rewards.words import content_words, joined, name_tokens, with_plain_dashes

_Value = TypeVar("_Value", bound=Hashable)

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}
_OPENING_VERDICT = re.compile(r"(yes|no|maybe|true|false)\b(?!-\w| (?:idea|clue|answer|way|one|information|doubt)\b)")
_NO_SOMETHING = re.compile(r"no (?!(?:there|it|its|the|they|this|that|i|not|because|since|as)\b)(\w[^,.;:\n]*)")
_LATER_VERDICT = re.compile(
    r"\b(yes\b|(?:no|maybe|true|false)\b(?= ?(?:$|[^\w\s-]|(?:or|and|yes|no)\b)))", re.MULTILINE
)
_AS_YES_NO = {"true": "yes", "false": "no"}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH, _DAY = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?", r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_DATE = regex.compile(
    r"\b(?:(?P<month>\d{1,2})/(?P<day>\d{1,2})/(?P<year>\d{4})|(?P<year>\d{4})[-/](?P<month>\d\d)[-/](?P<day>\d\d)"
    rf"|{_MONTH} {_DAY},? (?P<year>\d{{4}})|{_DAY} {_MONTH},? (?P<year>\d{{4}}))\b"
)
_WEEKS = regex.compile(
    r"(?<![\d.])(?P<weeks>\d{1,3})(?: ?w(?:eeks?|ks?)?(?![a-z])(?:\W{0,4}(?:and )?(?P<days>\d{1,3}) ?d(?:ays?)?\b)?"
    r"| ?[+,] ?(?P<days>[0-6])\b)"
)

DENIAL = re.compile(
    r"\b(?:no|not|never|neither|nor|none|cannot|unlikely|(?:less|least) likely|wrong|incorrect|rul(?:ed?|ing)[ -]out"
    r"|exclude[sd]?|except|(?:rather|other) than|instead of|anything but|nicht|keine?|pas|não|не)\b|n['’]t\b"
    r"|≠|!=|不是|并非|排除",
    re.IGNORECASE,
)
_IS_WRONG = (
    r"(?: is| was| (?:has|have|had|can|would) be(?:en)?|['’]s)(?: \w+ly| very)?"
    r"(?: (?:wrong|incorrect|unlikely(?! to)|ruled out|excluded)|(?: not|n['’]t) (?:right|correct|it|the answer))\b"
)
WITHDRAWAL = re.compile(
    rf"(?:^(?:,? \(?which)?|\b(?:but|however|wait|actually),? (?:no, )?th(?:at|is)|\b(?:my|that) answer){_IS_WRONG}"
    r"|\bbut (?:\w+ly|maybe|perhaps) not(?! ?\w)|\b(?:scratch that|I take (?:that|it) back|I was wrong)\b"
    r"|\b(?:cannot|can['’]t|unable to|impossible to) (?:tell|answer|say)(?: this| that| \w+ question)?(?! ?\w)",
    re.IGNORECASE,
)
"""In the text after an answer, the words that call that answer wrong, or that refuse to give one."""
_CLAUSE = re.compile(r"[\n,;:。，；：]|[.!?] |\b(?:and|so|(?<!anything )but)\b")
_CHANGES_A_NUMBER = re.compile(
    r"\b(?:half(?![- ]li)|quarter|double|dozen|squared|cubed)\b|[√½¼¾]|(?<![\d.])(?!10\D)\d++(?:[²³]|\^|\*\*)",
    re.IGNORECASE,
)
_EXPLANATION = re.compile(
    r"\n|。|(?:(?<=[^\W\d]{3})|(?<=[\d)])|(?<=[A-Z]{2})|(?<=\w [A-Z]))[.!] (?=[A-Z])|,? (?=(?:because|since)\b)"
    r"|, (?=(?:given|based on|as(?! (?:well|is|are|do|does)\b)|which)\b)"
)
_SECOND_THOUGHT = re.compile(
    r"(?P<revises>(?:^|[\n.,;!\u2014]) ?(?:(?:but|however|oh|hmm),? (?:it is |it['’]s )?)?"
    r"(?:wait(?! \w)|actually|no[,!]|correction(?! \w)|on (?:\w+ )?(?:reflection|thoughts?|review|inspection)"
    r"|sorry|I meant?|let me (?:reconsider|correct)|th(?:at|is) is (?:wrong|incorrect))(?!\w))"
    r"|(?:^ ?[,(]?|[\n.]) ?(?:or|and|also|maybe|possibly|perhaps)[\s.]|\b(?:alternatively\b|, otherwise\b)"
    r"|\b(?:also|instead|equally|as well|or it \w+) be\b|(?:^|[\n.,;])(?=[^\n.,;]{1,80} (?:is|are|seems?) "
    r"(?:equally|just as|also) (?:an? )?(?:possib|plausib|likely|correct|right|valid|abnormal|affected|involved))",
    re.IGNORECASE,
)
_PROSE = re.compile(r"(?:\S+ ){2}[^\n]*[.!?:]|[^\n]*[:：。]|(?:because|since|given|based on|as|which)\b")
_FRAME = re.compile(r" (?:is|are|was|shows?|demonstrates?|reveals?|(?:appears?|seems?) to be|would be) |['’]s |: ?")
_FRAMING_WORDS = content_words("answer image scan picture finding organ lesion abnormality think say believe correct")
_FRAMING_WORDS |= content_words("shown seen present visible located affected involved modality best final name site")
_FRAMING_WORDS |= content_words("assessment impression conclusion result location")
_OFFERED = re.compile(r"\b\w+(?=,| or\b)|\bor .*")
_LEADING = re.compile(r"(?:(?:most likely|likely|probably|located|seen|found|in|on|at|within|an?|the) )+(?=\w\w)")
_BETWEEN_ITEMS = re.compile(r"(?<!\d),|,(?!\d)|[;&、，；和]|\b(?:and|as well as)\b")
_PART_OF = re.compile(r" (?:of|in|on|within) (?:the |an? )?")
_SPELLINGS = (
    *((r"[ao]e(?=[a-z]{2}|a)", "e"), ("[\u0300-\u036f]", ""), (r"(?<=[a-z]{3})our", "or"), ("leuc", "leuk")),
    *((r"is(?=e[sd]?\b|ation)", "iz"), ("sulph", "sulf"), (r"\bgrey", "gray"), (r"\bdisc(?=s?\b)", "disk")),
    *((r"(?<=[tb])re(?=s?\b)", "er"), (r"\b(left|right)[ -]sided?\b", r"\1"), (r"\bboth(?: sides)?\b", "bilateral")),
    (r"\bthe |(?<=\w) (?:scan|plane|view|image|imaging|study|section|slice|projection|sequence)s?\b", ""),
)
_ROMAN = re.compile(r"\b(grade|stage|type|class) (i{1,3}|iv)\b", re.IGNORECASE | re.ASCII)
_ENDINGS = "/s /es y/ies a/ae us/i um/a on/a is/es ix/ices ex/ices x/ges en/ina f/ves oot/eet ooth/eeth"
_PLURALS = [pair.split("/") for pair in _ENDINGS.split()]
_LONGEST_NAME = 8


def _plain(text: str) -> str:
    return with_plain_dashes(text.casefold()).strip()


def only(values: Iterable[_Value]) -> _Value | None:
    """Return the value if there is exactly one, however often it is repeated."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def normalize(text: str) -> str:
    """Return a short answer's `name_key`, without a leading article and with small numbers as digits."""
    words = name_tokens(text)
    if len(words) > 1 and words[0] in ("a", "an", "the") and words[1].isalpha():
        del words[0]
    return "" if words == ["-"] else joined(_DIGITS.get(word, word) for word in words)


def read_yes_no(text: str, question: str = "") -> str | None:
    """Return `yes`, `no` or `maybe` if the text opens with it. The "no" of "Yes, there is no fluid" is no verdict.

    Given the question, "No fracture" answers only one about a fracture, and "No comment" answers none.
    """
    text = _plain(text).lstrip("\"'([")
    if not (first := _OPENING_VERDICT.match(text)) or WITHDRAWAL.search(text[first.end() :]):
        return None
    absent = _NO_SOMETHING.match(text)
    if question and absent and not content_words(absent[1]) & content_words(question) - _FRAMING_WORDS:
        return None
    return only(_AS_YES_NO.get(word, word) for word in (first[1], *_LATER_VERDICT.findall(text)))


def denies(text: str) -> bool:
    """Return whether the last clause of a text denies what comes next, as "I do not think that it is" does."""
    return bool(DENIAL.search(_CLAUSE.split(text)[-1]))


def second_thoughts(rest: str) -> Iterator[str]:
    """Yield the passages after an answer that may offer another: what follows "Wait", "Or" or "could also be"."""
    for found in _SECOND_THOUGHT.finditer(rest):
        passage = rest[found.end() : found.end() + 200].lstrip(" ,.:")
        yield passage if found["revises"] else re.split(r"\n|\. ", passage)[0]


def _is_denied(text: str, start: int, end: int) -> bool:
    """Return whether a text denies the value at this place, before it or just after it."""
    before, after = text[max(0, start - 200) : start], text[end : end + 200]
    return bool(denies(before) or WITHDRAWAL.search(after) or re.match(r" is(?:n['’]t| not)\b", after))


def read_quantity(text: str) -> Quantity | None:
    """Return the text's one quantity. It may be given twice, as in "500 mg (0.5 g)". A denied one is none."""
    found = [each for each in quantities(text) if not text.endswith("out of ", 0, each.span[0])]
    if not re.search(r"\bor\b", text):  # The "two" of "0.03, two-sided" is no second answer.
        found = [each for each in found if any(map(str.isnumeric, text[slice(*each.span)]))] or found
    if not 0 < len(found) <= 2 or _CHANGES_A_NUMBER.search(text):
        return None
    first, last = found[0], found[-1]
    if len(found) == 2 and not (last.equals(first) and re.search(r"[A-Za-z(=]", text[first.span[1] : last.span[0]])):
        return None
    before = text[: first.span[0]]
    if _is_denied(text, first.span[0], last.span[1]):
        return None
    return replace(first, value=-first.value) if before.lower().endswith(("minus ", "negative ")) else first


def read_number(text: str) -> float | None:
    """Return the text's number, whatever its unit. A range or a bound, such as <5, is no number."""
    return found.value if (found := read_quantity(text)) and not found.bound else None


def as_quantity(text: str) -> Quantity | None:
    """Return the quantity if the text is one and nothing more."""
    found = read_quantity(text)
    return found if found and not (text[: found.span[0]] + text[found.span[1] :]).strip(" .~≈") else None


def with_unit_of(said: Quantity, reference: Quantity) -> Quantity:
    """Give a bare number the reference's unit. If the reference has none, take the answer's away."""
    if not reference.unit:
        return replace(said, value=said.value / said.scale, unit="", scale=1.0)
    if not said.unit and not said.counts:
        # Of 5 x10^9/L, the number without its unit is 5, or 5 x10^9.
        scale = reference.scale if abs(said.value) < reference.scale**0.5 else 1.0
        return replace(said, value=said.value * scale, unit=reference.unit)
    return said


def read_date(text: str) -> date | None:
    """Return the text's date: month/day/year, year-month-day, or with the month's name."""
    try:
        return only(
            date(int(found["year"]), _month(found["month"]), int(found["day"]))
            for found in _DATE.finditer(_plain(text))
            if not _is_denied(found.string, *found.span())
        )
    except ValueError:
        return None


def _month(text: str) -> int:
    return _MONTHS.index(text) + 1 if text in _MONTHS else int(text)


def read_weeks(text: str) -> tuple[int, int] | None:
    """Return the weeks and days of a gestational age, written as 34 weeks and 3 days, 34w3d, 34+3 or (34, 3)."""
    if re.search(r"\d", _WEEKS.sub("", text := _plain(text))):
        return None
    stated = (found for found in _WEEKS.finditer(text) if not _is_denied(text, *found.span()))
    return only((int(found["weeks"]), int(found["days"] or 0)) for found in stated)


def without_explanation(text: str) -> str:
    """Return an answer without the prose that explains it. A list stays whole, and so does a second thought."""
    text = text.strip()
    for end in _EXPLANATION.finditer(text):
        answer = text[: end.start()]
        if _PROSE.match(text[end.end() : end.end() + 400].lstrip()):
            rest = text[end.start() :]
            *leads, _ = rest.lower().split(answer.lower().strip(" .") or "\n")  # What leads up to each repeat.
            if WITHDRAWAL.search(rest) or _SECOND_THOUGHT.search(rest) or any(denies(each[-10:]) for each in leads):
                break
            # A long first sentence may be the start of an answer of several.
            return answer.strip() if end[0] == "\n" or len(answer.split()) <= _LONGEST_NAME else text.split("\n\n")[0]
        if len(answer) > 400:
            break
    return text


def without_framing(text: str, question: str = "") -> str:
    """Return "liver" for "It is the liver". A frame has only empty words and the question's, but not its options."""
    text = without_explanation(text).rstrip(".!。")
    known = _FRAMING_WORDS | content_words(_OFFERED.sub("", question))

    def frames(words: str) -> bool:
        return content_words(words) <= known and not DENIAL.search(words) and not re.search(r"\bor\b", words)

    for found in reversed(list(islice(_FRAME.finditer(text), 3))):
        before, after = text[: found.start()], text[found.end() :]
        if frames(before):
            return after
        if frames(after) and found[0].startswith(" "):
            return before
    return text


def _items(text: str) -> list[list[str | Quantity]]:
    """Return the items of a list, each as its words in one spelling and its quantities. "A of B" becomes "B A"."""
    text = _ROMAN.sub(lambda found: f"{found[1]} {('i', 'ii', 'iii', 'iv').index(found[2].lower()) + 1}", text)
    items = []
    for item in filter(str.strip, _BETWEEN_ITEMS.split(text)):
        item = item.strip()
        item = item[lead.end() :] if (lead := _LEADING.match(item.lower())) else item
        item, start = " ".join(reversed(_PART_OF.split(item))), 0
        parts: list[str | Quantity] = []
        for each in quantities(item):
            parts += [*_words(item[start : each.span[0]]), each]
            start = each.span[1]
        items.append([*parts, *_words(item[start:])])
    return items


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKD", {"to": "-", "by": "x", "\u00d7": "x"}.get(text.strip(), text).casefold())
    for spelling, standard in _SPELLINGS:
        text = re.sub(spelling, standard, text)
    return name_tokens(re.sub(r"['’]s\b", "", text))


def _same_word(said: str | Quantity, wanted: str | Quantity) -> bool:
    if isinstance(said, Quantity) or isinstance(wanted, Quantity):
        return isinstance(said, Quantity) and isinstance(wanted, Quantity) and said.equals(wanted)
    return said == wanted or any(
        len(one) > 2 and one.endswith(singular) and many == one.removesuffix(singular) + plural
        for one, many in ((said, wanted), (wanted, said))
        for singular, plural in _PLURALS
    )


def _same_item(said: list[str | Quantity], wanted: list[str | Quantity]) -> bool:
    if len(said) == len(wanted) and all(map(_same_word, said, wanted)):
        return True
    worded = all(isinstance(each, str) for each in (*said, *wanted))
    return worded and _same_word(joined(map(str, said)), joined(map(str, wanted)))  # "X-rays" is "xray".


def _long_and_short(text: str) -> list[str]:
    """Return both names in "computed tomography (CT)" or "CT (computed tomography)", and none in any other text."""
    names = sorted((each.strip() for each in text.removesuffix(")").split("(")), key=len)
    initials = "".join(word[0] for word in name_tokens(names[-1]))
    return names if len(names) == 2 and names[0].casefold() == initials else []


def same_answer(stated: str, reference: str, question: str = "") -> bool:
    """Return whether a short answer means what the reference does.

    Case, articles, plurals, British spelling, the order of a list, units, a noun such as "scan" and a frame such as
    "it is" do not count. Any other word does, so a denial, another side, a list or an alternative is another answer.
    """
    # "3" is right for "3 lesions".
    if truth := as_quantity(re.sub(r" [a-z]+s$", "", reference) if stated.isdigit() else reference):
        said = read_quantity(stated) or read_quantity(without_explanation(stated))
        return said is not None and with_unit_of(said, truth).equals(truth)
    wanted = _items(reference.rstrip("."))
    core = without_framing(stated, question)
    for text in dict.fromkeys((stated, core, *_long_and_short(core))):
        amounts = quantities(text), quantities(reference)
        if normalize(text) == normalize(reference) and (amounts[0] == amounts[1] or not all(amounts)):
            return True
        items = _items(text.rstrip("."))
        if len(items) != len(wanted) or not any(items):
            continue
        if all(isinstance(part, Quantity) for item in wanted for part in item):  # Numbers alone have an order.
            return all(map(_same_item, items, wanted))
        fits = [[_same_item(item, each) for each in wanted] for item in items]
        if all(map(any, fits)) and all(map(any, zip(*fits, strict=True))):
            return True
    return False
