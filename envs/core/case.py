"""Define a case, which is one example of a data set, and read it from a veRL row."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, PrivateAttr, StringConstraints

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
NESTED_FIELDS = "nested_fields_json"
"""The field for the lists and mappings of a user's case. A parquet column would give every row the keys of all."""
PSEUDONYMS = "pseudonyms"
"""The loader gives a row this entry: the function from an id to its pseudonym."""
DATA_FOLDER = "datafolder"
"""The loader gives a row this entry too: the folder of its file, from which a case may find other files."""
AnyCase = TypeVar("AnyCase", bound="Case")
_DISTINCTIVE_LENGTH = 4


def masked(text: str, pseudonyms: Mapping[str, str]) -> str:
    """Replace the ids in a message. A short one could be any number or word, and is replaced only after "case"."""
    for name in sorted(pseudonyms, key=len, reverse=True):
        if name in text:
            before = r"(?<![^\W_])" if len(name) >= _DISTINCTIVE_LENGTH else "(?<=[Cc]ase )"
            text = pseudonyms[name].join(re.split(rf"{before}{re.escape(name)}(?![^\W_])", text))
    return text


@dataclass(frozen=True)
class _RowFields:
    """The parts of a case's row that veRL's reward functions take, and its pseudonyms. Equal cases stay equal."""

    data_source: str | None = field(default=None, compare=False)
    ground_truth: Any = field(default=None, compare=False)
    extra_info: dict[str, Any] = field(default_factory=dict, compare=False)
    pseudonyms: tuple[str, str] | None = field(default=None, compare=False)


class Case(BaseModel):
    """One example of a data set. Subclasses add the task's fields, which a row keeps in `reward_model`."""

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
        pseudonyms = (pseudonym(case.id), pseudonym(case.patient)) if (pseudonym := row.get(PSEUDONYMS)) else None
        case._row_fields = _RowFields(row.get("data_source"), fields.get("ground_truth"), dict(info), pseudonyms)
        return case

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    def unmixed(self) -> "Case":
        """Return the case as its own task defines it, without the wrapper that a run with several tasks adds."""
        return self

    def is_from(self, data_source: str | None) -> bool:
        return self._row_fields.data_source == data_source

    def row_fields(self) -> dict[str, Any]:
        """Return a copy of the `data_source`, `ground_truth` and `extra_info` of the case's row."""
        return {name: value for name, value in asdict(self._row_fields).items() if name != "pseudonyms"}

    def logged_names(self) -> tuple[str, str]:
        """Return what a run's files call the case and its patient: their pseudonyms, if it came from a data file."""
        return self._row_fields.pseudonyms or (self.id, self.patient)

    def logged_as(self: AnyCase, case: str, patient: str) -> AnyCase:
        """Return a copy with these pseudonyms, for a case whose ids are made from another's."""
        copy = self.model_copy()
        copy._row_fields = replace(self._row_fields, pseudonyms=(case, patient))
        return copy

    def without_ids(self, text: str) -> str:
        """Return a message with pseudonyms in place of the case's id, its patient's, and its image's name."""
        names: dict[str, str] = {}
        for case in (self.unmixed(), self):
            logged, logged_patient = case.logged_names()
            image = case._row_fields.extra_info.get("image_path") or case.id
            names |= {str(image): logged, case.patient: logged_patient, case.id: logged}
        return masked(text, names)

    def with_answer(self: AnyCase, ground_truth: Any, **fields: Any) -> AnyCase:
        """Return a copy with another right answer, which `row_fields` gives too, and with other fields changed."""
        case = self.model_copy(update={"ground_truth": ground_truth, **fields})
        case._row_fields = replace(self._row_fields, ground_truth=ground_truth)
        return case

    def task_fields(self) -> dict[str, Any]:
        return self.model_dump(exclude=set(Case.model_fields))
