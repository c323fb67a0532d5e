"""Read the conversations of `medrl predict`, which have no rubrics."""

from data_builders.prompt_columns import prompt_rows
from data_builders.rubric.table import conversation_of
from data_builders.unlabelled import Request, Unlabelled
from envs.rubric.case import Criterion, RubricCase

_PLACEHOLDER = (Criterion(criterion="Replies.", points=1),)


def read(request: Request) -> list[Unlabelled]:
    found = []
    for number, row in enumerate(prompt_rows(request.reader, request.path, ["prompt"], ["id", "prompt_id"]), 1):
        with row.parsing():
            fields = {"id": row.place, "patient": row.place, "rubrics": _PLACEHOLDER}
            case = RubricCase.model_validate(fields | {"conversation": conversation_of(row.get("prompt"))})
        found.append(Unlabelled(case, {"id": row.text("id") or row.text("prompt_id") or f"row-{number}"}))
    return found
