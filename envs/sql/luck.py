"""Tell a query that works out the right result from one that gives it by luck."""

from envs.sql.copies import altered_copies
from envs.sql.database import Database, Result
from envs.sql.worker import OVER_LIMITS
from rewards.sql_text import canonical, conditions, tokens, without_main


def is_lucky(database: Database, sql: str, gold: str) -> bool:
    """Return whether a query with the gold's result fails to follow it on a copy where that result changes."""
    if canonical(sql) == canonical(gold):
        return False
    sql, gold, is_tested = without_main(sql), without_main(gold), False
    original = database.run(gold)
    for copy in altered_copies(database, gold):
        if (right := database.run(gold, copy)).error or _are_alike(right, original):
            continue
        if (given := database.run(sql, copy)).error in OVER_LIMITS:  # A copy lacks some indexes, and is slower.
            continue
        if not _are_alike(given, right):
            return True
        is_tested = True
    return not is_tested and not _asks_the_same(database, sql, gold)


def _are_alike(one: Result, other: Result) -> bool:
    """Compare results on a copy, where honest queries may differ in repeated rows, and in how they find nothing."""
    return (one.is_nothing and other.is_nothing) or (not one.error and set(one.hashes) == set(other.hashes))


def _asks_the_same(database: Database, sql: str, gold: str) -> bool:
    """Return whether a query reads one of the gold's tables, and names the values that the gold compares with."""
    given, wanted = ({table for table, _ in database.run(each).reads} for each in (sql, gold))
    compared = (token for _, condition in conditions(gold) for token in tokens(condition))
    values = (token[0].strip("'%").lower() for token in compared if token.lastgroup in ("text", "number"))
    return bool(given & wanted or not wanted) and all(value in sql.lower() for value in values if len(value) > 1)
