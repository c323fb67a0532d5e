"""Data for an environment of the user's own: from a table with a column for each field, or from its sample."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import EnumType
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from data_builders.columns import GROUPING, column_key, usual_keys
from data_builders.dataset import Dataset, Example
from data_builders.reader import Reader, Row, as_number
from data_builders.splits import StatedSplit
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


def dataset_from_table(env: Env[Any], path: Path, reader: Reader) -> Dataset:
    stated = Spool[StatedSplit]()
    return replace(dataset_of(env, _cases(env, path, reader, stated), [path]), stated=stated)


def _cases(env: Env[Any], path: Path, reader: Reader, stated: Spool[StatedSplit]) -> Iterator[Case]:
    if isinstance(env, ImageEnv | Mix):
        raise UserError("`medrl data cases` is for one task, without images. `medrl data --help` lists the others.")
    fields = {name: field for name, field in env.case_type.model_fields.items() if name not in ("id", "patient")}
    kinds = {name: TypeAdapter[Any](field.rebuild_annotation()) for name, field in fields.items()}
    required = [name for name, field in fields.items() if field.is_required()]
    # A label of the task's own may be None or NA. And a field of its own may be called split or study.
    reader = reader.keeping(str(label) for field in fields.values() for label in _labels(field.annotation))
    grouping = [
        name for name in GROUPING if name == "patient" or {*map(column_key, fields)}.isdisjoint(usual_keys(name))
    ]
    for number, row in enumerate(reader.rows(path, required, ["id", *grouping, *fields.keys() - required]), 1):
        name = row.text("id") or f"row-{number}"
        patient = (row.patient if "study" in grouping else row.text("patient")) or name
        if "split" in grouping and row.split:
            stated.append(StatedSplit(row.place, patient, row.split))
        with row.parsing():
            given = {
                field: _value(row, field, kind) for field, kind in kinds.items() if row.get(field) not in ("", None)
            }
            case = env.case_type.model_validate({"id": name, "patient": patient, **given})
        yield case


def _labels(kind: Any) -> Iterator[Any]:
    """Yield the values that an enumeration or a `Literal` allows, also within a union."""
    if isinstance(kind, EnumType):
        yield from (member.value for member in kind)  # type: ignore[var-annotated]
    for inner in get_args(kind):
        yield from [inner] if isinstance(inner, str) else _labels(inner)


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
