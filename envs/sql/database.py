"""Find a case's database, and run queries on it in worker processes."""

import asyncio
import atexit
import hashlib
import marshal
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache, cached
from pydantic import Field

from envs.core.env import Settings
from envs.core.errors import UserError
from envs.sql.case import DatabaseFile, Rules
from envs.sql.sample_database import script
from envs.sql.worker import TOO_LONG
from rewards.sql_results import same_rows
from rewards.sql_text import as_ehrsql_runs, with_ties_broken

Views = tuple[tuple[str, str], ...]
"""An altered copy of a database: the names of tables, each with the definition of a view that shadows it."""
_Value = TypeVar("_Value")
_WORKERS = 4
_SERVE = "import sys; sys.path.append(sys.argv[1]); from envs.sql.worker import serve; serve()"
_SHOWN_ROWS, _SHOWN_CHARACTERS = 10, 100
_CACHED_CELLS = 10**6
_HEADER, _JOURNAL_HEADER = b"SQLite format 3\0", bytes.fromhex("d9d505f920a163d7")
_NOW = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")


class Limits(Settings):
    steps: int = Field(gt=0)
    seconds: float = Field(gt=0)
    megabytes: int = Field(ge=32)
    rows: int = Field(gt=0)


@dataclass(frozen=True)
class Result:
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    """The first rows, with long cells shortened."""
    count: int = 0
    hashes: Sequence[int] = ()
    """A hash of each row that the rules compare."""
    reads: Sequence[tuple[str, str]] = ()
    """The tables and columns that the query reads, in lower case."""
    error: str | None = None

    @property
    def is_nothing(self) -> bool:
        """Return whether it is how a query says that it found nothing: by no row, by NULL or by 0."""
        return not self.error and self.count <= 1 and all(cell in (None, 0) for row in self.rows for cell in row)


class _Workers:
    """A process's idle workers, by their limits, and the threads that wait for the busy ones."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(_WORKERS, "sql")
        self._idle: dict[Limits, list[subprocess.Popen[bytes]]] = defaultdict(list)
        atexit.register(self._close)

    def ask(self, request: dict[str, Any], limits: Limits, again: bool = True) -> dict[str, Any]:
        try:
            worker, sent = self._idle[limits].pop(), b""
        except IndexError:
            command = [sys.executable, "-I", "-S", "-B", "-c", _SERVE, str(Path(__file__).parents[2])]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            sent = marshal.dumps(limits.model_dump())
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(sent + marshal.dumps(request))
            worker.stdin.flush()
            answer: dict[str, Any] = marshal.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            if (status := _ended(worker)) in (-signal.SIGPROF, -signal.SIGALRM):
                return {"error": TOO_LONG}
            if again:  # Something else may have ended it, which is not the query's fault.
                return self.ask(request, limits, again=False)
            raise RuntimeError(f"the process that runs SQL ended twice, with status {status}") from None
        self._idle[limits].append(worker)
        return answer

    def _close(self) -> None:
        for workers in self._idle.values():
            while workers:
                worker = workers.pop()
                worker.kill()  # A forked process may hold its input open.
                _ended(worker)


def _ended(worker: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), worker:
        pass
    return worker.wait()


@cache
def _workers(process: int) -> _Workers:
    return _Workers()


async def off_the_loop(function: Callable[..., _Value], *arguments: Any) -> _Value:
    """Call a function that runs queries, in a thread."""
    return await asyncio.get_running_loop().run_in_executor(_workers(os.getpid()).threads, function, *arguments)


@dataclass(frozen=True)
class Database:
    """A database, with the rules and limits of its queries. Its methods block."""

    location: Path | int
    """A file, or the seed of the synthetic database."""
    version: tuple[int, int] | None
    rules: Rules
    limits: Limits

    @cached(
        LRUCache(_CACHED_CELLS, lambda result: 100 + len(result.hashes) + 2 * len(result.rows) * len(result.columns)),
        lock=threading.Lock(),
    )
    def run(self, sql: str, views: Views = ()) -> Result:
        """Run untrusted SQL. A group's rollouts repeat their queries, so results are cached."""
        return self.fetch(sql, 1 if views else _SHOWN_ROWS, _SHOWN_CHARACTERS, views)

    def fetch(self, sql: str, shown: int, characters: int | None = None, views: Views = ()) -> Result:
        sql = as_ehrsql_runs(sql) if self.rules == "ehrsql" else sql
        return Result(**self._ask(sql, trusted=False, shown=shown, characters=characters, views=views))

    def look_up(self, sql: str) -> list[tuple[Any, ...]]:
        """Return the rows of one of the task's own queries, or none if it fails."""
        return list(self._ask(sql, trusted=True).get("rows", ()))

    def agree(self, sql: str, gold: str) -> bool:
        """Return whether a query gives the gold query's result."""
        given, right = self.run(sql), self.run(gold)
        if given.error or right.error or not same_rows(given.hashes, right.hashes):
            return False
        if self.rules == "ehrsql" or given.hashes == right.hashes:
            return True
        ordered = (with_ties_broken(gold, len(right.columns), way) for way in ("ASC", "DESC"))
        orders = [self.run(each).hashes for each in ordered if each]
        return all(len(each) == right.count for each in orders) and same_rows(given.hashes, right.hashes, orders)

    @cached_property
    def schema(self) -> str:
        """Return the statements that made the tables and views. Only a line with a comment keeps its line break."""
        listed = "SELECT sql FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        lines = (line.strip() for (sql,) in self.look_up(listed) for line in f"{sql};".splitlines())
        return "".join(line + ("\n" if "--" in line or line.endswith(";") else " ") for line in lines if line).strip()

    def _ask(self, sql: str, **request: Any) -> dict[str, Any]:
        if isinstance(self.location, int):
            source = ("", script(self.location))
        elif _version(self.location) != self.version:
            raise UserError(f"{self.location} changed while it was in use. Work on a copy that nothing writes to.")
        else:
            # An immutable database takes no lock, and gets no -wal or -shm file. The worker reopens another version.
            source = (f"{self.location.as_uri()}?mode=ro&immutable=1", f"-- {self.version}")
        request |= {"sql": sql, "source": source, "rules": self.rules, "now": _NOW}
        answer = _workers(os.getpid()).ask(request, self.limits)
        if "unopened" in answer:
            raise UserError(f"SQLite cannot read {self.location}: {answer['unopened']}.")
        return answer


def _version(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None


def _start(path: Path) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(_HEADER))
    return b""


def describe(path: Path, data_folder: Path | None = None) -> DatabaseFile:
    """Return what identifies a SQLite file, and how to reach it from the folder of the data files."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no database file {path}.")
    relative = os.path.relpath(path, data_folder.expanduser().resolve()) if data_folder else ""
    return DatabaseFile(name=path.name, sha256=_digest(path), path=str(path), relative_path=relative)


def _digest(path: Path) -> str:
    try:
        if _start(path) != _HEADER:
            raise UserError(f"{path} is not a SQLite database. To load a dump, run: sqlite3 NEW.sqlite < DUMP.sql")
        if _start(Path(f"{path}-wal")) or _start(Path(f"{path}-journal")).startswith(_JOURNAL_HEADER):
            raise UserError(
                f"{path} has changes in its -wal or -journal file, which would be missed. Close the program that "
                "writes to it, or use a copy: sqlite3 FILE \"VACUUM INTO 'copy.sqlite'\""
            )
        return _sha256(path, _version(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@lru_cache(maxsize=64)
def _sha256(path: Path, version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find(file: DatabaseFile, data_folder: str, given: Path | None, rules: Rules, limits: Limits) -> Database:
    """Return the database that the data was built on: at `given`, or else near the data or where it was."""
    if file.sample_seed is not None:
        return _database(file.sample_seed, None, rules, limits)
    if given:
        places = [given / file.name if given.is_dir() else given]
    else:
        near = [Path(data_folder, name) for name in (file.relative_path, file.name) if name and data_folder]
        places = [*near, Path(file.path)]
    places = list(dict.fromkeys(place.expanduser().resolve() for place in places))
    present = [place for place in places if place.is_file()]
    for place in present:
        if _digest(place) == file.sha256:
            return _database(place, _version(place), rules, limits)
    if present:
        raise UserError(
            f"{present[0]} is not the {file.name} that the data was built on: its SHA-256 differs. Set env.database to "
            "that file, or build the data again with `medrl data sql`."
        )
    raise UserError(
        f"The database {file.name} is not at {' or '.join(map(str, places))}. Set env.database to where it is now."
    )


_database = lru_cache(maxsize=64)(Database)
