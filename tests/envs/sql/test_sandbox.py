import asyncio
import os
import sqlite3
import time
from contextlib import closing

import pytest

from envs.core.errors import UserError
from envs.sql.database import Limits, describe, find
from tests.envs.sql.clinic import case_of, create, playing, sql_env

LIMITS = Limits(steps=500_000, seconds=0.5, megabytes=32, rows=1000)
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
BIG = "printf('%.900000c', 'a')"
ONE_LONG_STEP = f"SELECT instr({BIG} || i, printf('%.450000c', 'a') || 'b') FROM n"
HOSTILE = {
    "DELETE FROM patients": "only SELECT",
    "INSERT INTO patients (name) VALUES ('x') RETURNING name": "only SELECT",
    "WITH x AS (SELECT 1) UPDATE patients SET age = 0": "only SELECT",
    "DROP TABLE patients": "only SELECT",
    "ALTER TABLE patients ADD COLUMN x": "only SELECT",
    "CREATE TEMP TABLE x AS SELECT 1": "only SELECT",
    "CREATE TEMP VIEW patients AS SELECT 1": "only SELECT",
    "CREATE VIRTUAL TABLE temp.x USING fts5(a)": "only SELECT",
    "ATTACH 'other.db' AS other": "only SELECT",
    "VACUUM INTO 'copy.db'": "authoriz",
    "VACUUM": "authoriz",
    "BEGIN EXCLUSIVE": "only SELECT",
    "ANALYZE": "only SELECT",
    "PRAGMA journal_mode = WAL": "only SELECT",
    "PRAGMA temp_store = FILE": "only SELECT",
    "SELECT * FROM pragma_database_list": "",
    "SELECT COUNT(*) FROM pragma_table_info('patients')": "",
    "SELECT * FROM dbstat": "",
    "SELECT sql FROM sqlite_stmt": "",
    "EXPLAIN SELECT 1": "no SELECT",
    "-- nothing": "no SELECT",
    "SELECT 1; DELETE FROM patients": "one statement",
    "SELECT load_extension('./nothing')": "not authorized",
    "SELECT fts3_tokenizer('simple')": "",
    "SELECT random()": "not authorized",
    "SELECT randomblob(1e9)": "not authorized",
    "SELECT zeroblob(1e9)": "not authorized",
    "SELECT 1\0; DELETE FROM patients": "null character",
    "SELECT '\ud800'": "surrogates",
    "SELECT " + "(" * 5000 + "1" + ")" * 5000: "",
    f"SELECT '{'a' * 200_000}'": "too large",
    f"{ENDLESS} SELECT COUNT(*) FROM n": "too many steps",
    f"{ENDLESS} SELECT i FROM n": "too many rows",
    f"SELECT COUNT(*) FROM {', '.join(f'drugs d{n}' for n in range(20))}": "too many steps",
    f"{ENDLESS} SELECT group_concat(printf('%.1000c', 'a')) FROM n": "",
    f"{ENDLESS} SELECT {BIG} || i AS a FROM n ORDER BY a": "too much memory",
    f"{ENDLESS} SELECT {BIG} FROM n": "too much memory",
    "WITH RECURSIVE s(a) AS (SELECT 'a' UNION ALL SELECT a || a FROM s) SELECT MAX(length(a)) FROM s": "too big",
    f"SELECT replace({BIG}, 'a', {BIG})": "too big",
    f"SELECT {BIG} LIKE printf('%.5000c', '%')": "too complex",
    f"{ENDLESS} SELECT SUM(length(printf('%.*c', 2000000000 - i, 'a'))) FROM n": "",
    f"{ENDLESS} {ONE_LONG_STEP}": "too long",
}


def opened(path):
    return find(describe(path), "", None, "plain", LIMITS)


def state(folder):
    files = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
    return files, [path.stat().st_mtime_ns for path in (folder, *folder.rglob("*/"))]


@pytest.mark.parametrize("sql", HOSTILE, ids=lambda sql: ascii(sql[-40:]))
def test_a_hostile_query_ends_in_an_error_and_changes_nothing(tmp_path, sql):
    database = opened(create(tmp_path / "clinic.db"))
    before, began = state(tmp_path), time.monotonic()
    error = database.run(sql.replace("'other", f"'{tmp_path}/other").replace("'copy", f"'{tmp_path}/copy")).error
    assert time.monotonic() - began < 10 * LIMITS.seconds + 2
    assert error and HOSTILE[sql] in error
    assert database.run("SELECT COUNT(*), SUM(age) FROM patients").rows == [[4, 211]]
    assert state(tmp_path) == before


@pytest.mark.parametrize(
    ("sql", "value"),
    [
        ("WITH a AS (SELECT 1 UNION SELECT 2) SELECT COUNT(*) FROM a", 2),
        ("SELECT SUM(value) FROM json_each('[1, 2]')", 3),
        ("SELECT COUNT(name) FROM sqlite_master WHERE type = 'view'", 1),
        ("SELECT RANK() OVER (ORDER BY age) FROM women WHERE name = 'Cy'", 1),
    ],
)
def test_reading_is_allowed_in_all_its_forms(clinic, sql, value):
    result = opened(clinic).run(sql)
    assert (result.error, result.rows) == (None, [[value]])


def test_a_wal_database_in_a_read_only_folder_with_an_odd_name_gets_no_new_file(tmp_path):
    path = create(tmp_path / "a b?mode=rw#%41é" / "it's.db", "PRAGMA journal_mode = WAL;")
    path.parent.chmod(0o555)
    before = state(tmp_path)
    assert opened(path).run("SELECT name FROM patients ORDER BY name DESC LIMIT 1").rows == [["Di"]]
    assert state(tmp_path) == before
    path.parent.chmod(0o755)


def test_changes_that_are_only_in_the_wal_file_are_an_error(tmp_path):
    path = create(tmp_path / "clinic.db", "PRAGMA journal_mode = WAL;")
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("DELETE FROM drugs")
        with pytest.raises(UserError, match="has changes in its -wal"):
            opened(path)


def test_a_database_that_changes_in_use_is_an_error(tmp_path):
    database = opened(path := create(tmp_path / "clinic.db"))
    os.utime(path, (0, 0))
    with pytest.raises(UserError, match="changed while it was in use"):
        database.run("SELECT 1")


def test_the_event_loop_runs_on_while_a_query_does(clinic):
    env, case = sql_env("limits.seconds=1"), case_of(clinic, "SELECT 1")

    async def pauses():
        episode, found = asyncio.create_task(playing(env, case, [f"{ENDLESS} {ONE_LONG_STEP}"])), []
        while not episode.done():
            began = time.monotonic()
            await asyncio.sleep(0.01)
            found.append(time.monotonic() - began)
        return episode.result(), found

    record, found = asyncio.run(pauses())
    assert record.episode.fields["result"] == "Error: the query takes too long"
    assert max(found) < sum(found) / 2
