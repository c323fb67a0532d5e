"""Define a case, which is one example of a data set, and read it from a veRL row."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, StringConstraints

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
NESTED_FIELDS = "nested_fields_json"
"""This field holds the lists and mappings of a user's case. A parquet column would give every row the keys of all."""
AnyCase = TypeVar("AnyCase", bound="Case")


class Case(BaseModel):
    """A case is one example of a data set. Subclasses add the task's fields, which a row keeps in `reward_model`."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: Text
    patient: Text
    """Splits and confidence intervals never divide a patient."""
    group: str | None = None
    """Results are also reported by group, such as a disease category."""

    @classmethod
    def from_row(cls: type[AnyCase], row: Mapping[str, Any]) -> AnyCase:
        info = row.get("extra_info") or {}
        sample_id = info.get("sample_id", info.get("index"))
        identity = {"id": sample_id, "patient": info.get("patient") or sample_id, "group": info.get("group")}
        fields = dict(row.get("reward_model") or {})
        fields |= json.loads(fields.pop(NESTED_FIELDS, None) or "{}")
        return cls.model_validate({**fields, **identity, **cls.fields_beside_reward_model(row)})

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def unmixed(self) -> "Case":
        """Return the case as its own task defines it, without the wrapper that a run with several tasks adds."""
        return self

    def task_fields(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(Case.model_fields))
