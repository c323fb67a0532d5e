"""Parse the boxes in a reply."""

import re

from envs.core import Reply
from envs.core.reader import announced, plain, tagged_answers
from envs.core.reasoning import thinking_as_think
from envs.core.tags import finished_text

_NUMBER = r"\s{0,20}(-?(?:\d{1,6}(?:\.\d{0,20})?|\.\d{1,20}))\s{0,20}"
_POINT = f"{_NUMBER},{_NUMBER}"
_FOUR_NUMBERS = re.compile(rf"[\[({{]{_POINT}(?:,|\), ?\(){_POINT}[\])}}]")
_EMPTY_LIST = re.compile(r"\[\s{0,20}\]")
_BOX_OR_NONE = rf"(?:{_FOUR_NUMBERS.pattern}|{_EMPTY_LIST.pattern})"
_CLOSED_LIST = re.compile(
    rf"(?:[^\[]*+\[\s*+(?:[\[{{].*[\]}}]\s*+)?\](?= *(?:$|[.\n`]))"  # In JSON.
    rf"|{_BOX_OR_NONE}(?:(?:,|,? and)?\s{_BOX_OR_NONE})*+(?:\.|\n\n))"  # Boxes alone, and then the end of a paragraph.
    r"[^\[]*+",
    re.DOTALL,
)
_THING = r"(?:LABEL|(?:such )?findings?|abnormalit(?:y|ies)|lesions?)"
_NOTHING = (
    r"(?:^|: |\. |\b(?:is|shows|see) )[\"']?(?:none|nothing)"
    r"(?: (?:is )?(?:here|seen|present|found|visible))?[\"']?(?:\.|$)"
    rf"|(?:\bno|(?:\bnot|n't) (?:see|show)(?: any| an?)?) (?:visible |(?:evidence|signs?) of (?:an? )?)?{_THING}\b"
    rf"|\b{_THING} (?:is|are) (?:absent|not (?:seen|present|found|visible))"
)
_DENIED_BOXES = (
    rf"(?P<denial>{_NOTHING}|\bnot)(?: (?:is|are|seen|present|found|visible|located)){{0,2}} (?:at|in|within|inside)"
    r"(?: [a-z]++){0,2}:? \**+[\[({](?:(?!\. |\bbut\b)[^;\n])*+"
)
"""Boxes at which the finding is said not to be, up to the end of that statement."""


def quadruples(text: str) -> list[tuple[float, ...]]:
    return [tuple(map(float, numbers)) for numbers in _FOUR_NUMBERS.findall(text)]


def read_boxes(raw: str, label: str = "finding", cut: bool = False) -> list[tuple[float, ...]] | None:
    """Return the answer's boxes as written, an empty list for "nothing here", or None if the reply says neither.

    Of a reply that the token limit `cut`, only a closed answer counts, since more boxes may have been coming.
    """
    reply = Reply(thinking_as_think(raw, anywhere=True), cut)
    tagged = tagged_answers(reply)
    answer = "\n".join(tagged) if tagged else reply.text
    is_open = cut and not tagged and not _is_closed(answer)
    answer = re.sub(_DENIED_BOXES.replace("LABEL", re.escape(label)), r"\g<denial>", answer, flags=re.IGNORECASE)
    # A reply may give its boxes while it explains, and again as its answer.
    if found := quadruples(" ".join(announced(answer.replace("*", "")))) or quadruples(answer):
        return None if is_open else found
    if is_open and (finished_text(reply) != answer or "[" in answer):
        return None
    nothing = _NOTHING.replace("LABEL", re.escape(label))
    return [] if _EMPTY_LIST.search(answer) or re.search(nothing, plain(answer), re.IGNORECASE | re.MULTILINE) else None


def _is_closed(text: str) -> bool:
    return "<answer>" not in text and text.count("[") == text.count("]") and bool(_CLOSED_LIST.fullmatch(text))
