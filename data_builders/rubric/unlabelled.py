"""Read conversations without a whole rubric: none in `medrl predict`, and one criterion in `medrl agreement`."""

from dataclasses import replace
from typing import Any

from data_builders.prompt_columns import prompt_rows
from data_builders.reader import Row
from data_builders.rubric.criteria import criteria_of
from data_builders.rubric.table import conversation_of
from data_builders.unlabelled import Request, Unlabelled
from envs.rubric.case import Criterion, RubricCase

PLACEHOLDER = Criterion(criterion="Replies.", points=1)
"""A case needs a criterion with positive points. This one stands in where the user gives none."""


def read(request: Request) -> list[Unlabelled]:
    found = []
    for number, row in enumerate(prompt_rows(request.reader, request.path, ["prompt"], ["id", "prompt_id"]), 1):
        with row.parsing():
            fields = {"id": row.place, "patient": row.place, "rubrics": [PLACEHOLDER]}
            case = RubricCase.model_validate(fields | {"conversation": conversation_of(row.get("prompt"))})
        found.append(Unlabelled(case, {"id": row.text("id") or row.text("prompt_id") or f"row-{number}"}))
    return found


def labelled_case(row: Row) -> RubricCase:
    """Return a case whose first criterion is the row's. The rows of one prompt, or else one reply, are one patient."""
    points = row.text("points") or row.text("weight") or "1"
    [criterion] = criteria_of(replace(row, cells={**row.cells, "points": points}), None)
    if not criterion.points:
        raise ValueError("a criterion with 0 points pays nothing, met or not")
    fields: dict[str, Any] = {"id": row.place, "patient": f"about {row.get('prompt') or row.get('reply')}"}
    fields |= {"conversation": conversation_of(row.get("prompt") or "(The question is not shown.)")}
    return RubricCase.model_validate(fields | {"rubrics": [criterion, *[PLACEHOLDER] * (criterion.points < 0)]})
