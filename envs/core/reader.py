"""Read the answer in a model's reply, however it is wrapped. No part of a reply is run as code.

A task says what it wants: a value (`read_answer`), labelled fields (`read_fields`), or one of several options (see
`choices`). A reply that gives several answers has none, nor has one that goes on to withdraw its
answer. One that the token limit cut counts only for an answer that it had finished, since "12" may have been "125".
"""

import json
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import TypeVar, overload

from envs.core.chat import Reply, finished_text
from envs.core.tags import without_markdown
from rewards.answers import WITHDRAWAL, denies, normalize, second_thoughts, without_explanation
from rewards.quantities import quantities

_Value = TypeVar("_Value", bound=Hashable)
NEAR = 200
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
IS = r"(?:(?<=[Ii]t)['’]s\b|\b(?:is|are|be|ist|lautet|es|est|é|è|это)\b|是|为|為|选|は|은|는)"
_ANSWER_WORD = (
    r"(?:\b(?:answer|(?:correct|best) (?:option|choice)|antwort|ответ"
    r"|(?:respuesta|réponse|resposta|risposta)(?: corre\w+| final\w?)?)|答案|答え|正解|回答|정답)"
)
ANNOUNCEMENT = re.compile(
    rf"(?<!wrong )(?<!incorrect )(?P<final>\bfinal )?{_ANSWER_WORD}"
    rf"(?:(?: (?:here|would|should|must|to (?:this|the) question)){{0,2}} ?{IS}:?| ?[:：=]| [-\u2013\u2014](?= )"
    r"|(?<=final answer)(?= ?\n))",
    re.IGNORECASE,
)
CONCLUDES = re.compile(
    r"\b(?:therefore|thus|hence|so|overall|conclusion|summary|finally|given|based on|among)\b|因此|所以|综上",
    re.IGNORECASE,
)
REVISES = re.compile(r"\b(?:however|but|actually|wait|at first|initially|on reflection)\b", re.IGNORECASE)
TAKES_BACK = re.compile(r"\b(?:wait|actually)\b[^.\n]{0,40}\Z", re.IGNORECASE)
_LEAD_IN = re.compile(
    r"\A(?:(?:based on|given|looking at|from|in (?:this|conclusion|summary))\b[^,.\n]{0,80},|therefore,?|thus,?|so,) ",
    re.IGNORECASE,
)
SENTENCE_END = re.compile(r"\n|[。！？]|(?<![A-Z])[.!?](?= [^a-z\d])|[.!?](?= [A-Z])")
_EMPHASIZED = re.compile(r"(?<=[\w:,] )\*\*([^*\n]{1,200})\*\*(?:[.!]|$)", re.MULTILINE)
_AFTER_LAST_IS = re.compile(rf"(.*(?:{IS}|[:：=≈]))(.+)")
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


def boxed_answers(text: str) -> list[tuple[str, str]]:
    """Return what each box holds, and the text after it, up to the next."""
    found = list(_BOX.finditer(text))
    return [
        (plain(box[1] or box[2] or ""), plain(f".{text[box.end() : following and following.start()]}")[1:])
        for box, following in zip_longest(found, found[1:])
        if not is_denied(box)
    ]


def _with_unit(boxed: str, rest: str) -> str:
    """Return a boxed number with the unit that stands outside its box."""
    said = boxed + rest[:NEAR]
    return said[: max([len(boxed), *(each.span[1] for each in quantities(said) if each.span[0] < len(boxed))])]


def is_denied(found: re.Match[str]) -> bool:
    return denies(found.string[max(0, found.start() - NEAR) : found.start()])


def announced(text: str) -> list[str]:
    """Return what follows each "the answer is", up to the next. A final answer replaces the others."""
    found = list(ANNOUNCEMENT.finditer(text))
    said = [
        (each["final"], rest)
        for each, following in zip_longest(found, found[1:])
        if (rest := text[each.end() : following and following.start()].strip()) and not is_denied(each)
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
            yield from [value] * (not denies(before) and not _OR.search(SENTENCE_END.split(before)[-1]))
    opening, last = without_explanation(whole), SENTENCE_END.split(whole)[-1].strip()
    is_bare = len(opening.split()) <= _FEW_WORDS and not re.search(rf"{IS}|\bI\b|!|^\d$", opening)
    if not any_words or is_bare or last == whole:
        yield whole
    reasoning, _, paragraph = whole.rpartition("\n\n")
    concludes = reasoning.rstrip().endswith((".", ":")) and len(reasoning.split()) > 3
    if concludes and not (any_words and len(paragraph.split()) > 2):
        yield paragraph
    if is_bare or (whole.startswith(f"{opening}\n") and opening.isdigit()):
        yield opening
    last = _LEAD_IN.sub("", ending := last[-NEAR:])
    if not _OR.search(last) and (not any_words or CONCLUDES.match(ending)):
        yield from [last] * bool(CONCLUDES.search(ending))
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
                for each in {line for passage in second_thoughts(rest) for line in SENTENCE_END.split(passage)} - {""}:
                    rivals.extend(parse(part.strip()) for part in {each, re.split(IS, each)[-1]})
                return None if WITHDRAWAL.search(rest) else value
        words = re.finditer(r"\S+", within[:NEAR].partition("\n")[0])  # As in a further "The answer is 6 or 7".
        rivals.extend(parse(word[0]) for word in words if not is_denied(word))
        return None

    unfinished = reply.cut and not tagged_answers(reply)
    values: list[Hashable | None] = []
    rivals: list[Hashable | None] = []  # They are no answer, but any that differs from the answer undoes it.
    for text in answer_texts(reply):
        if boxed := boxed_answers(reply.text if unfinished else text):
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
        denied = mark.lastgroup != "tag" and is_denied(mark)
        if (name := _label(mark, labels)) and value.strip() and not denied:
            fields[name].append(value.strip())
    return fields


def _label(mark: re.Match[str], labels: Mapping[str, str]) -> str | None:
    spelt = mark[mark.lastgroup] if mark.lastgroup else ""
    return next((name for name, pattern in labels.items() if re.fullmatch(pattern, spelt, re.IGNORECASE)), None)
