"""Parse the boxes in a reply."""

import re

from envs.core import Reply
from envs.core.reasoning import thinking_as_think
from envs.core.tags import answer_of, finished_text

_NUMBER = r"\s{0,20}(-?(?:\d{1,6}(?:\.\d{0,20})?|\.\d{1,20}))\s{0,20}"
_FOUR_NUMBERS = re.compile(rf"[\[(]{','.join([_NUMBER] * 4)}[\])]")
_EMPTY_LIST = re.compile(r"\[\s{0,20}\]")
_BOX_OR_NONE = rf"(?:{_FOUR_NUMBERS.pattern}|{_EMPTY_LIST.pattern})"
_CLOSED_LIST = re.compile(
    rf"(?:[^\[]*+\[\s*+(?:[\[{{].*[\]}}]\s*+)?\](?= *(?:$|[.\n`]))"  # In JSON.
    rf"|{_BOX_OR_NONE}(?:(?:,|,? and)?\s{_BOX_OR_NONE})*+(?:\.|\n\n))"  # Boxes alone, and then the end of a paragraph.
    r"[^\[]*+",
    re.DOTALL,
)
_ABSENT = r"(?:none|nothing|no (?:{}|(?:such )?findings?|abnormalit(?:y|ies)|lesions?))"
_NOTHING = (
    rf"(?:there (?:is|are) |(?:the|this) image shows )?{_ABSENT}(?: (?:is |are )?(?:here|seen|present|found|visible))?"
)


def quadruples(text: str) -> list[tuple[float, ...]]:
    return [tuple(map(float, numbers)) for numbers in _FOUR_NUMBERS.findall(text)]


def read_boxes(raw: str, label: str = "finding", cut: bool = False) -> list[tuple[float, ...]] | None:
    """Return the answer's boxes as written, an empty list for "nothing here", or None if the reply says neither.

    Of a reply that the token limit `cut`, only a closed answer counts, since more boxes may have been coming.
    """
    reply = Reply(thinking_as_think(raw, anywhere=True), cut)
    tagged = answer_of(reply)
    answer = reply.text if tagged is None else tagged
    is_open = cut and tagged is None and not _is_closed(answer)
    if found := quadruples(answer):
        return None if is_open else found
    if is_open and (finished_text(reply) != answer or "[" in answer):
        return None
    said = " ".join(answer.casefold().strip(" \n`*.\"'").split())
    says_nothing_here = _EMPTY_LIST.search(answer) or re.fullmatch(_NOTHING.format(re.escape(label.casefold())), said)
    return [] if says_nothing_here else None


def _is_closed(text: str) -> bool:
    return "<answer>" not in text and text.count("[") == text.count("]") and bool(_CLOSED_LIST.fullmatch(text))
