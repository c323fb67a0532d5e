"""Ask the judge about all of a rubric's criteria at once, in one request each."""

import json
import re
from collections.abc import Sequence

from envs.core import Episode, Message
from envs.core.exhibit import exhibit
from envs.core.judging import Judgement, ask_judge, ask_together
from envs.rubric.case import Criterion, RubricCase
from rewards.words import content_words

VERDICT_KEY = "criteria_met"
_OMISSION = re.compile(r"(?:the \w+ )?(?:fails to|does not|doesn't|omits|neglects to)\b", re.IGNORECASE)
_FRAMING = content_words(
    "advises asks explains includes mentions recommends reply response says states tells user fails omits neglects"
)
_SCRIPTED_SHARE = 2 / 3


async def judge_all(reply: str, case: RubricCase, episode: Episode, briefing: str) -> list[Judgement[bool]]:
    """Return a verdict for each criterion. If the judge fails on one, so does the episode."""
    # The criterion comes last, so that the judge's prefix cache holds all the rest.
    shared = "\n".join([*(exhibit(**{each.role: each.content}) for each in case.conversation), exhibit(reply=reply)])
    chats = [episode.chat("judge", system=briefing) for _ in case.rubrics]
    asked = (
        ask_judge(chat, f"{shared}\n{_shown(each)}", VERDICT_KEY, reply)
        for chat, each in zip(chats, case.rubrics, strict=True)
    )
    verdicts = await ask_together(asked)
    # Each chat repeats the conversation, and the log has every verdict, so one shows enough.
    episode.chats = [chat for chat in episode.chats if all(chat is not other for other in chats[1:])]
    return verdicts


def _shown(each: Criterion) -> str:
    return exhibit(criterion=each.criterion, points=int(each.points) if each.points.is_integer() else each.points)


def meets_by_words(reply: str, criterion: str) -> bool:
    """Return whether the reply has two thirds of the criterion's content words; for an omission, whether it has not."""
    wanted = content_words(criterion) - _FRAMING
    has_words = bool(wanted) and len(wanted & content_words(reply)) >= _SCRIPTED_SHARE * len(wanted)
    return has_words != bool(_OMISSION.match(criterion))


def scripted_verdict(messages: Sequence[Message]) -> str:
    """Judge by word overlap, in place of a model."""
    reply, criterion = map(json.loads, messages[1].content.split("\n")[-2:])
    return json.dumps({VERDICT_KEY: meets_by_words(reply["reply"], criterion["criterion"])})
