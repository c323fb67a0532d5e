"""Read the answer in a model's reply, however it is wrapped. Every task reads its replies with these functions."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from envs.core.chat import Reply
from envs.core.tags import finished_text, without_markdown

_FENCE = re.compile(r"```++(?:[\w+-]{1,12}[ \t]*(?=\n))?")
_BLOCK = re.compile(r"<answer>((?:(?!</?answer>).)*+)(</answer>|\Z)", re.DOTALL | re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}")
_LATEX = re.compile(r"\\(?:boxed|text\w*|math\w*|[,;!()\[\]])|[${}]|\\(?=[% ])|<\|\w{1,20}\|>|</?answer>")
_SENTENCE_OR_LABEL = re.compile(r"[:：。]|(?:\S+ +){2}.*[.!?]$")


def answer_blocks(reply: Reply) -> list[str]:
    """Return the distinct texts in `<answer>` tags, or else the whole text. Of a cut reply, only what it finished."""
    text = _FENCE.sub("", finished_text(reply)).strip()
    blocks = [block.strip() for block, closed in _BLOCK.findall(text) if closed or not reply.cut]
    # A reply may quote the prompt's "<answer> and </answer>".
    return list(dict.fromkeys(block for block in blocks if block != "and")) or [text]


def plain(text: str) -> str:
    """Return a text without Markdown and LaTeX. A JSON object becomes a line of `key: value` for each key."""
    start, end = text.find("{"), text.rfind("}") + 1
    with suppress(ValueError, RecursionError):
        fields = json.loads(text[start:end])
        text = "\n".join([text[:start], *(f"{key}: {value}" for key, value in fields.items()), text[end:]])
    return without_markdown(_LATEX.sub("", text)).strip()


@lru_cache(maxsize=64)
def _label_pattern(spellings: tuple[str, ...]) -> re.Pattern[str]:
    name = "|".join(spellings)
    return re.compile(rf"<({name})>|</(?:{name})>|\b({name}) ?[:：]|^ *+({name}) *+$", re.IGNORECASE | re.MULTILINE)


def labelled(text: str, labels: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each label of a text with what follows it. `labels` maps a label to a pattern of its spellings."""
    pieces = _label_pattern(tuple(labels.values())).split(text)
    for start in range(1, len(pieces), 4):
        if spelt := next(filter(None, pieces[start : start + 3]), None):
            label = next(name for name, each in labels.items() if re.fullmatch(each, spelt, re.IGNORECASE))
            yield label, pieces[start + 3].strip()


def statement(text: str) -> str:
    """Return a text's first line without the prose after it. Further lines stay while they may be a list."""
    first, *later = text.strip().split("\n")
    kept = [first]
    for line in later:
        if _SENTENCE_OR_LABEL.match(line) or ":" in line:
            break
        kept.append(line)
    return "\n".join(kept).strip()
