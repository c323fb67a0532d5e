"""The cases of questions about a database, with their templates and SFT dialogues."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rapidfuzz import fuzz, process

from data_builders.dataset import Dataset, Example, Turn, dialogue_of
from data_builders.reader import Row
from envs.core.abstaining import ABSTAIN
from envs.core.errors import UserError
from envs.sql.case import DatabaseFile, Rules, SqlCase
from envs.sql.env import TextToSql
from envs.sql.replies import SUBMIT, Move
from rewards.sql_text import template

_MOST_COMPARED = 5000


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
    rl_only: bool | None = None

    @property
    def template(self) -> str:
        """Return the name that the question shares with its paraphrases. An unanswerable one is its own template."""
        text = template(self.sql) or " ".join(self.text.casefold().split())
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]

    @property
    def patient(self) -> str:
        """Return the unit of splits and intervals. A source's own splits may share a template, and stay as they are."""
        return f"{self.split}-{self.template}" if self.split in ("val", "test") else self.template


def demonstrations(case: SqlCase, env: TextToSql, near_miss: str = "") -> list[list[Turn]]:
    """Return a case's SFT dialogues. It tries the gold query, reads its result and submits, or abstains at once.

    An unanswerable question also abstains after a try of `near_miss`, which is not trained on. RL could otherwise
    never find that a query may be given up.
    """
    opening, sql = env.opening(case), case.ground_truth

    def after_trying(query: str, reply: str) -> list[Turn]:
        tried = Turn("assistant", str(Move(query, final=False)), train=query == sql)
        result = Turn("user", env.feedback(env.database(case).run(query), tries=1))
        return [*map(Turn.of, opening), tried, result, Turn("assistant", reply, train=True)]

    if sql:
        return [after_trying(sql, SUBMIT) if env.config.max_queries else dialogue_of(opening, str(Move(sql)))]
    at_once = dialogue_of(opening, ABSTAIN)
    return [at_once, after_trying(near_miss, ABSTAIN)] if near_miss and env.config.max_queries else [at_once]


def _near_misses(questions: Sequence[Question]) -> dict[str, str]:
    """Return, by an unanswerable question's id, the query of a similar question that SFT is sure to be given."""
    known = [each for each in questions if each.sql and each.split == "train" and not each.rl_only][:_MOST_COMPARED]
    texts = [each.text for each in known]
    return {
        each.id: known[process.extractOne(each.text, texts, scorer=fuzz.ratio)[2]].sql
        for each in questions
        if known and not each.sql
    }


def add_questions(
    data: Dataset, questions: Iterable[Question], file: DatabaseFile, rules: Rules, env: TextToSql, skip: bool = False
) -> Dataset:
    """Add a case for each question. One whose gold query fails is an error, unless `skip`."""
    skipped, questions = [], list(questions)
    near_misses = _near_misses(questions)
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
        dialogues = demonstrations(case, env, near_misses.get(each.id, ""))
        data.examples.append(
            Example(case, env.opening(case), dialogues, info=each.info, text=each.text, rl_only=each.rl_only)
        )
    if skipped:
        data.counts["bad rows skipped"] = len(skipped)
        data.notes += [f"Skipped {each.rstrip('.')}." for each in skipped[:10]]
    if not data.examples:
        raise UserError("No question is left." + "".join(f" The first was skipped so: {each}" for each in skipped[:1]))
    return data
