"""Parse and write replies of the form `<think>...</think><answer>...</answer>`."""

import re

from envs.core.chat import Reply
from envs.core.reasoning import standard_form, thinking_as_think

TAG = re.compile(r"(</?think>|</?answer>)")
# An asterisk or an underscore within a word is no emphasis, as in HLA-B*57.
_MARKDOWN = re.compile(r"`+|(?<![^\W_])[*_]+|[*_]+(?![^\W_])|\*\*+|^ {0,3}(?:#{1,6}|[->]) ", re.MULTILINE)


def without_markdown(answer: str) -> str:
    """Return an answer without emphasis, code marks, and the marks of headings, lists and quotations."""
    return _MARKDOWN.sub("", answer)


def tagged(thought: str, answer: str) -> str:
    return f"<think>{thought}</think><answer>{answer}</answer>"


def strict_answer(raw: str) -> str | None:
    """Return the answer of a reply that is exactly a think block and an answer block, and None otherwise."""
    pieces = TAG.split(standard_form(thinking_as_think(raw)))
    if pieces[1::2] != ["<think>", "</think>", "<answer>", "</answer>"] or "".join(pieces[0::4]).strip():
        return None
    return pieces[6].strip()


def answer_of(reply: Reply) -> str | None:
    """Return the one answer block outside the reasoning, whatever surrounds it. Return None for none or several."""
    pieces = TAG.split(reply.text)
    return pieces[2].strip() if pieces[1::2] == ["<answer>", "</answer>"] else None
