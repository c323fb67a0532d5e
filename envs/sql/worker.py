"""The process that runs untrusted SQL, which can read one database and do nothing else.

It is a process because SQLite's heap limit holds for a whole one, and because only a signal ends a single long step,
such as `instr` on huge strings. It imports only the standard library, and so starts at once.
"""

import marshal
import math
import re
import resource
import signal
import sqlite3
import string
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from rewards.sql_results import ehrsql_rows, plain_rows, row_hashes

HASH = "medrl_hash"
"""The SQL function that gives a number for any values. Only an altered copy's views may call it."""
_CLOCKED = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")
_CURRENT = {"current_date": slice(10), "current_time": slice(11, 19), "current_timestamp": slice(19)}
_NAMES = """
abs char coalesce concat concat_ws format glob hex if ifnull iif instr length like likelihood likely lower ltrim max min
nullif octet_length printf quote replace round rtrim sign soundex substr substring trim typeof unhex unicode unlikely
upper avg count group_concat median string_agg sum total row_number rank dense_rank percent_rank cume_dist ntile lag
lead first_value last_value nth_value acos acosh asin asinh atan atan2 atanh ceil ceiling cos cosh degrees exp floor ln
log log10 log2 mod pi pow power radians sin sinh sqrt tan tanh trunc -> ->> json json_array json_object
json_array_length json_extract json_group_array json_group_object json_quote json_type json_valid match
"""
_FUNCTIONS = frozenset((*_NAMES.split(), *_CLOCKED, *_CURRENT))
"""Those whose result depends only on their arguments, and on the clock, which stands still."""
_TABLE_FUNCTIONS = ("json_each", "json_tree")
_READS_CLOCK = re.compile(r"(?i)\bnow\b|current_|(?:date|time|day|epoch)\s*\(\s*\)|strftime\s*\(\s*'[^']*'\s*\)")
_LIMITS = {
    sqlite3.SQLITE_LIMIT_LENGTH: 10**6,
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 10**5,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 1000,
    sqlite3.SQLITE_LIMIT_VDBE_OP: 10**5,
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
    sqlite3.SQLITE_LIMIT_WORKER_THREADS: 0,
}
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_STEPS_A_CALL = 10_000
_BYTES_A_CELL = 100
"""About what Python needs to hold and compare a cell, beside its content."""
_WALL_TO_CPU = 10
_ERROR_CHARACTERS = 200
TOO_MANY_STEPS, TOO_LONG, TOO_MUCH_MEMORY, TOO_MANY_ROWS = OVER_LIMITS = (
    "the query takes too many steps",
    "the query takes too long",
    "the query needs too much memory",
    "the result has too many rows",
)


class _Refused(Exception):
    """A query broke a limit."""


class _Connection:
    def __init__(self, uri: str, script: str, now: str | None) -> None:
        """Open a file's URI, or else build a database in memory by a script. With `now`, the clock stands there."""
        self.sqlite = sqlite3.connect(uri or ":memory:", uri=True, isolation_level=None, cached_statements=0)
        self.sqlite.text_factory = partial(bytes.decode, errors="backslashreplace")
        self.sqlite.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA cache_size = -16000; {script}")
        self.sqlite.create_function(HASH, -1, lambda *values: zlib.crc32(repr(values).encode()), deterministic=True)
        listed = self.sqlite.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
        self._readable = {folded(name) for (name,) in listed} | {"sqlite_master", "sqlite_schema", *_TABLE_FUNCTIONS}
        views = self.sqlite.execute("SELECT sql FROM sqlite_master WHERE type = 'view'").fetchall()
        self.views_read_clock = any(_READS_CLOCK.search(sql) for (sql,) in views)
        # A virtual table looks like a write to the authoriser when it is first used, so that use is here.
        virtual = self.sqlite.execute("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%'").fetchall()
        for name in (*_TABLE_FUNCTIONS, *(name for (name,) in virtual)):
            with suppress(sqlite3.Error):
                self.sqlite.execute(f"SELECT * FROM {quoted(name)} LIMIT 0")
        self._shadowed: set[str] = set()
        self.reads: set[tuple[str, str]] = set()
        if now:
            self._stop_clock(now)
        for limit, value in _LIMITS.items():
            self.sqlite.setlimit(limit, value)

    def _stop_clock(self, now: str) -> None:
        """Make the present one moment for all queries. No text is rewritten, since 'now' may be a value in the data."""
        real = sqlite3.connect(":memory:")

        def call(name: str, *given: Any) -> Any:
            values = [now if isinstance(each, str) and each.lower() == "now" else each for each in given]
            values += [now] * (len(values) == (name == "strftime"))
            return real.execute(f"SELECT {name}({', '.join('?' * len(values))})", values).fetchone()[0]

        for name in _CLOCKED:
            self.sqlite.create_function(name, -1, partial(call, name), deterministic=True)
        for name, part in _CURRENT.items():
            self.sqlite.create_function(name, 0, partial(now.__getitem__, part), deterministic=True)

    def _authorise(self, action: int, first: str | None, second: str | None, schema: str | None, view: Any) -> int:
        if action == sqlite3.SQLITE_READ:
            table = folded(str(first))
            self.reads.add((table, folded(second or "")))
            # A count of rows names no schema and no column, also where they are a WITH clause's rows.
            counted = schema is None and not second and not table.startswith(("pragma_", "sqlite_", "dbstat"))
            allowed = table in self._readable or counted
        elif action == sqlite3.SQLITE_FUNCTION:
            allowed = second in _FUNCTIONS or (second == HASH and bool(self._shadowed))
        else:
            allowed = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    @contextmanager
    def guarded(self, views: Sequence[tuple[str, str]], steps: int) -> Iterator[None]:
        """Allow only reading, for so many steps. Each view is a table's name and the definition that shadows it."""
        calls = iter(range(math.ceil(steps / _STEPS_A_CALL)))
        try:
            for name, definition in views:
                self.sqlite.execute(f"CREATE TEMP VIEW {quoted(name)} {definition}")
                self._shadowed.add(name)
            self.reads = set()
            self.sqlite.set_authorizer(self._authorise)
            self.sqlite.set_progress_handler(lambda: next(calls, None) is None, _STEPS_A_CALL)
            yield
        finally:
            self.sqlite.set_authorizer(None)
            self.sqlite.set_progress_handler(None, 0)
            while self._shadowed:
                self.sqlite.execute(f"DROP VIEW temp.{quoted(self._shadowed.pop())}")


_connection = cache(_Connection)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def folded(name: str) -> str:
    """Return a name in lower case as SQLite has it, to which Ä and ä are different letters."""
    return name.translate(_ASCII_LOWER)


def _fetched(cursor: sqlite3.Cursor, max_rows: int, max_bytes: int) -> list[tuple[Any, ...]]:
    rows = []
    for row in cursor:
        rows.append(row)
        max_bytes -= sum(_BYTES_A_CELL + (len(cell) if isinstance(cell, str | bytes) else 0) for cell in row)
        if len(rows) > max_rows:
            raise _Refused(TOO_MANY_ROWS)
        if max_bytes < 0:
            raise MemoryError
    return rows


def _shown(cell: Any, characters: int | None) -> Any:
    """Return a cell as JSON can hold it."""
    if isinstance(cell, bytes) or cell in (math.inf, -math.inf):
        cell = f"x'{cell.hex()}'" if isinstance(cell, bytes) else str(cell)
    return f"{cell[:characters]}..." if isinstance(cell, str) and characters and len(cell) > characters else cell


def _run(connection: _Connection, request: dict[str, Any], limits: dict[str, Any]) -> dict[str, Any]:
    with connection.guarded(request["views"], limits["steps"]):
        cursor = connection.sqlite.execute(request["sql"])
        try:
            if cursor.description is None or re.match(r"(?is)(?:\s|;|--.*?\n|/\*.*?\*/)*+explain\b", request["sql"]):
                raise _Refused("there is no SELECT statement")
            columns = [_shown(each[0], request["characters"]) for each in cursor.description]
            rows = _fetched(cursor, limits["rows"], limits["megabytes"] * 2**20)
        finally:
            cursor.close()
    compared = ehrsql_rows if request["rules"] == "ehrsql" else plain_rows
    return {
        "columns": columns,
        "rows": [[_shown(cell, request["characters"]) for cell in row] for row in rows[: request["shown"]]],
        "count": len(rows),
        "hashes": row_hashes(compared(rows)),
        "reads": sorted(connection.reads),
    }


def _answer(request: dict[str, Any], limits: dict[str, Any]) -> dict[str, Any]:
    try:
        connection = _connection(*request["source"], None)
        if connection.views_read_clock or _READS_CLOCK.search(f"{request['sql']} {request.get('views')}"):
            connection = _connection(*request["source"], request["now"])
    except (sqlite3.Error, MemoryError) as error:
        return {"unopened": str(error)}
    try:
        if request["trusted"]:
            return {"rows": connection.sqlite.execute(request["sql"]).fetchall()}
        return _run(connection, request, limits)
    except MemoryError:
        return {"error": TOO_MUCH_MEMORY}
    except (sqlite3.Error, _Refused, ValueError) as error:
        text = {"interrupted": TOO_MANY_STEPS, "not authorized": "only SELECT is allowed"}
        return {"error": text.get(str(error), str(error))[:_ERROR_CHARACTERS]}


def serve() -> None:
    """Answer the requests on the standard input until it ends. The first holds the limits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for timer in (signal.SIGPROF, signal.SIGALRM):  # Either ends the process, whatever its parent had set.
        signal.signal(timer, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGPROF, signal.SIGALRM))
    limits = marshal.load(sys.stdin.buffer)
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {limits['megabytes'] * 2**20:d}")
    with suppress(ValueError, OSError):  # This covers Python's copies of the cells. macOS refuses it.
        resource.setrlimit(resource.RLIMIT_AS, ((4 * limits["megabytes"] + 256) * 2**20,) * 2)
    with suppress(EOFError, BrokenPipeError):
        while request := marshal.load(sys.stdin.buffer):
            signal.setitimer(signal.ITIMER_PROF, limits["seconds"])
            signal.setitimer(signal.ITIMER_REAL, limits["seconds"] * _WALL_TO_CPU)
            answer = _answer(request, limits)
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            sys.stdout.buffer.write(marshal.dumps(answer))
            sys.stdout.buffer.flush()
