"""List the usual column names and missing-value markers of users' tables. Every builder reads by these."""

from collections.abc import Hashable
from functools import lru_cache

from rewards.names import name_key

GROUPING = ("patient", "study", "split")
"""These columns decide a row's split. Every builder of a user's own table reads them."""

_OTHER_NAMES = {
    "patient": (
        *("patient_id", "subject_id", "participant_id", "person_id", "deid_patient_id", "pat_id", "pid", "mrn"),
        *("patient_number", "patient_no", "patient_num", "patient_code", "patient_key", "patient_uid"),
    ),
    "study": ("study_id", "study_uid", "study_instance_uid", "accession", "accession_number", "exam_id"),
    "split": ("data_split", "dataset_split", "split_name", "subset", "partition"),
    "image": ("images", "image_path", "image_name", "image_file", "file_name", "file_path", "image_id"),
    "synonym": ("synonyms",),
    "label": ("answer", "class", "class_name"),
}
_SPREADSHEET_ERRORS = ("#value!", "#ref!", "#div/0!", "#name?", "#null!", "#num!")
MISSING = frozenset(
    ("na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "none", r"\n", *_SPREADSHEET_ERRORS)
)
"""R, pandas, databases and spreadsheets write these texts (here in lower case) for a missing value."""


@lru_cache(maxsize=1024, typed=True)
def column_key(name: Hashable) -> str:
    """Return a column's name without case, spaces and punctuation. It is empty for a column that has no name."""
    return key if any(map(str.isalnum, key := name_key(str(name)))) else ""


def usual_keys(name: str) -> tuple[str, ...]:
    """Return the keys of the columns that may hold `name`, the likeliest first."""
    return tuple(map(column_key, (name, *_OTHER_NAMES.get(name, ()))))


def is_missing(cell: object, missing: frozenset[str] = MISSING) -> bool:
    """Return whether a cell's text stands for a missing value. "Na" does not, because it is sodium."""
    return type(cell) is str and len(cell) < 20 and cell.strip() != "Na" and cell.strip().casefold() in missing
