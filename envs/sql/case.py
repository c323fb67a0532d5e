"""The SQL case: a question, its gold query if it has one, and how to find the database."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field

from envs.core.case import DATA_FOLDER, Case, Text

Rules = Literal["plain", "ehrsql"]


class DatabaseFile(BaseModel, frozen=True):
    """What identifies a database, and where it was when the data was built."""

    name: str
    sha256: str = ""
    path: str = ""
    relative_path: str = ""
    """From the folder of the data files."""
    sample_seed: int | None = None
    """If set, there is no file: it is the synthetic database that this seed generates."""


class SqlCase(Case):
    question: Text
    ground_truth: str
    """The gold query. It is empty if the database cannot answer the question."""
    database: DatabaseFile
    rules: Rules = "plain"
    """How queries are run and their results compared. `ehrsql` is as that data set's scorer does."""
    data_folder: str = Field(default="", exclude=True)
    """Where the case's file is now. It is not stored."""

    @classmethod
    def fields_beside_reward_model(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return {"data_folder": row.get(DATA_FOLDER) or ""}
