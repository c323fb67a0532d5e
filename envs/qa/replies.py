"""Find the one answer in a reply, in any of the ways that models write it. No part of a reply is run as code."""

import re
from collections.abc import Hashable, Sequence

from envs.core import Reply
from envs.core.tags import TAG, finished_text, tagged, without_markdown
from envs.qa.case import LETTERS, READERS, Question
from rewards.answers import normalize, only

_BLOCK = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_BOXED = re.compile(r"\\boxed ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}")
_LATEX = re.compile(r"\\(?:text\w*|math\w*|[,;!()\[\]])|[${}]|\\(?=[% ])")
_ANNOUNCED = re.compile(
    r"\b(final )?(?:answer|(?:correct|best) (?:option|choice))(?: is\b:?| ?[:：]|(?<=final answer)(?=\n))\s*+([^\n]*+)",
    re.IGNORECASE,
)
_ANNOUNCEMENT_AHEAD = re.compile(r"(?<=[.;]) (?=(?:the |my )?(?:final |correct )?answer\b)", re.IGNORECASE)
_LETTER_ALONE = re.compile(r"(?:option |choice )?[(\[\"'“]?([a-z])[)\]\"'”]?[.:]?", re.IGNORECASE)
_LETTER_AND_WORDING = re.compile(r"(?:option |choice )?\(?([a-z])\b[.):]?(.+)", re.IGNORECASE | re.DOTALL)
# "A" and "I" are words too, so a letter needs a mark after it.
_LETTER_FIRST = re.compile(
    r"(?i:option |choice )?(?:\(([A-Za-z])\)|([A-Z])(?:[.):,](?!\w)|(?= ?\n)| [-(\u2013\u2014]"
    r"| (?=(?:because|since|as|which|is (?:the )?correct)\b)))"
)
_ANOTHER_LETTER = re.compile(r"(?<!\w)([A-Z])(?:\)|[.:](?= \S))|(?:^|[,/&]|\b(?:or|and)\b) ?([A-Z])(?! ?[a-z]{3}|\w)")
_LETTER_ON_A_LINE = re.compile(r"^\(?([A-Z])(?:[.):]|$)", re.MULTILINE)
_MARKED_LETTER = re.compile(r"(?<!\w)([A-Z])[.):] ")
_CLOSED_VERDICT = re.compile(r"(?:yes|no|maybe|true|false) ?[\n,.;:!\u2014]", re.IGNORECASE)
_FIRST_SENTENCE = re.compile(r".{4,}?[.!](?= [A-Z])|.*")
_VALUE_ALONE = re.compile(r"-?[\d.,/+-]*\d(?: ?[^\s\d.)]\S*| weeks?,?(?: and)? \d days?)?\.?")


def write(answer: str, thought: str = "") -> str:
    return tagged(TAG.sub(" ", thought), answer) if thought else f"<answer>{answer}</answer>"


def stated_answers(reply: Reply) -> list[str]:
    """Return what a reply offers as its answer: in `<answer>`, in `\\boxed`, after "the answer is", or else all."""
    text = reply.text
    if reply.cut and not TAG.search(text):
        return list(dict.fromkeys(_boxed(text) or _announced(finished_text(reply))))
    # A reply may quote the prompt's "<answer> and </answer>".
    blocks = [each for each in _BLOCK.findall(text) if each.strip() != "and"] if TAG.search(text) else [text]
    offered = (_boxed(block) or _announced(block) or [_plain(block)] for block in dict.fromkeys(blocks))
    return list(dict.fromkeys(said for each in offered for said in each))


def _boxed(text: str) -> list[str]:
    return list(map(_plain, _BOXED.findall(text)))


def _announced(text: str) -> list[str]:
    announced = _ANNOUNCED.findall(_ANNOUNCEMENT_AHEAD.sub("\n", _plain(text)))
    return [said for final, said in announced if final] or [said for _, said in announced]


def _plain(text: str) -> str:
    return re.sub(" +", " ", without_markdown(_LATEX.sub("", text))).strip()


def read_answer(reply: Reply, case: Question) -> Hashable | None:
    """Return the reply's answer as a letter, a number and so on. Return None if it has none, or several that differ."""

    def read(text: str) -> Hashable | None:
        return read_choice(text, case.options) if case.options else READERS[case.kind](text)

    def read_or_its_conclusion(text: str) -> Hashable | None:
        reasoning, _, last = text.rpartition("\n\n")
        if (found := read(text)) is None and reasoning.rstrip().endswith((".", ":")) and len(reasoning.split()) > 3:
            return read(last)
        return found

    if (stated := stated_answers(reply)) or not reply.cut:
        return only(each for each in map(read_or_its_conclusion, stated) if each is not None)
    opening = _opening_answer(reply, case)
    return opening if opening is not None and opening == read_answer(Reply(reply.raw), case) else None


def _opening_answer(reply: Reply, case: Question) -> Hashable | None:
    """Return the answer that a cut reply gave by itself, before it began to explain. Other text may be reasoning."""
    if case.kind == "yes_no" and (verdict := _CLOSED_VERDICT.match(_plain(reply.text))):
        return READERS["yes_no"](verdict[0])
    first = next(_FIRST_SENTENCE.finditer(_plain(finished_text(reply))))[0].strip()
    if case.options:
        # "A." with words after it, on its line, may open a review of all the options.
        opens_a_line = _LETTER_ALONE.fullmatch(first) and first != _plain(reply.text).partition("\n")[0].strip()
        return None if opens_a_line else _just_an_option(first, case.options)
    return READERS[case.kind](first) if case.kind != "text" and _VALUE_ALONE.fullmatch(first) else None


def read_choice(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option that a text names: by its letter, by its wording, or by both."""
    text = text.strip()
    opening, _, explanation = text.partition("\n\n")
    if letter := _just_an_option(text, options):
        return letter
    if (letter := _just_an_option(opening, options)) and not _just_an_option(explanation.partition("\n")[0], options):
        return letter
    if first := _LETTER_FIRST.match(text):
        return _explained((first[1] or first[2]).upper(), text[first.end() :], options)
    # Within a sentence, a letter counts only with its own wording after it.
    wordings = dict(zip(LETTERS, options, strict=False))
    marked = (found for found in _MARKED_LETTER.finditer(text) if found[1] in wordings)
    return only(found[1] for found in marked if text.startswith(wordings[found[1]], found.end()))


def _just_an_option(text: str, options: Sequence[str]) -> str | None:
    letters = LETTERS[: len(options)]
    if (alone := _LETTER_ALONE.fullmatch(text)) and alone[1].upper() in letters:
        return alone[1].upper()
    if worded := letter_of_wording(text, options):  # Before "C. difficile" is taken for the option C.
        return worded
    if (both := _LETTER_AND_WORDING.fullmatch(text)) and (letter := both[1].upper()) in letters:
        return letter if letter_of_wording(both[2].strip(), [options[letters.index(letter)]]) else None
    return None


def _explained(letter: str, rest: str, options: Sequence[str]) -> str | None:
    """Return the letter that opens a text, unless the rest offers another option."""
    letters, (line, _, later) = LETTERS[: len(options)], rest.strip().partition("\n")
    if letter not in letters or letter_of_wording(line, options) not in (None, letter):
        return None
    own = options[letters.index(letter)]
    line = line[len(own) :] if line.casefold().startswith(own.casefold()) else line
    named = {*map("".join, _ANOTHER_LETTER.findall(line)), *_LETTER_ON_A_LINE.findall(later)}
    return None if named & set(letters) - {letter} else letter


def letter_of_wording(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option with this wording. Case and punctuation count only where options need them."""
    if text not in options:
        wording = normalize(text)
        text = only(option for option in options if wording and normalize(option) == wording) or ""
    return LETTERS[options.index(text)] if text else None
