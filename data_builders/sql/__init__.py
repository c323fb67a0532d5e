"""The declaration of the SQL task."""

from typing import ClassVar

from data_builders.task import Display, Source, Task, lazy


class SqlTask(Task):
    env = "envs.sql.env:TextToSql"
    position = 9
    sources: ClassVar = {
        "sql": Source(
            "Questions about a SQLite database: EHRSQL's folder, or your own table of question and sql.",
            "data_builders.sql.sources:build",
            path="file_after_overrides",
        )
    }
    sample = lazy("data_builders.sql.sample:sample")
    unlabelled = lazy("data_builders.sql.sources:unlabelled")
    path_keys = ("database",)
    prediction_options: ClassVar = {
        "database": "For SQL: the SQLite file that the questions are about.",
        "rules": "For SQL: plain, or ehrsql, which is the default for the database in EHRSQL's folder.",
    }
    display = Display(
        side_by_side={
            "query": "The model's query",
            "gold_query": "The gold query",
            "result": "The model's result",
            "gold_result": "The gold result",
        }
    )
