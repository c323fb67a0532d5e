"""The comparative environment asks one question about one or more images. The answer is a class or a letter."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from envs.comparative import replies
from envs.comparative.case import ComparativeCase
from envs.comparative.scoring import reward_parts
from envs.comparative.settings import ComparativeConfig
from envs.comparative.strategies import strategies
from envs.comparative.wording import Wording
from envs.core import Chat, Episode, Message, Outcome, Strategy
from envs.core.imaging import ImageEnv
from rewards.detection import balanced_accuracy


class Comparative(ImageEnv[ComparativeCase]):
    ability = "comparative"
    roles = ("reader",)
    case_type = ComparativeCase
    config_type = ComparativeConfig
    headline = ("balanced_accuracy", "accuracy", "position_bias", "unreadable")

    def __init__(self, config: ComparativeConfig) -> None:
        super().__init__(config)
        self.wording = Wording(config.prompts)

    async def play(self, case: ComparativeCase, episode: Episode) -> None:
        reader = episode.chat("reader")
        reply = await self._ask(reader, case)
        reader.reward(**reward_parts(reply, case, self.config.rewards, self.config.terms))

        right = reply.choice == case.ground_truth
        names = ["accuracy"] if case.target is None else ["comparison_accuracy", f"accuracy_at/{case.ground_truth}"]
        episode.measure(**dict.fromkeys(names, right), unreadable=reply.choice is None)
        episode.log(target=case.target, ground_truth=case.ground_truth, prediction=reply.choice)
        episode.answered(reply.choice, correct=right)
        episode.stopped("unreadable" if reply.choice is None else "answered")

    async def predict(self, case: ComparativeCase, episode: Episode) -> dict[str, Any]:
        reply = await self._ask(episode.chat("reader"), case)
        return {"readable": reply.choice is not None, "class": reply.choice, "thinking": reply.thinking}

    async def _ask(self, reader: Chat, case: ComparativeCase) -> replies.Parsed:
        said = await reader.ask(self.wording.question(case), images=case.read_images())
        return replies.parse(said, case.options)

    def opening(self, case: ComparativeCase) -> list[Message]:
        return [Message("user", self.wording.question(case), case.read_images())]

    def strategies(self, train: Sequence[ComparativeCase]) -> list[Strategy]:
        return strategies(train, self.config.terms)

    def typed(self, text: str) -> str:
        return text if "<answer>" in text else replies.write(text)

    @classmethod
    def summarize(cls, outcomes: Sequence[Outcome]) -> dict[str, float]:
        singles, by_place = [], defaultdict(list)
        for outcome in outcomes:
            truth, said = outcome.fields["ground_truth"], outcome.fields["prediction"]
            if outcome.fields["target"] is None:
                singles.append((truth, said))
            else:
                by_place[truth].append(truth == said)
        found = {"balanced_accuracy": balanced_accuracy(singles)} if singles else {}
        accuracies = list(map(fmean, by_place.values()))
        return found | {"position_bias": max(accuracies) - min(accuracies)} if len(accuracies) > 1 else found
