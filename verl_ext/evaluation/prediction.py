"""Asking the policy about cases that have no label, and reading its answers."""

from typing import Any

from data_builders.unlabelled import Unlabelled
from envs.core import Case, Env, Episode, Message
from envs.core.record import Record


class Predicting(Env[Case]):
    """Stands in a stage for a task that has `predict`."""

    def __init__(self, task: Any) -> None:
        super().__init__(task.config.model_copy(update={"custom_rewards": {}}))
        self._task = task

    async def play(self, case: Case, episode: Episode) -> None:
        episode.log(**await self._task.predict(case, episode))

    def opening(self, case: Case) -> list[Message]:
        return list(self._task.opening(case))


def as_line(item: Unlabelled, record: Record) -> dict[str, Any]:
    if record.status != "scored":
        return item.origin | {"error": str(record.error).removeprefix(f"case {record.case.id}: ")}
    answer, [chat] = dict(record.episode.fields), record.episode.chats
    if answer.get("boxes"):
        sides = item.origin["size"] * 2
        answer["boxes"] = [
            [round(at * side, 1) for at, side in zip(box, sides, strict=True)] for box in answer["boxes"]
        ]
    return item.origin | answer | {"cut": bool(chat.cut_replies), "reply": chat.messages[-1].content}
