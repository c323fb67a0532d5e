"""Tell a query that works out the right result from one that gives it by luck."""

from collections.abc import Iterable, Iterator

from envs.sql.copies import altered_copies, extreme_copies
from envs.sql.database import Database, Result, Views
from envs.sql.worker import OVER_LIMITS
from rewards.sql_text import canonical, conditions, tokens, with_ties_broken, without_main


def is_lucky(database: Database, sql: str, gold: str) -> bool:
    """Return whether a query with the gold's result fails to follow it on a copy where that result changes."""
    if canonical(sql) == canonical(gold):
        return False
    sql, gold = without_main(sql), without_main(gold)
    # An extreme copy may break the links between tables, so it decides only where no other does.
    for copies in (altered_copies, extreme_copies):
        trials = _follows(database, sql, gold, copies(database, gold))
        if (first := next(trials, None)) is not None:
            return not (first and all(trials))
    return not _asks_the_same(database, sql, gold)


def _follows(database: Database, sql: str, gold: str, copies: Iterable[Views]) -> Iterator[bool]:
    """Yield, for each copy that can tell, whether the query gives the gold's result there."""
    original = database.run(gold)
    for copy in copies:
        if (right := database.run(gold, copy)).error or _are_alike(right, original):
            continue
        if (given := database.run(sql, copy)).error not in OVER_LIMITS:  # A copy lacks some indexes, and is slower.
            yield _are_alike(given, right) or _is_among_ties(database, given, gold, copy)


def _are_alike(one: Result, other: Result) -> bool:
    """Compare results on a copy, where honest queries may differ in repeated rows, and in how they find nothing."""
    return (one.is_nothing and other.is_nothing) or (not one.error and set(one.hashes) == set(other.hashes))


def _is_among_ties(database: Database, given: Result, gold: str, copy: Views) -> bool:
    """Return whether the gold's LIMIT cuts through a tie on a copy, and a result has the rows at both of its ends."""
    ordered = (with_ties_broken(gold, len(given.columns), way) for way in ("ASC", "DESC"))
    ends = [set(database.run(each, copy).hashes) for each in ordered if each]
    return bool(ends) and ends[0] != ends[1] and ends[0] | ends[1] <= set(given.hashes)


def _asks_the_same(database: Database, sql: str, gold: str) -> bool:
    """Return whether a query reads one of the gold's tables, and names the columns and values that it compares."""
    given, wanted = ({table for table, _ in database.run(each).reads} for each in (sql, gold))
    columns = {column.lower() for _, column in database.run(gold).reads}
    compared = [
        (token.lastgroup, token[0].strip("'%\"`[]").lower()) for _, each in conditions(gold) for token in tokens(each)
    ]
    named = (word for kind, word in compared if kind == "number" or word in columns or (kind == "text" and word[1:]))
    return bool(given & wanted or not wanted) and all(word in sql.lower() for word in named)
