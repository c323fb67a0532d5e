"""Find why an evaluation's score would not be the model's: episodes that failed, and replies that a limit cut short."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from envs.core import Outcome
from verl_ext.runs.episode_store import read_episodes

_LOOP = re.compile(r"(.+)\1{2,}", re.DOTALL)
_LOOP_WINDOW = 1500
"""A reply is in a loop if half of so many last characters, or more, are one passage three times or more."""


def failures(played: Mapping[str, Sequence[Outcome]]) -> Iterator[str]:
    """Yield a sentence for each player, such as the policy or a baseline, that has failed episodes."""
    for who, outcomes in played.items():
        if failed := sum(each.status == "failed" for each in outcomes):
            yield f"{failed} of the {len(outcomes)} episodes of {who} failed."


def cut_short(file: Path, loops_are_final: bool) -> Counter[str]:
    """Count the scored episodes in which the policy was cut short, by the key of the limit that did it.

    Greedy decoding never leaves a loop, so with `loops_are_final` no limit is blamed for a reply that is in one.
    """
    limits: Counter[str] = Counter()
    for _, episode in read_episodes(file):
        if episode and episode["status"] == "scored":
            chats = [chat for chat in episode["chats"] if chat["kind"] == "policy"]
            loops = [_loops(chat) * loops_are_final for chat in chats]
            cut = (chat for chat, own in zip(chats, loops, strict=True) if chat["cut_replies"] > own)
            if episode["stop"] == "out_of_tokens" and not any(loops):
                limits["data.max_response_length"] += 1
            elif chat := next(cut, None):
                limits[f"roles.{chat['role']}.max_tokens"] += 1
    return limits


def _loops(chat: Mapping[str, Any]) -> int:
    ends = (turn["content"][: -_LOOP_WINDOW - 1 : -1] for turn in chat["turns"] if turn["role"] == "assistant")
    return sum(2 * found.end() >= len(end) for end in ends if (found := _LOOP.match(end)))


def with_completeness(summary: dict[str, Any], reasons: Sequence[str]) -> dict[str, Any]:
    """Mark a summary as complete or not. If not, its scores move to `partial`, where none is taken for the model's."""
    if not reasons:
        return summary | {"complete": True}
    partial = {name: summary[name] for name in ("metrics", "baselines", "groups")}
    return summary | {name: {} for name in partial} | {"complete": False, "incomplete": reasons, "partial": partial}
