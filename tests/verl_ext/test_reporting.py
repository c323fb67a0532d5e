import json
import math
import time

import numpy as np
import pytest

from envs.core import Case, Env, Episode, Outcome
from envs.core.episode import Record
from verl_ext.reporting import console
from verl_ext.reporting.console import RunDisplay
from verl_ext.reporting.summary import corpus_intervals, interval, step_figures, summarize
from verl_ext.reporting.tables import Table
from verl_ext.runs.run_folder import append_lines


def record(reward, status="scored", group=None, **metrics):
    episode = Episode("c", lambda *_: ("policy", None), seed=0, training=True)
    episode.chat("doctor").reward(part=reward)
    episode.measure(**metrics)
    return Record(Case(id="c", patient=str(reward), group=group), 0, episode, status, stop=status)


RECORDS = [record(-1, group="x", accuracy=1), record(-1, group="y"), record(9, "failed", "y"), record(-0.5, accuracy=0)]


def test_a_failed_episode_is_counted_and_enters_no_mean():
    found = step_figures(RECORDS, Env.summarize)
    assert [found["reward"], found["reward/part"]] == pytest.approx([-2.5 / 3] * 2)
    assert (found["accuracy"], found["episodes"], found["failed"], found["stop/failed"]) == (0.5, 4, 1, 0.25)


def test_the_summary_by_group():
    summary = summarize([each.outcome for each in RECORDS], {"guess": [record(3, group="y").outcome]}, Env.summarize)
    assert summary["metrics"]["reward"]["mean"] == pytest.approx(-2.5 / 3)
    assert summary["groups"]["y"] == {
        "episodes": 2,
        "failed": 1,
        "metrics": {"reward": {"mean": -1, "low": None, "high": None}},
        "baselines": {"guess": {"reward": 3}},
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


def test_a_piped_console_says_what_a_silent_run_is_doing(capsys, monkeypatch):
    monkeypatch.setattr(console, "_MAX_SILENCE_SECONDS", 0.02)
    printed, deadline = "", time.monotonic() + 30
    with RunDisplay(1) as display:
        display.show({"kind": "validating"})
        while printed.count("validating") < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
            printed += capsys.readouterr().out
    assert printed.count("Still running after 0 min (validating).\n") >= 2


def test_a_metric_that_is_no_mean_gets_an_interval_over_patients_and_a_paired_difference():
    def outcomes(shift):
        return [Outcome(str(n), str(n // 10), None, 0, "scored", {}, {"x": n // 10 % 2 + shift}) for n in range(1000)]

    def corpus(some):
        return {"x": sum(each.fields["x"] for each in some) / len(some)}

    found = corpus_intervals(corpus, outcomes(0))["x"]
    assert (found["low"], found["mean"], found["high"]) == pytest.approx((0.402, 0.5, 0.598), abs=0.015)
    assert corpus_intervals(corpus, outcomes(2), minus=outcomes(0))["x"] == {"mean": 2, "low": None, "high": None}


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("markdown", r"=a\|b \<i\> 5% x_y"),
        ("latex", r"\ensuremath{<}i\ensuremath{>} 5\% x\_y"),
        ("csv", "'=a|b <i> 5% x_y,-0.5"),
    ],
)
def test_a_name_stays_text_in_every_table(style, expected):
    assert expected in Table(["name", "value"], [["=a|b\n<i> 5% x_y", -0.5]]).render(style)


def test_a_feature_that_is_off_does_not_tell_a_run_from_one_that_lacks_it():
    from verl_ext.runs.resuming import result_settings

    envs = ({}, {"tests": {"enable": False, "cost": 1}}, {"tests": {"enable": True, "cost": 1}})
    earlier, off, on = (result_settings({"env": {"name": "a", **env}}, "train", {}) for env in envs)
    assert earlier == off != on
