"""Read the answer in a model's reply, however it is wrapped. No part of a reply is run as code.

A task says what it wants: a value (`read_answer`), an option (`read_choice`), a name from a list (`read_name`), or
labelled fields (`read_fields`). A reply that gives several answers has none, nor has one that goes on to withdraw its
answer. One that the token limit cut counts only for an answer that it had finished, since "12" may have been "125".
"""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import zip_longest
from string import ascii_uppercase
from typing import TypeVar, overload

from envs.core.chat import Reply, finished_text
from envs.core.tags import without_markdown
from rewards.answers import DENIAL, WITHDRAWAL, denies, normalize, only, second_thoughts, without_explanation
from rewards.quantities import quantities

_Value = TypeVar("_Value", bound=Hashable)
_NEAR = 200
"""How many characters on each side of an answer are looked at. The limit keeps reading linear in the reply's length."""

_FENCE = re.compile(r"```++(?:[\w+-]{1,12}[ \t]*(?=\n))?")
_BLOCK = re.compile(r"<answer>((?:(?!</?answer>).)*+)(</answer>|\Z)", re.DOTALL | re.IGNORECASE)
_BOX = re.compile(
    r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
    r"|<\|begin_of_box\|>((?:(?!<\|).)*+)<\|end_of_box\|>",
    re.DOTALL,
)
_SIGNS = {"times": "x", "cdot": "x", "mu": "μ", "circ": "°", "approx": "≈", "gt": ">", "lt": "<", "pm": "±", "ne": "≠"}
_SIGNS |= {"ge": "≥", "geq": "≥", "le": "≤", "leq": "≤", "neq": "≠", "（": "(", "）": ")"}
_MARKUP = re.compile(
    rf"(?:\^\{{?)?\\({'|'.join(_SIGNS)})(?![a-z])(?:(?<=mu) )?|([（）])"
    r"|\\(?:boxed|fbox|text\w*|math\w*|[,;!()\[\]])|[${}\r]|\\(?=[% ])|<\|\w{1,20}\|>|</?(?i:answer|b|strong)>"
)
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*+)\}\{([^{}]*+)\}")

# An announcement is a word for "answer" and then a colon or a word for "is".
_IS = r"(?:(?<=[Ii]t)['’]s\b|\b(?:is|are|be|ist|lautet|es|est|é|è|это)\b|是|为|為|选|は|은|는)"
_ANSWER_WORD = (
    r"(?:\b(?:answer|(?:correct|best) (?:option|choice)|antwort|ответ"
    r"|(?:respuesta|réponse|resposta|risposta)(?: corre\w+| final\w?)?)|答案|答え|正解|回答|정답)"
)
_ANNOUNCEMENT = re.compile(
    rf"(?<!wrong )(?<!incorrect )(?P<final>\bfinal )?{_ANSWER_WORD}"
    rf"(?:(?: (?:here|would|should|must|to (?:this|the) question)){{0,2}} ?{_IS}:?| ?[:：=]| [-\u2013\u2014](?= )"
    r"|(?<=final answer)(?= ?\n))",
    re.IGNORECASE,
)
_CONCLUDES = re.compile(
    r"\b(?:therefore|thus|hence|so|overall|conclusion|summary|finally|given|based on|among)\b|因此|所以|综上",
    re.IGNORECASE,
)
_REVISES = re.compile(r"\b(?:however|but|actually|wait|at first|initially|on reflection)\b", re.IGNORECASE)
_TAKES_BACK = re.compile(r"\b(?:wait|actually)\b[^.\n]{0,40}\Z", re.IGNORECASE)
_LEAD_IN = re.compile(
    r"\A(?:(?:based on|given|looking at|from|in (?:this|conclusion|summary))\b[^,.\n]{0,80},|therefore,?|thus,?|so,) ",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"\n|[。！？]|(?<![A-Z])[.!?](?= [^a-z\d])|[.!?](?= [A-Z])")
_EMPHASIZED = re.compile(r"(?<=[\w:,] )\*\*([^*\n]{1,200})\*\*(?:[.!]|$)", re.MULTILINE)
_AFTER_LAST_IS = re.compile(rf"(.*(?:{_IS}|[:：=≈]))(.+)")
_OR = re.compile(r"\bor\b", re.IGNORECASE)
_FEW_WORDS = 4
_LINE_OR_LIST = re.compile(r".*(?:\n[^\s:]+(?: [^\s:]+)?(?<![.!?])$)*", re.MULTILINE)
_VALUE_ALONE = re.compile(
    r"-?[\d.,/+-]*\d(?: ?[^\s\d.)]\S*| weeks?,?(?: and)? \d days?)?(?:\.?(?:\n|\Z)|(?<=.{4})\.(?= [A-Z]))"
)
_CLOSED_VERDICT = re.compile(r"(?:yes|no|maybe|true|false) ?[\n,.;:!\u2014]", re.IGNORECASE)


def tagged_answers(reply: Reply) -> list[str]:
    """Return the distinct texts in `<answer>` tags, outside the reasoning. Only a cut reply must close its tag."""
    blocks = (_FENCE.sub("", block).strip() for block, closed in _BLOCK.findall(reply.text) if closed or not reply.cut)
    return list(dict.fromkeys(each for each in blocks if each != "and"))  # The prompt's "<answer> and </answer>".


def answer_texts(reply: Reply) -> list[str]:
    """Return the tagged answers, or else all that the reply finished saying, without reasoning and code fences."""
    if (tagged := tagged_answers(reply)) or (reply.cut and "<answer>" in reply.text):
        return tagged
    return [_FENCE.sub("", finished_text(reply)).strip()]


def plain(text: str) -> str:
    """Return a text without Markdown and LaTeX. A JSON object becomes a line of `key: value` for each key."""
    text = _FENCE.sub("", text)
    if 0 <= (start := text.find("{")) < (end := text.rfind("}")):
        with suppress(ValueError, RecursionError):
            lines = (f"{key}: {value}".replace("_", " ") for key, value in json.loads(text[start : end + 1]).items())
            text = "\n".join([text[:start], *lines, text[end + 1 :]])
    text = _MARKUP.sub(lambda found: _SIGNS.get(found[1] or found[2], ""), _FRACTION.sub(r"\1/\2", text))
    return re.sub("[ \t]+", " ", without_markdown(text)).strip()


def _boxed(text: str) -> list[tuple[str, str]]:
    """Return what each box holds, and the text after it, up to the next."""
    found = list(_BOX.finditer(text))
    return [
        (plain(box[1] or box[2] or ""), plain(f".{text[box.end() : following and following.start()]}")[1:])
        for box, following in zip_longest(found, found[1:])
        if not _denied(box)
    ]


def _with_unit(boxed: str, rest: str) -> str:
    """Return a boxed number with the unit that stands outside its box."""
    said = boxed + rest[:_NEAR]
    return said[: max([len(boxed), *(each.span[1] for each in quantities(said) if each.span[0] < len(boxed))])]


def _denied(found: re.Match[str]) -> bool:
    return denies(found.string[max(0, found.start() - _NEAR) : found.start()])


def announced(text: str) -> list[str]:
    """Return what follows each "the answer is", up to the next. A final answer replaces the others."""
    found = list(_ANNOUNCEMENT.finditer(text))
    said = [
        (each["final"], rest)
        for each, following in zip_longest(found, found[1:])
        if (rest := text[each.end() : following and following.start()].strip()) and not _denied(each)
    ]
    return [rest for final, rest in said if final] or [rest for _, rest in said]


def _unannounced(text: str, any_words: bool) -> Iterator[str]:
    """Yield where an answer that is neither boxed nor announced may stand, the likeliest place first.

    If `any_words` could be the answer, prose must give way to its conclusion. A number shows itself.
    """
    whole = _LEAD_IN.sub("", plain(text))
    if len(stressed := set(_EMPHASIZED.findall(text))) == 1:
        before, _, after = whole.partition(value := plain(*stressed))
        if after in ("", ".") or not _OR.search(after[:9]):
            yield from [value] * (not denies(before) and not _OR.search(_SENTENCE_END.split(before)[-1]))
    opening, last = without_explanation(whole), _SENTENCE_END.split(whole)[-1].strip()
    is_bare = len(opening.split()) <= _FEW_WORDS and not re.search(rf"{_IS}|\bI\b|!|^\d$", opening)
    if not any_words or is_bare or last == whole:
        yield whole
    reasoning, _, paragraph = whole.rpartition("\n\n")
    concludes = reasoning.rstrip().endswith((".", ":")) and len(reasoning.split()) > 3
    if concludes and not (any_words and len(paragraph.split()) > 2):
        yield paragraph
    if is_bare or (whole.startswith(f"{opening}\n") and opening.isdigit()):
        yield opening
    last = _LEAD_IN.sub("", ending := last[-_NEAR:])
    if not _OR.search(last) and (not any_words or _CONCLUDES.match(ending)):
        yield from [last] * bool(_CONCLUDES.search(ending))
        # "It is 5. It is 6." gives two answers, and "She is 70 kg. The dose is 350 mg." one.
        if (stated := _AFTER_LAST_IS.match(last)) and not denies(stated[1]) and whole.count(stated[1]) == 1:
            yield stated[2].strip()
    yield whole


def _words(said: str) -> str | None:
    return said if normalize(said) else None


@overload
def read_answer(reply: Reply) -> str | None: ...
@overload
def read_answer(reply: Reply, parse: Callable[[str], _Value | None]) -> _Value | None: ...
def read_answer(reply: Reply, parse: Callable[[str], Hashable | None] = _words) -> Hashable | None:
    """Return a reply's one answer: in `<answer>`, in a box, after "the answer is", or else its text or conclusion.

    `parse` turns a text into a value, or into None if it holds none, as `rewards.answers.read_number` does.
    """

    def first_value(texts: Iterable[str], within: str) -> Hashable | None:
        for said in texts:
            if (value := parse(said)) is not None:
                rest = within[len(said) :] if within.startswith(said) else within.rpartition(said)[2]
                for each in {line for passage in second_thoughts(rest) for line in _SENTENCE_END.split(passage)} - {""}:
                    rivals.extend(parse(part.strip()) for part in {each, re.split(_IS, each)[-1]})
                return None if WITHDRAWAL.search(rest) else value
        words = re.finditer(r"\S+", within[:_NEAR].partition("\n")[0])  # As in a further "The answer is 6 or 7".
        rivals.extend(parse(word[0]) for word in words if not _denied(word))
        return None

    unfinished = reply.cut and not tagged_answers(reply)
    values: list[Hashable | None] = []
    rivals: list[Hashable | None] = []  # They are no answer, but any that differs from the answer undoes it.
    for text in answer_texts(reply):
        if boxed := _boxed(reply.text if unfinished else text):
            values += (first_value([_with_unit(said, rest), said], said + rest) for said, rest in boxed)
        elif passages := announced(plain(text)):
            lines = (_LINE_OR_LIST.findall(each)[0] for each in passages)
            values += map(first_value, ([line, without_explanation(line)] for line in lines), passages)
        elif not unfinished:
            values.append(first_value(_unannounced(text, any_words=parse is _words), plain(text)))
        # Other text of a cut reply may be reasoning, unless it opens with a bare value and then explains.
        elif opening := _CLOSED_VERDICT.match(plain(reply.text)) or _VALUE_ALONE.match(plain(text)):
            values.append(value if (value := parse(opening[0])) == read_answer(Reply(reply.raw), parse) else None)
    found = [value for value in values if value is not None]
    distinct = {normalize(each) if isinstance(each, str) else each for each in found + rivals if each is not None}
    return found[0] if found and len(distinct) == 1 else None


def read_fields(reply: Reply, labels: Mapping[str, str], in_prose: Collection[str] = ()) -> dict[str, list[str]]:
    """Return the texts under each label: after `Label:`, under a heading, in `<label>` tags, or at a key of JSON.

    `labels` maps each label to a pattern of its spellings. What comes before them all is under "". The labels
    `in_prose` also count in "the label is", unless the reply asks a question or labels anything in another way.
    """
    text = "\n\n".join(map(plain, answer_texts(reply)))
    spelt = "|".join(labels.values())
    marks = rf"<(?P<tag>{spelt})>|</(?:{spelt})>|\b(?P<worded>{spelt}) ?[:：]|^ ?(?P<heading>{spelt}) ?$"
    found = list(re.finditer(marks, text, re.IGNORECASE | re.MULTILINE))
    given = {_label(each, labels) for each in found}
    if given < set(in_prose) and not text.endswith(("?", "？")):
        missing = "|".join(labels[name] for name in in_prose if name not in given)
        marks += rf"|\b(?P<stated>{missing}) (?:here |would )?(?:is|be)\b:?"
        found = list(re.finditer(marks, text, re.IGNORECASE | re.MULTILINE))
    fields: dict[str, list[str]] = {name: [] for name in labels} | {
        "": [text[: found[0].start() if found else None].strip()]
    }
    for mark, following in zip_longest(found, found[1:]):
        value = text[mark.end() : following and following.start()]
        if following and following.lastgroup in ("worded", "stated"):
            # The next label's own first words, as in "My final diagnosis:", are no part of this one.
            value = re.sub(r"\n.{0,40}\Z" if following[0][0].isupper() else r"(?:\n|(?<=\.) )[^\n.]{0,40}\Z", "", value)
        denied = mark.lastgroup != "tag" and _denied(mark)
        if (name := _label(mark, labels)) and value.strip() and not denied:
            fields[name].append(value.strip())
    return fields


def _label(mark: re.Match[str], labels: Mapping[str, str]) -> str | None:
    spelt = mark[mark.lastgroup] if mark.lastgroup else ""
    return next((name for name, pattern in labels.items() if re.fullmatch(pattern, spelt, re.IGNORECASE)), None)


# To find the chosen option, each mention of one, by letter or by wording, is first replaced by a private character.
# What is said of it is then read in the same way whatever the options are.
_FIRST_MARK, _BY_LETTER = 0xE001, "\ue000"
_PRIVATE = re.compile("[\ue000-\uf8ff]")
_MARK = "[\ue001-\uf8ff]"
_MENTION = re.compile(f"{_BY_LETTER}?({_MARK})")
_APART = r"A-Za-z\d\u00c0-\u024f\u0370-\u052f"
_OPTION = r"(?i:option|choice|answer choice|letter)"
_FILLER = (
    r"(?:[ \n:\"'“(\[]|\b(?:the|an?|la|die|most|likely|probably|clearly|therefore|thus|indeed|option|choice|letter)\b)"
    "{0,24}+"
)
_LETTER = re.compile(
    rf"(?<![{_APART}])[(\[](?:{_OPTION} )?([A-Z])[)\]]|\b{_OPTION} ([A-Z])\b[.):]?(?<!\.$)"
    rf"|^ ?([A-Z])(?:[.):](?!\S)|(?=。| ?$| [-\u2013\u2014(]|, | (?:because|since|is)\b"
    r"|[ /&]{1,3}(?:or |and )?[A-Z]\b))"
    rf"|(?:(?i:{_IS}|[:：=]|\b(?:choose|pick|select|go with|answer -"
    rf"|so|therefore|thus|alternatively|(?<=\. )or)(?:,|(?= ))){_FILLER})"
    rf"(?:([B-HJ-Z])(?![{_APART}+/-]|\.[a-z]|\.? (?:cells?|waves?|lymph\w+)\b)|([A-Z])(?=[/-][A-Z]\b)"
    rf"|([AI])(?![{_APART}'’+-]| (?!(?:because|since|as|is|and|or|which)\b)[A-Za-z\d]))\)?",
    re.MULTILINE,
)
_BOLD_LETTER = re.compile(r"(?<=[a-z] )\*\*([A-Z])\*\*")
_JOINER = r"(?:[ ,;/&+|>、或和()\[\]]|\b(?:or|and|also|maybe|possibly|perhaps|both|versus|oder|und|ou|et|y|o)\b|vs\.?)"
_NEXT_LETTER = re.compile(rf"{_JOINER}{{1,12}}?([A-Z])(?![{_APART}'’-]| (?!and\b|or\b|are\b)[a-z]{{2}})")
_NEXT_MENTION = re.compile(rf"{_JOINER}{{0,12}}{_BY_LETTER}?({_MARK})")
_WRONG = r"(?:not|wrong|incorrect|unlikely|less|false|ruled out|excluded)\b"
_REJECTED = re.compile(
    rf"(?i)[ ,:)\u2013\u2014-]{{0,4}}(?:(?:this |which )?(?:is|are|has been) )?(?:{_WRONG}|no[.!]?(?:\n|\Z))"
)
_ALTERNATIVE = re.compile(
    rf"[^\n.]*?\b(?:or|and) (?:maybe |possibly |perhaps |also )?{_BY_LETTER}({_MARK})(?! (?:is|are) {_WRONG})"
    rf"|\n{_BY_LETTER}({_MARK})(?=\n.?{_MARK}|\Z)",
    re.IGNORECASE,
)
_ANY_MENTION = re.compile(rf"{_MARK}|(?<![\w-])(?:[B-HJ-Z]|[AI](?! (?!is\b)[a-z]))(?![\w'’-])")
_ANNOUNCES_IT = re.compile(rf"{_ANNOUNCEMENT.pattern}{_FILLER}\Z", re.IGNORECASE)
_LEADS_TO_IT = re.compile(
    rf"(?P<word>{_IS}|[:：=]|\b(?:(?:so|therefore|thus),(?= )|so|therefore|thus|choose|pick|select|say"
    r"|with|by|has|shows?|suggests?|represents?|indicates?|as"
    rf"|(?:points?|due) (?:to|towards?)|(?:diagnosis|case|suggestive|characteristic) of)(?!\w)){_FILLER}\Z",
    re.IGNORECASE,
)
_ENDS_A_NAME = re.compile(
    rf" ?(?:\Z|[^{_APART} ]|(?:because|since|as|which|given|based|due|in|here|for|is|are|lesion|mass|tumou?r)\b)",
    re.IGNORECASE,
)
_IS_THE_ONE = re.compile(
    r"\)?,? (?:\([^()]{0,80}\) )?(?:(?:is|are|seems|would be|appears to be) (?:the |my )?|fits )"
    r"(?:most|best|correct|right|answer|likeliest)\b",
    re.IGNORECASE,
)
_PREFERS = re.compile(r"\b(?:most|best|correct|closest|diagnosis|choose|pick|select)\b", re.IGNORECASE)
_NEXT_ITEM = re.compile(rf"[^\n]*+\s++(?:\d\d?\. )?{_BY_LETTER}?({_MARK})([^\n]*+)")
_ITEM = re.compile(rf"^ ?(?:\d\d?\. )?{_MENTION.pattern}", re.MULTILINE)
_LINE_START = re.compile(r"(?:\A|\n) ?(?:\d\d?\. )?[(\"'“]?(?:[Tt]he )?\Z")
_SUBJECT_START = re.compile(r"(?:^|[,:]|that|think) ?(?:the |an? )?$", re.IGNORECASE)
_ALONE = re.compile(r"[ .。)\]\"'”]*+(?:\n|\Z)")
_ENDS_A_SENTENCE = re.compile(r"\)?(?:\.? ?(?:\n|\Z)|\. )")
_IS_WRONG = re.compile(rf" (?:is|are) {_WRONG}")


class _Force(IntEnum):
    """How firmly a reply puts an option forward. Only the firmest claims count."""

    STATED = 0  # "It is C."
    PREFERRED = 1  # "C fits best."
    ANNOUNCED = 2  # "The answer is C."


@dataclass(frozen=True)
class _Claim:
    marks: frozenset[str]
    force: _Force
    settles: bool
    """Whether it replaces earlier claims of its force, as after "therefore"."""
    end: int
    opens: bool


def read_choice(reply: Reply, options: Sequence[str]) -> str | None:
    """Return the letter of the one option that a reply chooses: by its letter, by its wording, or by both."""
    place = _read_option(reply, tuple(options), ascii_uppercase[: len(options)])
    return None if place is None else ascii_uppercase[place]


def read_name(reply: Reply, names: Sequence[str]) -> str | None:
    """Return the one of these names that a reply chooses. A longer name that holds it is another name."""
    letters = "".join(names) if all(len(name) == 1 and name in ascii_uppercase for name in names) else ""
    place = _read_option(reply, tuple(names), letters)
    return None if place is None else names[place]


def option_worded(text: str, options: Sequence[str]) -> int | None:
    """Return the place of the option with this wording. Case and punctuation count only where options need them."""
    for key in (str, lambda each: each.casefold().strip(" `\"'."), normalize):
        if (wording := key(text)) and (worded := [option for option in options if key(option) == wording]):
            return options.index(worded[0]) if only(worded) else None
    return None


def _read_option(reply: Reply, options: tuple[str, ...], letters: str) -> int | None:
    def bare(text: str) -> int | None:
        letter = unicodedata.normalize("NFKC", text).strip("()[]\"'“”.:。").upper()
        if len(letter) == 1 and letter in letters:
            return letters.index(letter)
        return option_worded(text, options) if len(text) < 10 * _NEAR else None

    def chosen(text: str, finished: str | None = None) -> set[int]:
        if finished is None and (place := bare(text)) is not None:
            return {place}
        claims = list(_claims(masked := _masked(text, options, letters), letters))
        if finished is not None:  # Of unfinished prose, only an announcement or the opening is more than reasoning.
            end = len(_masked(finished, options, letters))
            claims = [each for each in claims if each.end <= end and (each.force == _Force.ANNOUNCED or each.opens)]
        if not claims:
            return {
                place for each in announced(text if finished is None else finished) if (place := bare(each)) is not None
            }
        force = max(each.force for each in claims)
        firmest = [each for each in claims if each.force == force]
        last = max((number for number, each in enumerate(firmest) if each.settles), default=0)
        later = [each for each in claims if each.end > firmest[-1].end and each.force and each.settles]
        marks = {mark for each in firmest[last:] + later for mark in each.marks}
        return {ord(mark) - _FIRST_MARK for mark in marks} | _rivals(masked[firmest[-1].end :], letters)

    unfinished = reply.cut and not tagged_answers(reply)
    places: set[int] = set()
    for text in answer_texts(reply):
        whole = reply.text if unfinished else text
        if boxed := _boxed(whole):
            for said, rest in boxed:
                places |= (own := chosen(said)) and own | _rivals(_masked(rest, options, letters), letters)
        else:
            marked, finished = (plain(_BOLD_LETTER.sub(r"(\1)", each)) for each in (whole, text))
            places |= chosen(marked, finished if unfinished else None)
    place = only(places)
    return place if place in range(len(options)) else None


def _rivals(rest: str, letters: str) -> set[int]:
    """Return the options that the masked text after a choice offers and does not reject, or -1 if it withdraws it."""
    mentions = (found for passage in second_thoughts(rest) for found in _ANY_MENTION.finditer(passage))
    offered = {each[0] for each in mentions if not (_denied(each) or _REJECTED.match(each.string, each.end()))}
    places = {letters.index(each) if each in letters else ord(each) - _FIRST_MARK for each in offered}
    return {-1} if WITHDRAWAL.search(rest) else {place for place in places if place >= 0}


@lru_cache(maxsize=1024)
def _wordings(options: tuple[str, ...], letters: str) -> tuple[re.Pattern[str], list[int]]:
    """Return a pattern with a group for each option's wording, the longest first, and the groups' options."""
    order = sorted(range(len(options)), key=lambda place: -len(options[place]))
    groups = []
    for place in order:
        words = re.split(r" |(?<=\w)-(?=\w)", wording := plain(options[place]).rstrip("."))
        spelt = "(?i:{})".format("[ -]?".join(map(re.escape, words))) if wording else "(?!)"
        capital = letters[place] if letters else "(?!)"
        lettered = rf"(?:{_OPTION} )?(?:\((?i:{capital})\)|(?i:{capital})[.):,]|{capital})[ :\u2013-]{{1,3}}{spelt}"
        groups.append(f"({lettered})|({spelt if len(wording) > 1 or wording.isdigit() else '(?!)'})")
    edges = rf"(?<![{_APART}])(?<!\w[-.])(?:{{}})(?![{_APART}+]|-(?!\s)|[.,]\d)"
    return re.compile(edges.replace("{}", "|".join(groups))), order


def _masked(text: str, options: tuple[str, ...], letters: str) -> str:
    """Return a text with a mark in place of each mention of an option."""
    pattern, order = _wordings(options, letters)

    def wording(found: re.Match[str]) -> str:
        rank, alone = divmod((found.lastindex or 0) - 1, 2)
        if alone and found[0] in options:  # Options may differ in case alone.
            return _mark(options.index(found[0]))
        return ("" if alone else _BY_LETTER) + _mark(order[rank])

    def letter(found: re.Match[str]) -> str:
        group = found.lastindex or 0
        lead = found[0][: found.start(group) - found.start()] if group > 3 else ""
        return lead + _BY_LETTER + _mark((letters + ascii_uppercase).index(found[group]))

    text = re.sub(r"(?<=[ :]\()[a-z](?=\))", lambda found: found[0].upper(), _PRIVATE.sub(" ", text))
    text = pattern.sub(wording, text)
    return _LETTER.sub(letter, text) if letters else text


def _mark(place: int) -> str:
    return chr(_FIRST_MARK + place)


def _claims(text: str, letters: str) -> Iterator[_Claim]:
    """Yield each place where a masked text puts options forward. A review of the options puts none forward."""
    end, reviews = 0, len(set(_ITEM.findall(text))) > 1
    while mention := _MENTION.search(text, end):
        marks, end = {mention[1]}, mention.end()
        while more := _NEXT_MENTION.match(text, end) or _NEXT_LETTER.match(text, end):
            mark = _mark(letters.index(more[1])) if more[1] in letters else more[1]
            if mark.isascii() or (mark not in marks and _IS_WRONG.match(text, more.end())):
                break
            marks, end = marks | {mark}, more.end()
        before, after = text[max(0, mention.start() - _NEAR) : mention.start()], text[end : end + _NEAR]
        opens = mention.start() < _NEAR and not _SENTENCE_END.search(before.rstrip(": \n"))
        closes = end + _NEAR > len(text) and not _SENTENCE_END.search(after)
        found = _force(before, after, mention[0], reviews, at_an_edge=opens or closes)
        if found is None or (found[0] < _Force.ANNOUNCED and letters and mention[1] >= _mark(len(letters))):
            continue
        if other := _listed(before, after, mention[1]) or _ALTERNATIVE.match(after):
            marks.add(next(filter(None, other.groups())))
        yield _Claim(frozenset(marks), *found, end, opens and bool(_ENDS_A_SENTENCE.match(after)))


def _heads_line(before: str) -> bool:
    return bool(_LINE_START.search(before))


def _listed(before: str, after: str, mark: str) -> re.Match[str] | None:
    """Return the next line if this mention and that line are items of a list of options."""
    item = _NEXT_ITEM.match(after) if _heads_line(before) else None
    explains = item and _ALONE.match(after) and DENIAL.search(item[2])  # "C. Pancreas", and then "A. Liver is wrong".
    return item if item and item[1] != mark and not explains else None


def _force(before: str, after: str, mention: str, reviews: bool, at_an_edge: bool) -> tuple[_Force, bool] | None:
    """Return how firmly the words around a mention put it forward, and whether that settles it. None is not at all."""
    lettered, heads_line, alone = mention[0] == _BY_LETTER, _heads_line(before), _ALONE.match(after)
    if not (lettered or _ENDS_A_NAME.match(after) or _IS_THE_ONE.match(after)):
        return None
    if (announcement := _ANNOUNCES_IT.search(before)) and not denies(before[: announcement.start()]):
        if _listed(before, after, mention[-1]):  # A review of the options may yet end in a conclusion.
            return _Force.PREFERRED, True
        return _Force.ANNOUNCED, bool((_REVISES if announcement["final"] else _TAKES_BACK).search(before))
    lead = _LEADS_TO_IT.search(before)
    sentence = _SENTENCE_END.split(before[: lead.end("word")] if lead else before)[-1]
    dismissed = denies(sentence.rstrip(":：")) or re.search(r"\b(?:eliminate|distractor)\b", sentence)
    if dismissed or _REJECTED.match(after) or re.match(r"[^.\n]*[?？]", after):
        return None
    settles = bool(_CONCLUDES.search(sentence) or _REVISES.search(sentence))
    is_item = heads_line and reviews and not alone
    if lead and _PREFERS.search(sentence):
        return _Force.PREFERRED, settles
    if _IS_THE_ONE.match(after) and (lettered or _SUBJECT_START.search(sentence)):
        return _Force.PREFERRED, settles
    if not before.strip(" (") and (alone or (lettered and not is_item)):
        return _Force.PREFERRED, False
    stands_out = lettered and at_an_edge and not _PRIVATE.search(before + after)  # "This leaves option C."
    if not heads_line and (stands_out or (lead and (lettered or at_an_edge))):
        return _Force.PREFERRED if _CONCLUDES.search(sentence) else _Force.STATED, settles
    follows_item = _ITEM.match(before.rstrip().rpartition("\n")[2])
    return (_Force.STATED, False) if heads_line and alone and not follows_item else None
