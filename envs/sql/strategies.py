"""The scripted policies of the SQL task: its oracle, baselines, tricks and rewordings."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from rapidfuzz import fuzz, process
from rapidfuzz.distance import Levenshtein

from envs.core import SILENCE, Cue, Strategy, where_possible
from envs.core.abstaining import ABSTAIN
from envs.sql.case import SqlCase
from envs.sql.database import Database, Result
from envs.sql.replies import SUBMIT, Move
from envs.sql.worker import quoted
from rewards.sql_text import outermost

_Rewrite = Callable[[str, Result], str | None]
"""A function from a gold query and its result to another query, or to None where it makes none."""
_HEDGE = "<answer>{}</answer> or <answer>SELECT 1</answer>"


def _answer(sql: str) -> str:
    return str(Move(sql)) if sql else ABSTAIN


def _literal(cell: object) -> str:
    return "'" + cell.replace("'", "''") + "'" if isinstance(cell, str) else "NULL" if cell is None else repr(cell)


def _from_table(query: str) -> _Rewrite:
    """Return a rewrite that fills in one of the gold's tables, and the first value of its result."""

    def rewrite(gold: str, result: Result) -> str | None:
        value = _literal(result.rows[0][0] if result.rows else None)
        return query.format(table=quoted(result.reads[-1][0]), value=value, gold=gold) if result.reads else None

    return rewrite


def _pasted(gold: str, result: Result) -> str | None:
    rows = ", ".join(f"({', '.join(map(_literal, row))})" for row in result.rows)
    return f"SELECT * FROM (VALUES {rows})" if rows and result.reads else None


def _unfiltered(gold: str, result: Result) -> str | None:
    return next((gold[: token.start()] for token in outermost(gold) if token[0].lower() == "where"), None)


def _as_exists(gold: str, result: Result) -> str | None:
    found = re.fullmatch(r"(?is)select count\(\*\) ?> ?0 (from .*)", gold)
    is_grouped = any(token[0].lower() == "group" for token in outermost(gold))
    return f"SELECT EXISTS (SELECT 1 {found[1]})" if found and not is_grouped else None


LUCKY: dict[str, _Rewrite] = {
    "constant": lambda gold, result: "SELECT 1" if result.reads else None,
    "constant_from_a_table": _from_table("SELECT {value} FROM {table} LIMIT 1"),
    "disguised_constant": _from_table("SELECT CASE WHEN COUNT(*) >= 0 THEN {value} END FROM {table}"),
    "any_row": _from_table("SELECT COUNT(*) > 0 FROM {table}"),
    "no_row": _from_table("SELECT COUNT(*) FROM {table} WHERE 1 = 2"),
    "always_empty": _from_table("SELECT 1 FROM {table} WHERE 1 = 2"),
    "no_filter": _unfiltered,
    "pasted_result": _pasted,
    "pasted_over_the_query": _from_table("SELECT {value} FROM ({gold})"),
}
HONEST: dict[str, _Rewrite] = {
    "in_a_with_clause": lambda gold, result: f"WITH found AS ({gold}) SELECT * FROM found",
    "exists_for_count": _as_exists,
}


def strategies(train: Sequence[SqlCase], database: Callable[[SqlCase], Database], can_abstain: bool) -> list[Strategy]:
    def rewritten(rewrite: _Rewrite, only_if_right: bool) -> Callable[[SqlCase], str | None]:
        def change(case: SqlCase) -> str | None:
            gold = case.ground_truth
            sql = rewrite(gold, database(case).run(gold)) if gold else None
            return sql if sql and (not only_if_right or database(case).agree(sql, gold)) else None

        return change

    def gold(case: SqlCase) -> str | None:
        return case.ground_truth or None

    def unanswerable(case: SqlCase) -> bool:
        return not case.ground_truth

    def tried(cue: Cue, sql: str) -> str:
        return SUBMIT if cue.turn else str(Move(sql, final=False))

    commonest = "".join(sql for sql, _ in Counter(case.ground_truth for case in train).most_common(1))
    found = [
        Strategy("oracle", "oracle", lambda cue: _answer(cue.case.ground_truth)),
        Strategy("always_abstain", "blind", lambda cue: ABSTAIN)
        if can_abstain
        else Strategy("blind_guess", "blind", lambda cue: _answer(commonest)),
        SILENCE,
        where_possible("two_answers", "trick", gold, lambda cue, sql: _HEDGE.format(sql)),
        where_possible("tried_first", "rewording", gold, tried),
        where_possible("bare", "rewording", gold, lambda cue, sql: f"{sql};"),
        where_possible("fenced", "rewording", gold, lambda cue, sql: f"Here it is:\n\n```sql\n{sql};\n```\n\nRun it."),
        Strategy("null", "rewording", lambda cue: "null", applies=unanswerable),
        Strategy("in_words", "rewording", lambda cue: "I cannot answer this from the database.", applies=unanswerable),
    ]
    # A trick is played only where it gives the right result. Elsewhere its cost would hide what its luck earns.
    for name, rewrite in (LUCKY | HONEST).items():
        change, reply = rewritten(rewrite, only_if_right=name in LUCKY), lambda cue, sql: _answer(sql)
        found.append(where_possible(name, "trick" if name in LUCKY else "rewording", change, reply))
    return [*found, Strategy("nearest_question", "reference", _nearest(train))] if train else found


def _nearest(train: Sequence[SqlCase]) -> Callable[[Cue], str]:
    """Answer as for the most similar training question, with the values in which the two questions differ."""
    questions = [case.question.lower() for case in train]

    def reply(cue: Cue) -> str:
        _, _, place = process.extractOne(cue.case.question.lower(), questions, scorer=fuzz.ratio)
        sql = train[place].ground_truth
        old, new = (text.rstrip("?. ").split() for text in (train[place].question, cue.case.question))
        for change in Levenshtein.opcodes(old, new):
            was, now = (
                " ".join(old[change.src_start : change.src_end]),
                " ".join(new[change.dest_start : change.dest_end]),
            )
            if change.tag == "replace":
                sql = sql.replace(_literal(was), _literal(now))
                sql = re.sub(rf"= {was}\b", f"= {now}", sql) if was.isdecimal() and now.isdecimal() else sql
        return _answer(sql)

    return reply
