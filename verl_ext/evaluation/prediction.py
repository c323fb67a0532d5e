"""Ask the policy about cases that have no label, and read its answers."""

from typing import Any

from data_builders.unlabelled import Unlabelled
from envs.core import Case, Env, Episode, Message
from envs.core.record import Record
from verl_ext.task import Task


class PredictionEnv(Env[Case]):
    """This environment wraps one that has `predict`, so that an episode logs a prediction and is not rewarded."""

    def __init__(self, task: Any) -> None:
        super().__init__(task.config.model_copy(update={"custom_rewards": {}}))
        self._task = task

    async def play(self, case: Case, episode: Episode) -> None:
        episode.log(**await self._task.predict(case, episode))

    def opening(self, case: Case) -> list[Message]:
        return list(self._task.opening(case))


def as_line(task: Task, item: Unlabelled, record: Record) -> dict[str, Any]:
    if record.status != "scored":
        return item.origin | {"error": str(record.error).removeprefix(f"case {record.case.id}: ")}
    answer, chats = task.prediction(item.origin, dict(record.episode.fields)), record.episode.chats
    last = next((chat for chat in reversed(chats) if chat.kind == "policy" and chat.has_replied), None)
    return item.origin | answer | ({"cut": bool(last.cut_replies), "reply": last.messages[-1].content} if last else {})
