import json
import subprocess
import sys
from pathlib import Path

import pytest

from verl_ext.runs.run_folder import read_lines

CODE = """
def length(case, chat):
    return len(chat.messages[-1].content)

class Constant:
    made = 0
    def __init__(self, value):
        Constant.made += 1
        self.value = value
    async def __call__(self, case, chat):
        return self.value * Constant.made

def on_trial(chat):
    return chat.messages[-1].content == "I do not know."

def wordy(case, chat):
    return on_trial(chat) or "1"

def always_wordy(case, chat):
    return "1"

def infinite(case, chat):
    return on_trial(chat) or float("inf")

def numpy_truth(case, chat):
    import numpy
    return numpy.float32(1) > 0

CALLS = {"made": 0, "running": 0}

def stuck_once(case, chat):
    import threading
    CALLS["made"] += 1
    if CALLS["made"] == 2:  # The first call is the trial.
        threading.Event().wait()
    return 0

def not_thread_safe(case, chat):
    import time
    CALLS["running"] += 1
    time.sleep(0.001)
    CALLS["running"] -= 1
    return CALLS["running"]

def one_argument(text):
    return 0
"""


@pytest.fixture
def audit(medrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(CODE)
    return lambda task, *more: medrl("audit", f"experiment={task}", "data.val_max_samples=4", "run_dir=run", *more)


@pytest.mark.parametrize("task", ["consultation", "selfplay", "grounding", "comparative", "report"])
def test_a_function_and_a_class_add_weighted_parts_to_the_policys_chats(audit, tmp_path, task):
    _, printed = audit(
        task,
        "env.custom_rewards.length={function:rewards.py:length,weight:-0.001}",
        "env.custom_rewards.bonus={function:rewards.py:Constant,weight:2,options:{value:3}}",
    )
    chats = [chat for line in read_lines(tmp_path / "run/interactions.jsonl") for chat in line["chats"]]
    assert chats, printed
    for chat in chats:
        own = {"length": -0.001 * len(chat["turns"][-1]["content"]), "bonus": 6} if chat["kind"] == "policy" else {}
        assert {name: value for name, value in chat["rewards"].items() if name in ("length", "bonus")} == own
    assert "env.custom_rewards.length.function" in json.loads((tmp_path / "run/run.json").read_text())["fingerprints"]


def test_one_by_import_path_pays_only_its_role(audit, tmp_path):
    audit("selfplay", "env.custom_rewards.own={function:operator:is_not,role:injector}")
    chats = [chat for line in read_lines(tmp_path / "run/interactions.jsonl") for chat in line["chats"]]
    assert {(chat["role"], chat["rewards"]["own"]) for chat in chats if "own" in chat["rewards"]} == {("injector", 1)}


@pytest.mark.parametrize(("function", "value"), [("numpy_truth", 1), ("not_thread_safe", 0)])
def test_a_numpy_truth_is_a_number_and_calls_come_one_at_a_time(audit, tmp_path, function, value):
    audit("report", f"env.custom_rewards.own.function=rewards.py:{function}")
    lines = read_lines(tmp_path / "run/interactions.jsonl")
    assert {chat["rewards"]["own"] for line in lines for chat in line["chats"]} == {value}


@pytest.mark.slow
def test_a_reward_that_blocks_costs_only_its_own_episode_and_does_not_keep_the_command_alive(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    settings = ["env.custom_rewards.own.function=mine.py:stuck_once", "env.deadline=3", "data.val_max_samples=8"]
    command = [sys.executable, "-m", "verl_ext", "audit", "experiment=consultation", "run_dir=run", *settings]
    subprocess.run(command, cwd=tmp_path, timeout=300, check=False)
    lines = read_lines(tmp_path / "run/interactions.jsonl")
    assert [line["stop"] for line in lines if line["status"] != "scored"] == ["deadline"]


def test_a_reward_may_use_a_connection_that_it_opened_as_it_was_loaded(audit):
    code = "import sqlite3\nterms = sqlite3.connect(':memory:')\n"
    code += "score = lambda case, chat: terms.execute('select 0').fetchone()[0]"
    Path("lookup.py").write_text(code)
    status, printed = audit("report", "env.custom_rewards.own.function=lookup.py:score")
    assert "failed" not in printed and status == 0, printed


def test_a_name_that_a_task_pays_under_fails_the_episode(audit):
    status, printed = audit("comparative", "env.custom_rewards.structure.function=rewards.py:length")
    assert (status, "the task's own parts" in printed) == (1, True), printed


def test_the_audit_finds_a_reward_that_pays_for_length(audit):
    status, printed = audit("report", "env.custom_rewards.length.function=rewards.py:length")
    assert (status, "every_finding earns" in printed) == (1, True)


@pytest.mark.parametrize(
    ("setting", "status", "complaint"),
    [
        ("own={function:rewards.py:missing}", 2, "is no function or class"),
        ("own={function:nowhere.py:length}", 2, "there is no file"),
        ("own={function:rewards.py:one_argument}", 2, "must take a case and a chat"),
        ("own={function:rewards.py:Constant}", 2, "'value'"),
        ("own={function:rewards.py:length,role:doctor}", 2, "roles are reader"),
        ("own={weight:1}", 2, "env.custom_rewards.own.function"),
        ("own=rewards.py:length", 2, "env.custom_rewards.own"),
        ("own={function:rewards.py:always_wordy}", 2, "gave a str"),
        ("own={function:rewards.py:wordy}", 1, "gave a str"),
        ("own={function:rewards.py:infinite}", 1, "is inf"),
        ("format_cxr={function:rewards.py:length}", 2, "the name of env.rewards.format_cxr"),
    ],
)
def test_a_bad_reward_is_named(audit, setting, status, complaint):
    ended, printed = audit("report", f"env.custom_rewards.{setting}")
    assert (ended, complaint in printed) == (status, True), printed
