"""The rubric case: a conversation to reply to, and the criteria by which the reply is graded."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from envs.core.case import Case, Text
from rewards.rubric import rubric_score


class Utterance(BaseModel, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: Text


class Criterion(BaseModel, frozen=True):
    criterion: Text
    points: float = Field(allow_inf_nan=False)
    """Negative points are for something bad, and are earned if it happens."""
    tags: tuple[Text, ...] = ()


class RubricCase(Case):
    conversation: tuple[Utterance, ...]
    rubrics: tuple[Criterion, ...]
    example_tags: tuple[Text, ...] = ()
    ground_truth: str = ""
    """An ideal reply, if the data has one. SFT teaches it, and the judge never sees it."""

    @model_validator(mode="after")
    def _gradable(self) -> Self:
        roles = [each.role for each in self.conversation]
        spoken = roles[1:] if roles[:1] == ["system"] else roles
        if spoken != [*["user", "assistant"] * (len(spoken) // 2), "user"]:
            raise ValueError("after any system message, the conversation must begin and end with the user")
        if not any(each.points > 0 for each in self.rubrics):
            raise ValueError("no criterion has positive points, so a reply would have no score")
        return self

    def scores(self, met: Sequence[bool]) -> dict[str, float]:
        """Return the `score`, and `score/TAG` for each tag. A criterion's tag covers the criteria that have it."""
        verdicts = [(each.points, holds) for each, holds in zip(self.rubrics, met, strict=True)]
        by_tag = defaultdict(list)
        for each, verdict in zip(self.rubrics, verdicts, strict=True):
            for tag in dict.fromkeys(each.tags):
                by_tag[tag].append(verdict)
        parts = {"score": verdicts} | {f"score/{tag}": verdicts for tag in self.example_tags}
        parts |= {f"score/{tag}": own for tag, own in by_tag.items()}
        return {name: score for name, own in parts.items() if (score := rubric_score(own)) is not None}
