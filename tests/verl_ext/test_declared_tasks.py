"""A task that is declared in one file outside the repository gets all that the built-in ones have."""

import json
import re
import shutil
from pathlib import Path

import pytest

from data_builders.task import cases_source
from tests import images
from tests.verl_ext.stack.runs import Run
from verl_ext.registry import BUILT_IN, built_in_tasks
from verl_ext.runs.run_folder import read_lines

ROOT = Path(__file__).parents[2]
TASK = "env.name=mine.py:TriageTask"
SCANS = """
from envs.core import ImageCase, ImageEnv, Message, Strategy

class Scan(ImageCase):
    side: str

class Sides(ImageEnv):
    ability, roles, case_type = "sides", ("reader",), Scan
    def opening(self, case): return [Message("user", "Which side?", case.read_images())]
    async def play(self, case, episode):
        reader = episode.chat("reader")
        reader.reward(right=(await reader.ask("Which side?", images=case.read_images())).text == case.side)
    def strategies(self, train): return [Strategy("oracle", "oracle", lambda cue: cue.case.side)]
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/triage.py", "mine.py")
    Path("scans.py").write_text(SCANS)


@pytest.fixture
def succeed(medrl):
    def run(*arguments):
        status, printed = medrl(*arguments)
        assert status == 0, printed

    return run


def policy(api):
    return f"policy={{url:'{api.url}',model:m}}"


def test_its_source_builds_rl_files_and_sft_files_from_its_oracle(succeed, medrl):
    Path("calls.txt").write_text("urgent: a stroke\nroutine: a cold\n" * 5)
    succeed("data", "calls", TASK, "--data_path", "calls.txt", "--output_dir", "d", "--allow_overlap")
    assert len(images.rows(Path("d"))) == 10
    dialogues = {
        tuple((m["content"], m["train"]) for m in row["messages"]) for row in images.rows(Path("d"), "sft_train")
    }
    greeting = (("Hello.", False), ("Hello. What is wrong?", False))
    assert (*greeting, ("I have a cold. Is that urgent or routine?", False), ("That is routine.", True)) in dialogues
    Path("calls.txt").write_text("no level")
    assert (
        "calls.txt cannot be read" in medrl("data", "calls", TASK, "--data_path", "calls.txt", "--output_dir", "e")[1]
    )


@pytest.mark.slow
def test_its_sample_is_scored_by_its_scorer_and_shown_in_its_way(succeed, api):
    succeed("audit", TASK, "run_dir=audit")
    api.answer = lambda body: "URGENT!" if len(body["messages"]) == 3 and "chest" in json.dumps(body) else "Routine."
    succeed("eval", TASK, policy(api), "split=train", "run_dir=run")
    rewards = {(line["said"], line["expected"]): line["reward"] for line in read_lines(Path("run/interactions.jsonl"))}
    assert rewards == {("URGENT!", "urgent"): 1, ("Routine.", "routine"): 1, ("Routine.", "urgent"): 0}
    Path("mine.py").unlink()
    succeed("report", "run")
    assert '[["The nurse", "URGENT!"], ["The right level", "urgent"]]' in Path("run/report.html").read_text()


def test_without_an_oracle_there_is_nothing_to_teach(medrl):
    Path("mine.py").write_text(Path("mine.py").read_text().replace('"oracle", "oracle"', '"oracle", "honest"'))
    status, printed = medrl("sft", TASK)
    assert (status, "no dialogues" in printed) == (2, True), printed


def test_it_predicts_without_labels(succeed, medrl, api):
    api.answer = lambda body: f"<think>Hm.</think>{body['messages'][-1]['content'][:12]}"
    Path("new.csv").write_text("id,complaint\n7,a fall\n")
    succeed("predict", TASK, policy(api), "--data_path", "new.csv", "--output", "out.jsonl")
    assert [(line["id"], line["answer"]) for line in read_lines(Path("out.jsonl"))] == [("7", "I have a fal")]
    Path("new.csv").write_text("id,other\n7,a fall\n")
    status, printed = medrl("predict", TASK, policy(api), "--data_path", "new.csv", "--output", "again.jsonl")
    assert (status, "line 2" in printed, "complaint" in printed) == (2, True, True), printed


def test_a_table_of_images_is_built_played_and_predicted(succeed, api):
    lines = [f"{images.put(Path(f'scans/{n}.png'))};{images.put(Path(f'scans/{n}b.png'))},left" for n in range(10)]
    Path("t.csv").write_text("\n".join(["images,side", *lines]))
    succeed("data", "cases", "env.name=scans.py:Sides", "--data_path", "t.csv", "--output_dir", "d")
    [taught] = images.rows(Path("d"), "sft_test")
    assert (len(taught["images"]), [m["content"] for m in taught["messages"]]) == (
        2,
        ["<image><image>Which side?", "left"],
    )
    api.answer = lambda body: ("right", "right", "left")[json.dumps(body).count("data:image/png")]
    succeed("eval", "env.name=scans.py:Sides", policy(api), "data.train_files=d/train.parquet", "run_dir=run")
    assert [line["reward"] for line in read_lines(Path("run/interactions.jsonl"))] == [1]
    succeed("predict", "env.name=scans.py:Sides", policy(api), "--data_path", "scans", "--output", "out.jsonl")
    assert [line["answer"] for line in read_lines(Path("out.jsonl"))] == ["right"] * 20
    succeed("predict", "env.name=scans.py:Sides", policy(api), "--data_path", "t.csv", "--output", "pairs.jsonl")
    assert [(line["answer"], len(line["images"])) for line in read_lines(Path("pairs.jsonl"))] == [("left", 2)] * 10


def test_questions_about_one_image_share_a_split(succeed):
    names = [images.put(Path(f"scans/{n}.png")) for n in range(10)]
    Path("t.csv").write_text("\n".join(["image,side", *(f"{name},left" for name in names * 5)]))
    succeed("data", "cases", "env.name=scans.py:Sides", "--data_path", "t.csv", "--output_dir", "d")
    for split, count in (("train", 8), ("val", 1), ("test", 1)):
        shown = [row["images"][0]["bytes"] for row in images.rows(Path("d"), split)]
        assert (len(shown), len(set(shown))) == (5 * count, count)


@pytest.mark.stack
def test_it_trains_with_its_scorer_in_an_actor_and_its_history_out_of_the_loss(tmp_path, tiny_model):
    settings = ("roles.nurse.max_tokens=4", "trainer={total_training_steps:1,val_before_train:false,test_freq:-1}")
    run = Run(tmp_path, "train", TASK, f"model={tiny_model}", *settings).succeeded()
    assert any("Host" in command for command in run.commands)
    assert {episode["status"] for episode in run.episodes} == {"scored"}
    assert run.series("response_length/max") == [4] and run.series("actor/log_prob_gap_max")[0] < 1e-3


def test_the_framework_names_no_task():
    tasks = "|".join(rf'"{name}"' for name in BUILT_IN)
    names = re.compile(
        rf"{tasks}|assessor|injector|referee|radgraph\b|chexbert|ReportConfig|true_boxes|vcf", re.IGNORECASE
    )
    folders = [
        ROOT / "envs/core",
        *(each for each in (ROOT / "verl_ext").iterdir() if each.name not in ("compat", "gpu_check")),
    ]
    files = [file for folder in folders for suffix in ("py", "js") for file in folder.rglob(f"*.{suffix}")]
    files = [file for file in files if file not in {ROOT / f"verl_ext/scorers/{n}.py" for n in ("reports", "weights")}]
    assert len(files) > 50
    assert [f"{file.name}: {found[0]}" for file in files if (found := names.search(file.read_text()))] == []


def test_every_task_that_has_a_config_is_found():
    assert sorted(BUILT_IN) == sorted(file.stem for file in (ROOT / "config/env").glob("*.yaml"))


def test_a_built_in_tasks_table_of_cases_needs_no_name(medrl, tmp_path, monkeypatch):
    monkeypatch.setattr(type(built_in_tasks()["qa"]), "sources", {"plain": cases_source("Questions.")})
    (table := tmp_path / "in.csv").write_text(
        "question,kind,ground_truth\n" + "".join(f"{n}+1?,number,{n + 1}\n" for n in range(20))
    )
    status, printed = medrl("data", "plain", "--data_path", table, "--output_dir", tmp_path / "out")
    assert status == 0 and (tmp_path / "out/train.parquet").exists(), printed
