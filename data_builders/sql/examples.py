"""The cases of questions about a database, with their templates and SFT dialogues."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from data_builders.dataset import Dataset, Example, Turn, dialogue_of
from data_builders.reader import Row
from envs.core.abstaining import ABSTAIN
from envs.core.errors import UserError
from envs.sql.case import DatabaseFile, Rules, SqlCase
from envs.sql.env import TextToSql
from envs.sql.replies import SUBMIT, Move
from rewards.sql_text import template


@dataclass(frozen=True)
class Question:
    place: str
    id: str
    text: str
    sql: str
    """It is empty if the database cannot answer the question."""
    split: str | None = None
    group: str = ""
    info: Mapping[str, str] = field(default_factory=dict)

    @property
    def template(self) -> str:
        """Return the name that the question shares with its paraphrases. An unanswerable one is its own template."""
        text = template(self.sql) or " ".join(self.text.casefold().split())
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]

    @property
    def patient(self) -> str:
        """Return the unit of splits and intervals. A source's own splits may share a template, and stay as they are."""
        return f"{self.split}-{self.template}" if self.split in ("val", "test") else self.template


def demonstration(case: SqlCase, env: TextToSql) -> list[Turn]:
    """Return a case's SFT dialogue: it tries the gold query, reads its result and submits, or abstains at once."""
    opening, sql = env.opening(case), case.ground_truth
    if not sql or not env.config.max_queries:
        return dialogue_of(opening, str(Move(sql)) if sql else ABSTAIN)
    result = env.feedback(env.database(case).run(sql), tries=1)
    tried = dialogue_of(opening, str(Move(sql, final=False)))
    return [*tried, Turn("user", result), Turn("assistant", SUBMIT, train=True)]


def add_questions(
    data: Dataset, questions: Iterable[Question], file: DatabaseFile, rules: Rules, env: TextToSql, skip: bool = False
) -> Dataset:
    """Add a case for each question. One whose gold query fails is an error, unless `skip`."""
    skipped = []
    for each in questions:
        try:
            with Row(each.place, {}).parsing():
                names: dict[str, Any] = {"id": each.id, "patient": each.patient, "group": each.group or None}
                case = SqlCase(**names, question=each.text, ground_truth=each.sql, database=file, rules=rules)
                if each.sql and (error := env.database(case).run(each.sql).error):
                    advice = "Mend it, raise env.limits if it exceeds them, or add --skip_bad_rows"
                    raise ValueError(f"its query fails on {file.name}: {error.rstrip('.')}. {advice}")
        except UserError as problem:
            if not skip or not str(problem).startswith(each.place):
                raise
            skipped.append(str(problem).partition(". Mend it")[0])
            continue
        data.counts["unanswerable questions"] += not each.sql
        data.state_split(each.place, case.patient, each.split)
        data.examples.append(
            Example(case, env.opening(case), [demonstration(case, env)], info=each.info, text=each.text)
        )
    if skipped:
        data.counts["bad rows skipped"] = len(skipped)
        data.notes += [f"Skipped {each.rstrip('.')}." for each in skipped[:10]]
    if not data.examples:
        raise UserError("No question is left." + "".join(f" The first was skipped so: {each}" for each in skipped[:1]))
    return data
