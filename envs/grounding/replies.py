"""Parse the boxes in a reply."""

import re

from envs.core import Reply
from envs.core.reasoning import thinking_as_think
from envs.core.tags import answer_of

_NUMBER = r"\s{0,20}(-?(?:\d{1,6}(?:\.\d{0,20})?|\.\d{1,20}))\s{0,20}"
_FOUR_NUMBERS = re.compile(rf"[\[(]{','.join([_NUMBER] * 4)}[\])]")
_EMPTY_LIST = re.compile(r"\[\s{0,20}\]")
_ABSENT = r"(?:none|nothing|no (?:{}|(?:such )?findings?|abnormalit(?:y|ies)|lesions?))"
_NOTHING = (
    rf"(?:there (?:is|are) |(?:the|this) image shows )?{_ABSENT}(?: (?:is |are )?(?:here|seen|present|found|visible))?"
)


def quadruples(text: str) -> list[tuple[float, ...]]:
    return [tuple(map(float, numbers)) for numbers in _FOUR_NUMBERS.findall(text)]


def read_boxes(raw: str, label: str = "finding") -> list[tuple[float, ...]] | None:
    """Return the answer's boxes as written, an empty list for "nothing here", or None if the reply says neither."""
    reply = Reply(thinking_as_think(raw, anywhere=True))
    tagged = answer_of(reply)
    answer = reply.text if tagged is None else tagged
    if found := quadruples(answer):
        return found
    said = " ".join(answer.casefold().strip(" \n`*.\"'").split())
    says_nothing_here = _EMPTY_LIST.search(answer) or re.fullmatch(_NOTHING.format(re.escape(label.casefold())), said)
    return [] if says_nothing_here else None
