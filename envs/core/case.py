"""Define a case, which is one example of a data set, and read it from a veRL row."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, PrivateAttr, StringConstraints

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
NESTED_FIELDS = "nested_fields_json"
"""This field holds the lists and mappings of a user's case. A parquet column would give every row the keys of all."""
AnyCase = TypeVar("AnyCase", bound="Case")


@dataclass(frozen=True)
class _RowFields:
    """These are the parts of a case's row that veRL's reward functions take. They leave equal cases equal."""

    data_source: str | None = field(default=None, compare=False)
    ground_truth: Any = field(default=None, compare=False)
    extra_info: dict[str, Any] = field(default_factory=dict, compare=False)


class Case(BaseModel):
    """A case is one example of a data set. Subclasses add the task's fields, which a row keeps in `reward_model`."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: Text
    patient: Text
    """Splits and confidence intervals never divide a patient."""
    group: str | None = None
    """Results are also reported by group, such as a disease category."""
    _row_fields: _RowFields = PrivateAttr(default_factory=_RowFields)

    @classmethod
    def from_row(cls: type[AnyCase], row: Mapping[str, Any]) -> AnyCase:
        info = row.get("extra_info") or {}
        sample_id = info.get("sample_id", info.get("index"))
        identity = {"id": sample_id, "patient": info.get("patient") or sample_id, "group": info.get("group")}
        fields = dict(row.get("reward_model") or {})
        fields |= json.loads(fields.pop(NESTED_FIELDS, None) or "{}")
        case = cls.model_validate({**fields, **identity, **cls.fields_beside_reward_model(row)})
        case._row_fields = _RowFields(row.get("data_source"), fields.get("ground_truth"), dict(info))
        return case

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def unmixed(self) -> "Case":
        """Return the case as its own task defines it, without the wrapper that a run with several tasks adds."""
        return self

    def row_fields(self) -> dict[str, Any]:
        """Return a copy of the `data_source`, `ground_truth` and `extra_info` of the case's row."""
        return asdict(self._row_fields)

    def with_answer(self: AnyCase, ground_truth: Any, **fields: Any) -> AnyCase:
        """Return a copy with another right answer, which `row_fields` gives too, and with other fields changed."""
        case = self.model_copy(update={"ground_truth": ground_truth, **fields})
        case._row_fields = replace(self._row_fields, ground_truth=ground_truth)
        return case

    def task_fields(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(Case.model_fields))
