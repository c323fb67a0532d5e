"""The rubric environment asks for one reply to a conversation, and rewards the criteria that a judge finds met."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from envs.core import Env, Episode, Message, Outcome, Strategy
from envs.core.env import ask_opening
from envs.core.prompts import Prompts
from envs.core.scripted import Script
from envs.rubric import judge, scoring
from envs.rubric.case import RubricCase
from envs.rubric.settings import RubricConfig
from envs.rubric.strategies import strategies
from rewards.rubric import clipped_mean


def messages_of(case: RubricCase) -> list[Message]:
    return [Message(each.role, each.content) for each in case.conversation]


class Rubric(Env[RubricCase]):
    ability = "rubric"
    roles = ("responder", "judge")
    scripted_roles = stand_in_roles = ("judge",)
    case_type = RubricCase
    config_type = RubricConfig
    headline = ("score", "characters")
    config: RubricConfig

    def __init__(self, config: RubricConfig) -> None:
        super().__init__(config)
        self._briefing = Prompts(Path(__file__).parent / "prompts", {"judge": set()}, config.prompts).render("judge")

    async def play(self, case: RubricCase, episode: Episode) -> None:
        responder, said = await ask_opening(episode, "responder", self.opening(case))
        reply = said.text

        # An empty reply is judged too, since a rubric may take points for what a reply leaves out.
        verdicts = await judge.judge_all(reply, case, episode, self._briefing)
        scores = scoring.scores(case, [each.holds for each in verdicts])
        responder.reward(**scoring.reward_parts(scores["score"], reply, self.config.rewards))
        episode.measure(**scores, characters=len(reply))
        episode.log(
            criteria=[
                {"criterion": each.criterion, "points": each.points, "met": found.holds, "why": found.explanation}
                for each, found in zip(case.rubrics, verdicts, strict=True)
            ]
        )
        episode.stopped("graded")

    def opening(self, case: RubricCase) -> list[Message]:
        return messages_of(case)

    def script(self, role: str, case: RubricCase) -> Script:
        return judge.scripted_verdict

    def strategies(self, train: Sequence[RubricCase]) -> list[Strategy]:
        return strategies(train)

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """Return HealthBench's figures, which are the means of the scores clipped to 0 to 1. `reward` is unclipped."""
        by_name = defaultdict(list)
        for outcome in outcomes:
            for name, value in outcome.metrics.items():
                by_name[name].append(value)
        return {name: clipped_mean(values) for name, values in by_name.items() if name.partition("/")[0] == "score"}
