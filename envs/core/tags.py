"""Write and check the format `<think>...</think><answer>...</answer>`, and clean a reply's text for the reader."""

import re

from envs.core.chat import Reply
from envs.core.reasoning import standard_form, thinking_as_think

TAG = re.compile(r"(</?think>|</?answer>)")
# An asterisk or an underscore within a word is no emphasis, as in HLA-B*57. Before a number, > is a sign.
_MARKDOWN = re.compile(
    r"`+|(?<![^\W_])[*_]+|[*_]+(?![^\W_])|(?<!\d)\*\*+|\*\*+(?!\d)|^ {0,3}(?:#{1,6}|-|>(?! \.?\d)) ", re.MULTILINE
)
_STARRED_NAME = re.compile(r"([^*]*\d)\*([^*]*)")
# A full stop alone may be a decimal point, or that of "C. difficile". One before a capital letter ends a sentence.
_FINISHED = re.compile(r".*(?:\n|[。！？?]|</answer>|[.!][*_\"')]{0,3}(?= +[*_]{0,3}[A-Z])|(?= because\b))", re.DOTALL)


def without_markdown(answer: str) -> str:
    """Return an answer without emphasis, code marks, and the marks of headings, lists and quotations."""
    starred = _STARRED_NAME.fullmatch(answer)  # The lone asterisk of T2* closes no emphasis.
    return "*".join(_MARKDOWN.sub("", part) for part in (starred.groups() if starred else [answer]))


def finished_text(reply: Reply) -> str:
    """Return a reply's text. If the token limit cut it, leave out the unfinished sentence: "12" may have been "125"."""
    text = reply.text
    if not reply.cut or not reply.raw.rstrip(" \t").endswith(text):
        return text
    return found[0].strip() if (found := _FINISHED.match(text)) else ""


def tagged(thought: str, answer: str) -> str:
    return f"<think>{thought}</think><answer>{answer}</answer>"


def strict_answer(raw: str) -> str | None:
    """Return the answer of a reply that is exactly a think block and an answer block, and None otherwise."""
    pieces = TAG.split(standard_form(thinking_as_think(raw)))
    if pieces[1::2] != ["<think>", "</think>", "<answer>", "</answer>"] or "".join(pieces[0::4]).strip():
        return None
    return pieces[6].strip()
