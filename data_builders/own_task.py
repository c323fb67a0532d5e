"""Data for an environment of the user's own: from a table with a column for each field, or from its sample."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from data_builders.dataset import Dataset, Example
from data_builders.reader import Reader, Row
from data_builders.spool import Spool
from envs.core import Case, Env


def dataset_of(env: Env[Any], cases: Iterable[Case], files: list[Path]) -> Dataset:
    data = Dataset(env.ability, env.ability, "The user's own cases.", files, Spool(), synthetic=not files)
    for case in cases:
        data.examples.append(Example(case, env.opening(case), [], text=json.dumps(case.task_fields(), default=str)))
    return data


def read_cases(env: Env[Any], path: Path, reader: Reader) -> Iterator[Case]:
    fields = {name: field for name, field in env.case_type.model_fields.items() if name not in ("id", "patient")}
    kinds = {name: TypeAdapter[Any](field.annotation) for name, field in fields.items()}
    required = [name for name, field in fields.items() if field.is_required()]
    for number, row in enumerate(reader.rows(path, required, ["id", "patient", *fields.keys() - required]), 1):
        name = row.text("id") or f"row-{number}"
        with row.parsing():
            given = {
                field: _value(row, field, kind) for field, kind in kinds.items() if row.get(field) not in ("", None)
            }
            case = env.case_type.model_validate({"id": name, "patient": row.text("patient") or name, **given})
        yield case


def _value(row: Row, column: str, kind: TypeAdapter[Any]) -> Any:
    """A table holds a list as JSON, and may hold a number with a decimal comma."""
    if isinstance(row.get(column), list | dict | bool):
        return row.get(column)
    text = row.text(column)
    try:
        return kind.validate_python(text)
    except ValidationError:
        return json.loads(text) if text.startswith(("[", "{")) else row.number(column)
