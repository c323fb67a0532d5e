"""A small database, and playing a question about it with set replies."""

import asyncio
import sqlite3
from contextlib import closing
from functools import cache

from envs.core import Episode
from envs.core.chat import ScriptedSpeaker
from envs.core.play import play
from envs.sql.case import SqlCase
from envs.sql.database import describe
from tests.envs.one_turn import env_of

SCRIPT = """
CREATE TABLE patients (patient_id INTEGER PRIMARY KEY, name TEXT, sex TEXT, age INTEGER, seen TEXT);
CREATE TABLE visits (visit_id INTEGER PRIMARY KEY, patient_id INTEGER REFERENCES patients, day TEXT, ward TEXT);
CREATE TABLE drugs (visit_id INTEGER, patient_id INTEGER, drug TEXT, dose REAL);
CREATE VIEW women AS SELECT * FROM patients WHERE sex = 'f';
INSERT INTO patients VALUES (1, 'Ann', 'f', 70, 'now'), (2, 'Bo', 'm', 55, '%y'), (3, 'Cy', 'f', 55, 'current_time'),
    (4, 'Di', 'm', 31, NULL);
INSERT INTO visits VALUES (11, 1, '2021-03-04', 'icu'), (12, 1, '2022-05-06', 'ward'), (13, 2, '2022-07-08', 'icu'),
    (14, 3, '2023-01-02', 'ward');
INSERT INTO drugs VALUES (11, 1, 'heparin', 5), (12, 1, 'insulin', 2.5), (13, 2, 'heparin', 7), (13, 2, 'aspirin', 1),
    (14, 3, 'insulin', 4);
"""


def create(path, more=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCRIPT + more)
    return path


@cache
def sql_env(*settings):
    return env_of("experiment=sql", *(f"env.{each}" for each in settings))


def case_of(path, gold, rules="plain"):
    return SqlCase(id="c", patient="p", question="Which?", ground_truth=gold, database=describe(path), rules=rules)


async def playing(env, case, replies):
    left = iter(replies)
    episode = Episode("c", lambda *_: ("policy", ScriptedSpeaker(lambda _: next(left))), seed=0, training=True)
    record = await play(env, case, episode)
    assert record.status == "scored", record.error
    return record


def played(path, gold, *replies, rules="plain", settings=()):
    return asyncio.run(playing(sql_env(*settings), case_of(path, gold, rules), replies))


def heard(record):
    """Return the messages that answered the policy's tries."""
    return [message.content for message in record.episode.chats[0].messages if message.role == "user"][1:]
