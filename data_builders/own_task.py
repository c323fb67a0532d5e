"""Data for an environment of the user's own: from a table with a column for each field, or from its sample."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from data_builders.dataset import Dataset, Example
from data_builders.reader import Reader, Row, as_number
from data_builders.spool import Spool
from envs.core import Case, Env
from envs.core.case import NESTED_FIELDS
from envs.core.errors import UserError
from envs.core.imaging import ImageEnv
from envs.core.mix import Mix


def dataset_of(env: Env[Any], cases: Iterable[Case], files: list[Path]) -> Dataset:
    data = Dataset(env.ability, env.ability, "The user's own cases.", files, Spool(), synthetic=not files)
    for case in cases:
        fields = case.model_dump(mode="json", exclude=set(Case.model_fields))
        nested = {name: value for name, value in fields.items() if isinstance(value, list | dict)}
        stored = {name: value for name, value in fields.items() if name not in nested} | {
            NESTED_FIELDS: json.dumps(nested)
        }
        data.examples.append(Example(case, env.opening(case), [], fields=stored, text=json.dumps(fields)))
    return data


def read_cases(env: Env[Any], path: Path, reader: Reader) -> Iterator[Case]:
    if isinstance(env, ImageEnv | Mix):
        raise UserError("`medrl data cases` is for one task, without images. `medrl data --help` lists the others.")
    fields = {name: field for name, field in env.case_type.model_fields.items() if name not in ("id", "patient")}
    kinds = {name: TypeAdapter[Any](field.rebuild_annotation()) for name, field in fields.items()}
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
    """A table holds a list as JSON, and may hold a decimal comma, or a label in other letter case."""
    if isinstance(row.get(column), list | dict | bool):
        return row.get(column)
    text = row.text(column)
    try:
        return kind.validate_python(text)
    except ValidationError:
        if text.startswith(("[", "{")):
            return json.loads(text)
        if re.fullmatch(r"[+-]?\d+[.,]\d+", text):
            return as_number(text)
        return next(
            (label for label in kind.json_schema().get("enum", ()) if str(label).casefold() == text.casefold()), text
        )
