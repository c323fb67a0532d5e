"""Users' own environments, alone and mixed with others."""

import io
import json
from collections import Counter
from pathlib import Path

import pytest

from data_builders.loader import weighted
from envs.core.user_code import load
from tests import images
from verl_ext import api as medrl_api
from verl_ext.runs.run_folder import read_lines

EXAMPLES = Path(__file__).parents[2] / "examples"
BANDIT, COUNTDOWN, LAKE = (
    f"{EXAMPLES}/{name}" for name in ("bandit.py:Bandit", "countdown.py:Countdown", "frozen_lake.py:FrozenLake")
)
SOKOBAN = f"{EXAMPLES}/sokoban.py:Sokoban"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.parametrize("name", [BANDIT, COUNTDOWN, LAKE], ids=lambda name: name.rpartition(":")[2])
def test_an_example_is_short_and_passes_the_audit(medrl, name):
    assert len(Path(name.rpartition(":")[0]).read_text().splitlines()) < 60
    status, printed = medrl("audit", f"env.name={name}", "run_dir=run")
    assert (status, "passes the audit" in printed) == (0, True), printed
    assert summary()["baselines"]["oracle"]["reward"] > 0.8


def test_every_sokoban_level_is_solved_by_the_oracle_and_few_by_chance(medrl):
    status, printed = medrl("audit", f"env.name={SOKOBAN}", "run_dir=run")
    assert (status, "passes the audit" in printed) == (0, True), printed
    solved = {name: means["solved"] for name, means in summary()["baselines"].items()}
    assert (solved["oracle"], solved["silence"], solved["random_moves"] < 0.3) == (1, 0, True)


def test_sokobans_box_is_pushed_and_stops_at_a_wall():
    level = load(f"{EXAMPLES}/sokoban.py:Level", "level")(id="a", patient="a", walls=[10], target=15, start=(7, 8))
    assert level.view(level.start).splitlines()[1:3] == ["# P X _ # #", "# _ _ O _ #"]
    pushed = level.moved(level.start, "right")
    assert (pushed, level.moved(pushed, "right"), level.moved(pushed, "up")) == ((8, 9), (8, 9), (8, 9))
    assert level.solution() == [], "a box against the top wall cannot be pushed down"
    assert level.model_copy(update={"start": (7, 14)}).solution() == ["down", "right"]


@pytest.mark.slow
def test_an_example_can_be_played_and_evaluated(medrl, monkeypatch, api_server):
    Path("sums.csv").write_text('numbers;target\n"[5, 3]";2\n"[5, 3]";8,0\n')
    status, printed = medrl(
        "data",
        "cases",
        f"env.name={COUNTDOWN}",
        "--data_path",
        "sums.csv",
        "--output_dir",
        "d",
        "--val_share",
        0,
        "--test_share",
        0,
    )
    assert status == 0, printed
    own = (f"env.name={COUNTDOWN}", "data.train_files=d/train.parquet", "split=train")
    monkeypatch.setattr("sys.stdin", io.StringIO("5+3\n5-3\n"))
    printed = medrl("play", *own, "--case", "row-1")[1]
    assert "That makes 8" in printed and "0.500" in printed

    found = medrl_api.evaluate(medrl_api.compose(*own), {"policy": {"url": api_server("5 - 3"), "model": "it's, mine"}})
    assert (found["metrics"]["reward"]["mean"], found["baselines"]["add_all"]["reward"]) == (0.5, 0.5)
    assert (found["run_dir"] / "report.html").exists()


@pytest.fixture
def api_server(request):
    def start(text):
        server = request.getfixturevalue("api")
        server.answer = lambda *_: text
        return server.url

    return start


@pytest.mark.slow
def test_python_gets_the_commands_errors():
    with pytest.raises(medrl_api.UserError, match="Did you mean seed"):
        medrl_api.compose({"sede": 1})
    with pytest.raises(medrl_api.UserError, match="There is no model folder"):
        medrl_api.train("experiment=consultation", {"model": Path("/no/such model")})
    assert medrl_api.compose("seed=1", {"seed": 2, "data.train_files": ["a\\'b", "c"]}).values.data.train_files == [
        "a\\'b",
        "c",
    ]


QUIZ = """
from typing import Literal
from envs.core import Case, Env, Message, Strategy

class Question(Case):
    options: dict[str, str]
    answer: Literal["A", "B", "C"]

def extra(case, chat):
    return len(case.options)

class Quiz(Env[Question]):
    ability, roles, case_type = "quiz", ("pupil",), Question

    def opening(self, case):
        return [Message("user", "Which?")]

    async def play(self, case, episode):
        pupil = episode.chat("pupil")
        pupil.reward(right=(await pupil.ask("Which?")).text == case.answer)
        episode.log(predicted_boxes=None, true_boxes=[], split="val")
"""


def test_a_tasks_own_fields_and_logs_may_have_any_shape(medrl, api_server, monkeypatch):
    monkeypatch.setattr("data_builders.spool._BATCH", 1)
    Path("quiz.py").write_text(QUIZ)
    rows = [{"options": {"A": "x", "B": "y"}, "answer": "b"}, {"options": {"C": "z"}, "answer": "C"}]
    Path("q.json").write_text(json.dumps(rows))
    own = ("env.name=quiz.py:Quiz", "env.custom_rewards.extra.function=quiz.py:extra")
    status, printed = medrl(
        "data", "cases", *own, "--data_path", "q.json", "--output_dir", "d", "--val_share", 0, "--test_share", 0
    )
    assert status == 0, printed
    printed = medrl(
        "eval", *own, f"policy={{url:'{api_server('B')}',model:m}}", "data.val_files=d/train.parquet", "run_dir=run"
    )[1]
    assert (summary()["metrics"]["reward"]["mean"], "Report: " in printed) == (2, True), printed


def test_an_installed_package_names_its_task_by_entry_point(medrl, monkeypatch):
    (info := Path("site/mine-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[medrl.envs]\narms = my_package:Bandit\n")
    Path("site/my_package.py").write_text((EXAMPLES / "bandit.py").read_text())
    monkeypatch.syspath_prepend("site")
    assert medrl("audit", "env.name=arms")[0] == 0
    status, printed = medrl("audit", "env.name=armz")
    assert (status, "Did you mean arms?" in printed) == (2, True), printed


def test_an_epoch_has_each_tasks_share_and_leaves_no_row_out():
    epoch = weighted({"text": list("abcdef"), "image": list("XY")}, {"text": 1, "image": 1.5})
    assert Counter(row.isupper() for row in epoch) == {False: 6, True: 9}
    assert sorted(Counter(epoch).values()) == [1] * 6 + [4, 5]


def test_each_metric_of_a_mix_is_of_its_own_cases(medrl, api_server):
    medrl("data", "sample", "--task", "comparative", "--cases", 30, "--output_dir", "c")
    medrl("data", "sample", "--task", "selfplay", "--cases", 40, "--output_dir", "s")
    classes = images.rows(Path("c"), "test")[0]["reward_model"]["classes"]
    url = api_server(f"<think></think><answer>{classes[0]}</answer>")
    usual = (f"policy={{url:'{url}',model:m}}", "env.tasks.comparative.rewards.unreadable=-7")
    mixed = ("env.tasks={comparative:1,selfplay:2}", "data.train_files=[c/train.parquet,s/train.parquet]")
    status, printed = medrl("eval", *usual, *mixed, "run_dir=run")
    assert status == 0, printed
    medrl("eval", usual[0], "experiment=comparative", "data.train_files=c/train.parquet", "run_dir=alone")
    found, alone = summary(), summary("alone")
    for name, estimate in alone["metrics"].items():
        assert found["metrics"][f"comparative/{name}"]["mean"] == pytest.approx(estimate["mean"]), name
    assert (found["metrics"]["selfplay/unreadable"]["mean"], found["metrics"]["comparative/unreadable"]["mean"]) == (
        1,
        0,
    )
    assert found["baselines"]["silence"]["comparative/reward"] == -7
    assert found["baselines"]["blind_guess"]["comparative/balanced_accuracy"] == 0.5
    assert {line["group"] for line in read_lines(Path("run/interactions.jsonl"))} == {"comparative", "selfplay"}
    assert "comparative/balanced_accuracy" in medrl("compare", "run", "run:silence")[1]


@pytest.mark.parametrize(
    ("command", "overrides", "cause"),
    [
        ("check", ["env.tasks={consultation:0}"], "weight above 0"),
        ("check", ["env.tasks={consultaton:1}"], "Did you mean consultation"),
        ("check", ["env.tasks=3"], "takes tasks and their weights"),
        ("check", ["env.tasks={a:{name:consultation},consultation:1}"], "both play rows"),
        ("check", ["env.tasks={consultation:1}", "env.tasks.consultation.max_turn=2"], "max_turns"),
        ("audit", ["env.tasks={consultation:1,selfplay:1}"], "Audit each task"),
        ("sft", [f"env.name={Path(__file__).parent}/stack/toy.py:Toy"], "no built-in sample"),
    ],
)
def test_mistakes_are_named(medrl, command, overrides, cause):
    status, printed = medrl(command, *overrides)
    assert (status, cause in printed) == (2, True), printed
