import json
import math

import numpy as np
import pytest

from envs.core import Case, Episode
from envs.core.record import Record
from verl_ext.evaluation.summary import interval, means, summarize
from verl_ext.reporting.console import RunDisplay
from verl_ext.reporting.run_folder import append_lines
from verl_ext.trainer import checkpoints


def record(reward, status="scored", group=None, **metrics):
    episode = Episode("c", lambda *_: ("policy", None), seed=0, training=True)
    episode.chat("doctor").reward(part=reward)
    episode.measure(**metrics)
    return Record(Case(id="c", patient=str(reward), group=group), 0, episode, status, stop=status)


RECORDS = [record(-1, group="x", accuracy=1), record(-1, group="y"), record(9, "failed", "y"), record(-0.5, accuracy=0)]


def test_a_failed_episode_is_counted_and_enters_no_mean():
    found = means(RECORDS)
    assert [found["reward"], found["reward/part"]] == pytest.approx([-2.5 / 3] * 2)
    assert (found["accuracy"], found["episodes"], found["failed"], found["stop/failed"]) == (0.5, 4, 1, 0.25)


def test_the_summary_by_group():
    summary = summarize(RECORDS)
    assert summary["metrics"]["reward"]["mean"] == pytest.approx(-2.5 / 3)
    assert summary["groups"]["y"] == {
        "episodes": 2,
        "failed": 1,
        "metrics": {"reward": {"mean": -1, "low": -1, "high": -1}},
    }


def test_the_interval_counts_patients_and_not_episodes():
    values, patients = [0.0, 1.0] * 200, list(map(str, range(400)))
    half_width = 1.96 * 0.5 / math.sqrt(400)
    for found in (interval(values, patients), interval(values * 10, patients * 10)):
        assert (found["low"], found["high"]) == pytest.approx((0.5 - half_width, 0.5 + half_width), abs=0.005)


def test_logs_are_strict_json_whatever_they_are_given(tmp_path):
    append_lines(tmp_path / "log", [{"a": np.float32("nan"), "b": np.int64(3), "text": "x\n\ud800"}])
    assert json.loads((tmp_path / "log").read_text()) == {"a": None, "b": 3, "text": "x\n\ud800"}


def test_text_cannot_steer_the_terminal(capsys):
    with RunDisplay(1) as display:
        display.show({"kind": "note", "text": "[bold]a\x1b[2J"})
    assert capsys.readouterr().out == "Note: [bold]a\\x1b[2J\n"


def test_the_best_and_the_latest_checkpoint_are_kept(tmp_path):
    for step in (2, 9, 10):
        checkpoints.step_folder(tmp_path, step).mkdir()
    checkpoints.mark_best(tmp_path, 2, -1.2)
    checkpoints.prune(tmp_path, keep_last=1)
    assert {path.name for path in tmp_path.glob("global*")} == {"global_step_2", "global_step_10"}
