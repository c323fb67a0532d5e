"""Turn a reply's verdicts into its metrics and its reward."""

from collections import defaultdict
from collections.abc import Sequence

from envs.rubric.case import RubricCase
from envs.rubric.settings import Rewards
from rewards.rubric import rubric_score


def scores(case: RubricCase, met: Sequence[bool]) -> dict[str, float]:
    """Return the `score`, and `score/TAG` for each tag. A criterion's tag is scored over the criteria that have it."""
    verdicts = [(each.points, holds) for each, holds in zip(case.rubrics, met, strict=True)]
    by_tag = defaultdict(list)
    for each, verdict in zip(case.rubrics, verdicts, strict=True):
        for tag in dict.fromkeys(each.tags):
            by_tag[tag].append(verdict)
    parts = {"score": verdicts} | {f"score/{tag}": verdicts for tag in case.example_tags}
    parts |= {f"score/{tag}": own for tag, own in by_tag.items()}
    return {name: score for name, own in parts.items() if (score := rubric_score(own)) is not None}


def reward_parts(score: float, reply: str, rewards: Rewards) -> dict[str, float]:
    parts = {"rubric": rewards.rubric * score}
    if rewards.length_cost:
        parts["length"] = -rewards.length_cost * max(0, len(reply) - rewards.free_characters) / 1000
    return parts
