"""Find the one answer in a reply, in any of the ways that models write it. No part of a reply is run as code."""

import re
from collections.abc import Hashable, Sequence

from envs.core import Reply
from envs.core.tags import TAG, answer_of, tagged, without_markdown
from envs.qa.case import LETTERS, READERS, Question
from rewards.answers import normalize, only

_BOXED = re.compile(r"\\boxed ?\{((?:[^{}]|\{[^{}]*+\})*+)\}")
_LATEX = re.compile(r"\\(?:text\w*|math\w*|[,;!()\[\]])|[${}]|\\(?=[% ])")
_ANNOUNCED = re.compile(
    r"\b(final )?(?:answer|(?:correct|best) (?:option|choice))(?: is\b:?| ?[:：])\s*+([^\n]*+)", re.IGNORECASE
)
_ANNOUNCEMENT_AHEAD = re.compile(r"(?<=[.;]) (?=(?:the |my )?(?:final |correct )?answer\b)", re.IGNORECASE)
_LETTER_ALONE = re.compile(r"(?:option |choice )?[(\[]?([a-z])[)\]]?[.:]?", re.IGNORECASE)
# "A" and "I" are words too, so a letter needs a mark after it.
_LETTER_FIRST = re.compile(
    r"(?i:option |choice )?(?:\(([A-Za-z])\)|([A-Z])(?:[.):,](?!\w)| ?\n| [-(]| (?=because|since|is (?:the )?correct)))"
)
_ANOTHER_LETTER = re.compile(r"(?<!\w)([A-Z])[.):](?!\w)|(?:^|[,/&]|\b(?:or|and)\b) ?([A-Z])(?! ?[a-z]{3}|\w)")
_LETTER_ON_A_LINE = re.compile(r"^\(?([A-Z])(?:[.):]|$)", re.MULTILINE)


def write(answer: str, thought: str = "") -> str:
    return tagged(TAG.sub(" ", thought), answer) if thought else f"<answer>{answer}</answer>"


def stated_answers(reply: Reply) -> list[str]:
    """Return what a reply offers as its answer: in `<answer>`, in `\\boxed`, after "the answer is", or else all."""
    text = answer_of(reply) if TAG.search(reply.text) else reply.text
    if not text:
        return []
    if boxed := _BOXED.findall(text):
        return [without_markdown(_LATEX.sub("", each)).strip() for each in boxed]
    text = without_markdown(text).strip()
    announced = _ANNOUNCED.findall(_ANNOUNCEMENT_AHEAD.sub("\n", text))
    return [said for final, said in announced if final] or [said for _, said in announced] or [text]


def read_answer(reply: Reply, case: Question) -> Hashable | None:
    """Return the reply's answer as a letter, a number and so on. Return None if it has none, or several that differ."""
    stated = dict.fromkeys(stated_answers(reply))
    read = (read_choice(each, case.options) if case.options else READERS[case.kind](each) for each in stated)
    return only(each for each in read if each is not None)


def read_choice(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option that a text names: by its letter, by its wording, or by both."""
    letters, text = LETTERS[: len(options)], text.strip()
    if (alone := _LETTER_ALONE.fullmatch(text)) and alone[1].upper() in letters:
        return alone[1].upper()
    if worded := letter_of_wording(text, options):  # Before "C. difficile" is taken for the option C.
        return worded
    if not (first := _LETTER_FIRST.match(text)) or (letter := (first[1] or first[2]).upper()) not in letters:
        return None
    own, rest = options[letters.index(letter)], text[first.end() :].strip()
    line, _, later = rest.partition("\n")
    if other := letter_of_wording(line, options):
        if options[letters.index(other)] != own:
            return None
        line = ""
    elif line.casefold().startswith(own.casefold()):
        line = line[len(own) :]
    named = {*map("".join, _ANOTHER_LETTER.findall(line)), *_LETTER_ON_A_LINE.findall(later)}
    return None if named & set(letters) - {letter} else letter


def letter_of_wording(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option with this wording. Case and punctuation count only where options need them."""
    if text not in options:
        wording = normalize(text)
        text = only(option for option in options if wording and normalize(option) == wording) or ""
    return LETTERS[options.index(text)] if text else None
