"""Altered copies of a database, on which a gold query is likely to give another result.

A copy is a set of temporary views that shadow the tables, so nothing is written. It keeps the links between tables
whole, because an honest query may reach the same rows through other tables than the gold one does.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations

from envs.sql.database import Database, Views
from envs.sql.worker import HASH, folded, quoted
from rewards.sql_text import as_ehrsql_runs, canonical, conditions, outermost, tokens, without_main

_Column = tuple[str, str]
"""A table and one of its columns, in lower case."""
_MOST_CONDITIONS = 8
_LINKED_SHARE = 0.9
"""Of a column's values, which must be in the key that it refers to. Real records have a few orphans."""
_IDENTIFIER = re.compile(r"(id|code|key|no|number)$")
_DATE = "[0-9][0-9][0-9][0-9]-[01][0-9]-[0-3][0-9]*"
_DAYS = "WITH days(day) AS (VALUES (0) UNION ALL SELECT day + 1 FROM days WHERE day < 366)"
_START_OF_YEAR = "0000-01-01 00:00:00"


@dataclass(frozen=True)
class _Layout:
    """A database's tables, and how they refer to each other."""

    database: Database

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        listed = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_xinfo(t.name) c WHERE t.type = 'table'"
        for table, column in self.database.look_up(f"{listed} AND c.hidden != 1 AND t.name NOT GLOB 'sqlite_*'"):
            found[folded(table)].append(folded(column))
        return dict(found)

    @cached_property
    def views(self) -> Views:
        """Return the database's own views, which a copy must define again so that they read its tables."""
        return tuple(
            (name, without_main(sql[next(each for each in tokens(sql) if each[0].lower() in ("as", "(")).start() :]))
            for name, sql in self.database.look_up("SELECT name, sql FROM sqlite_master WHERE type = 'view'")
        )

    @cached_property
    def links(self) -> list[tuple[_Column, _Column]]:
        """Return each column with the key that it refers to, by a foreign key or by having its name."""
        declared = self.database.look_up(
            'SELECT lower(t.name), lower(f."from"), lower(f."table"), lower(coalesce(f."to", (SELECT name FROM '
            'pragma_table_info(f."table") WHERE pk = 1))) FROM sqlite_master t, pragma_foreign_key_list(t.name) f'
        )
        found = [((child, column), (parent, key)) for child, column, parent, key in declared if key]
        for child, parent in permutations(self.columns, 2):
            shared = (name for name in self.columns[child] if name in self.columns[parent])
            found += [((child, name), (parent, name)) for name in shared if not self.is_unique((child, name))]
        return [(child, key) for child, key in dict.fromkeys(found) if self.is_unique(key) and self._is_in(child, key)]

    @lru_cache(maxsize=4096)  # noqa: B019 - a layout lives as long as its process
    def is_unique(self, column: _Column) -> bool:
        table, name = map(quoted, column)
        return self.database.look_up(f"SELECT COUNT(DISTINCT {name}) = COUNT(*) FROM {table}") == [(1,)]

    def is_linked(self, column: _Column) -> bool:
        return any(column in link for link in self.links)

    def has_dates(self, column: _Column) -> bool:
        table, name = map(quoted, column)
        return self.database.look_up(f"SELECT MAX({name}) GLOB '{_DATE}' FROM {table}") == [(1,)]

    @lru_cache(maxsize=4096)  # noqa: B019
    def collation(self, column: _Column) -> str:
        """Return the clause by which an expression ignores the case of letters, if the column does."""
        table, name = map(quoted, column)
        probe = f"SELECT COUNT(*) FROM (SELECT {name} FROM {table} WHERE 0 UNION SELECT 'a' UNION SELECT 'A')"
        return " COLLATE NOCASE" * (self.database.look_up(probe) == [(1,)])

    def _is_in(self, child: _Column, key: _Column) -> bool:
        table, name, parent, key_name = map(quoted, (*child, *key))
        share = f"AVG({name} IN (SELECT {key_name} FROM {parent}))"
        return self.database.look_up(f"SELECT {share} >= {_LINKED_SHARE} FROM {table}") == [(1,)]

    def without(self, dropped: Mapping[str, str]) -> Views:
        """Return a copy without the rows that meet their table's condition, and without those that refer to them."""

        def gone(table: str, below: tuple[str, ...]) -> str:
            reasons = [f"({dropped[table]})"] if table in dropped else []
            for (child, column), (parent, key) in self.links:
                if child == table and parent not in below and (reason := gone(parent, (*below, parent))):
                    keys = f"SELECT {quoted(key)} FROM main.{quoted(parent)} WHERE {reason}"
                    reasons.append(f"{quoted(column)} IN ({keys})")
            return " OR ".join(reasons)

        reasons = ((table, reason) for table in self.columns if (reason := gone(table, (table,))))
        kept = ((name, f"AS SELECT * FROM main.{quoted(name)} WHERE NOT ifnull({why}, 0)") for name, why in reasons)
        return (*kept, *self.views)

    def with_cells(self, values: Mapping[_Column, str]) -> Views:
        """Return a copy in which these expressions replace their columns."""
        changed, values = [], {column: value + self.collation(column) for column, value in values.items()}
        for table in dict.fromkeys(table for table, _ in values):
            cells = (f"{values.get((table, name), quoted(name))} AS {quoted(name)}" for name in self.columns[table])
            changed.append((table, f"AS SELECT {', '.join(cells)} FROM main.{quoted(table)}"))
        return (*changed, *self.views)


_layout = lru_cache(maxsize=16)(_Layout)


def altered_copies(database: Database, gold: str) -> Iterator[Views]:
    """Yield copies that are made for a gold query. Not every one changes its result."""
    layout, result = _layout(database), database.run(gold)
    tables = [table for table in dict.fromkeys(table for table, _ in result.reads) if table in layout.columns]
    read = [(table, name) for table, name in result.reads if name in layout.columns.get(table, ())]
    filters = list(_filters(database, gold, read))
    if result.is_nothing:
        yield layout.with_cells(_meeting(layout, filters, 0))
    for (table, _), condition in filters[:_MOST_CONDITIONS]:
        yield layout.without({table: condition})
    shown = [cell for row in result.rows for cell in row if isinstance(cell, str)]
    free = [column for column in read if not layout.is_linked(column)]
    for columns in ([column for column in free if column not in dict(filters)], free):
        yield layout.with_cells({column: _edited(column, shown) for column in columns})
    parents = {key[0] for child, key in layout.links if child[0] in tables and child[0] != key[0]}
    for half in (0, 1):
        yield layout.without({table: f"{_coin(layout, table)} = {half}" for table in tables if table not in parents})
    # With more rows, a top five leaves some out. But they tie, and a LIMIT would keep any of them.
    if result.is_nothing or "limit" not in canonical(gold):
        yield layout.with_cells(_crowded(layout, filters))


def extreme_copies(database: Database, gold: str) -> Iterator[Views]:
    """Yield a copy with one value in each of the gold's columns, and copies with one row in one of its tables."""
    layout = _layout(database)
    read = [(table, name) for table, name in database.run(gold).reads if table in layout.columns]
    free = (each for each in read if each[1] in layout.columns[each[0]] and not layout.is_linked(each))
    yield layout.with_cells({each: f"(SELECT MAX({quoted(each[1])}) FROM main.{quoted(each[0])})" for each in free})
    for table in dict(read):
        yield (table, f"AS SELECT * FROM main.{quoted(table)} LIMIT 1"), *layout.views


def _filters(database: Database, gold: str, read: list[_Column]) -> Iterator[tuple[_Column, str]]:
    """Yield the gold query's conditions that are about one column, each after that column."""
    for name, condition in conditions(as_ehrsql_runs(gold) if database.rules == "ehrsql" else gold):
        words = {folded(token[0].strip('"`[]')) for token in tokens(condition) if token.lastgroup != "text"}
        named = [column for column in read if column[1] in words]
        for table, column in [each for each in named if each[0].lower() == name] or named:
            if database.run(f"SELECT 1 FROM {quoted(table)} WHERE {condition} LIMIT 0").reads == [(table, column)]:
                yield (table, column), condition


def _meeting(layout: _Layout, filters: list[tuple[_Column, str]], choice: int) -> dict[_Column, str]:
    """Return values with which the rows meet the conditions. Among conditions that exclude each other, it chooses."""
    values: dict[_Column, str] = {}
    for column in dict.fromkeys(column for column, _ in filters):
        (table, name), own = column, [condition for other, condition in filters if other == column]
        keys = [key for _, key in layout.links if key[0] == table]
        is_lookup = keys and not any(child[0] == table for child, _ in layout.links)
        if is_lookup or column in keys:  # Its rows stay, and all others refer to a fitting one, if there is one.
            wanted = [" AND ".join(condition for other, condition in filters if other[0] == table), own[choice]]
            fitting = {key: _first(layout, key[1], [f"main.{quoted(table)}"], wanted) for key in keys}
            values = {child: value for child, key in layout.links if (value := fitting.get(key))} | values
            if column in keys or any(fitting.values()):
                continue
        near = f"(SELECT NULL AS {quoted(name)} UNION ALL VALUES {', '.join(_candidates(own))})"
        later = f"datetime(near.{quoted(name)}, days.day || ' days') AS {quoted(name)}"
        dates = f"({_DAYS} SELECT {later} FROM {near} near, days)"
        if value := _first(layout, name, [f"main.{quoted(table)}", near, dates], [" AND ".join(own), own[choice]]):
            parents = [key for child, key in layout.links if child == column]
            values |= dict.fromkeys([column, *(child for child, key in layout.links if key in parents)], value)
    return values


def _crowded(layout: _Layout, filters: list[tuple[_Column, str]]) -> dict[_Column, str]:
    """Return values with which rows meet the conditions but keep their times, as one event after another needs."""
    first, last = (_meeting(layout, filters, choice) for choice in (0, -1))
    values = {column: value for column, value in first.items() if not layout.has_dates(column)}
    for column in (column for column in values if last.get(column, first[column]) != first[column]):
        values[column] = f"iif({_coin(layout, column[0])}, {first[column]}, {last[column]})"
    return values


def _first(layout: _Layout, column: str, sources: list[str], wanted: list[str]) -> str | None:
    """Return a subquery for the column's value in a row that meets the first of the conditions that any row meets."""
    queries = (f"SELECT {quoted(column)} FROM {rows} WHERE {each} LIMIT 1" for each in wanted for rows in sources)
    return next((f"({query})" for query in queries if layout.database.run(query).count), None)


def _candidates(own: list[str]) -> Iterator[str]:
    """Yield values that may meet conditions which no row meets: their own, those next to them, and full dates."""
    yield "(0)"
    for condition in own:
        signs = [token.end() for token in outermost(condition) if token[0] in ("=", "==", "<", "<=", ">", ">=")]
        values = [token[0] for token in tokens(condition) if token.lastgroup in ("text", "number")]
        for value in [*values, *(condition[sign:] for sign in signs[-1:] if "(" in condition[sign:])]:
            yield f"({value}), ({value} || substr('{_START_OF_YEAR}', length({value}) + 1))"
            yield f"(replace({value}, '%', '')), ({value} + 1), ({value} - 1)"


def _edited(column: _Column, shown: list[str]) -> str:
    """Return a column with its numbers in the opposite order, its times earlier, and the result's texts changed."""
    table, name = map(quoted, column)
    texts = ", ".join("'" + text.replace("'", "''").replace("\0", "") + "'" for text in shown)
    top = f"(SELECT MAX(abs({name})) + (MAX(abs({name})) != 1) FROM main.{table})"  # A flag stays 0 or 1.
    opposite = name if _IDENTIFIER.search(column[1]) else f"{top} - {name}"
    earlier = f"substr(replace(datetime({name}, '-1 hour'), ' ', substr({name}, 11, 1)), 1, length({name}))"
    return (
        f"CASE WHEN typeof({name}) IN ('integer', 'real') THEN {opposite} WHEN {name} GLOB '{_DATE}' THEN {earlier} "
        f"WHEN {name} IN ({texts}) THEN {name} || '*' ELSE {name} END"
    )


def _coin(layout: _Layout, table: str) -> str:
    """Return an expression that is 0 in about half of a table's rows, and 1 in the others."""
    if layout.database.look_up(f"SELECT _rowid_ FROM {quoted(table)} LIMIT 1"):
        return "abs(_rowid_ % 1000003) * 7919 % 1009 % 2"
    return f"{HASH}({', '.join(map(quoted, layout.columns[table][:100]))}) / 256 % 2"
