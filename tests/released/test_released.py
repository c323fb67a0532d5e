"""What a released MedRL stored still loads, resumes, evaluates, exports and reports. write.sh made the archives."""

import hashlib
import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.images import rows
from tests.verl_ext.stack.runs import Run
from verl_ext.planning.compose import compose_config
from verl_ext.planning.former_defaults import with_former_defaults
from verl_ext.runs.run_folder import read_config, read_lines

pytestmark = pytest.mark.slow
TASK = ("experiment=consultation", "model=model")
PLAY = ("roles.patient.kind=scripted", "roles.doctor.max_tokens=6", "env.max_turns=2")
PLAY += ("data.train_files=data/consultation/train.parquet",)


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda archive: archive.name[:7])
def home(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (*tmp_path.glob("*/config.yaml"), *tmp_path.glob("*/run.json"), tmp_path / "export/medrl.json"):
        file.write_text(file.read_text().replace("/tmp/medrl-released", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_tasks_data_loads_whole(home):
    from data_builders.loader import load_cases, load_dialogues
    from verl_ext.planning.tasks import make_env

    for folder in sorted(home.glob("data/*")):
        env = make_env(compose_config([f"experiment={folder.name}"])[0])
        for name, count in json.loads((folder / "manifest.json").read_text())["rows"].items():
            load = load_dialogues if name.startswith("sft_") else load_cases
            assert len(load([str(folder / name)], env, verify=True)) == count


@pytest.mark.stack
def test_an_rl_run_resumes_with_the_defaults_that_it_began_with(home):
    before = read_lines(home / "rl/metrics.jsonl")
    settings = ("data.val_files=data/consultation/val.parquet", "data.train_batch_size=2")
    settings += ("env.custom_rewards.noise.function=noise.py:score", "trainer.total_training_steps=3")
    run = Run(home, "train", *TASK, *PLAY, *settings, run_dir="rl").succeeded()
    assert "Resuming after step 2" in run.console and "keeps env.rewards.unanswered=-1.0" in run.console
    *earlier, last = read_lines(home / "rl/metrics.jsonl")
    assert (earlier, last["step"], last["actor/grad_norm"] > 0) == (before, 3, True)
    config = read_config(home / "rl")
    assert (config["env"]["rewards"]["unanswered"], config["actor_rollout_ref"]["rollout"]["temperature"]) == (-1, 1)


def test_a_new_run_has_todays_defaults_and_a_typed_value_stands(home):
    assert with_former_defaults([*TASK, "run_dir=new"], "train") == [*TASK, "run_dir=new"]
    kept = with_former_defaults([*TASK, "run_dir=rl", "env.rewards.unanswered=-2"], "train")
    assert compose_config(kept)[0].env.rewards.unanswered == -2


@pytest.mark.stack
def test_an_sft_run_resumes(home):
    settings = ("data.train_files=data/consultation/sft_train.parquet", "trainer.total_training_steps=3")
    assert "Resuming after step 2" in Run(home, "sft", *TASK, *settings, run_dir="sft").succeeded().console
    assert [line["step"] for line in read_lines(home / "sft/metrics.jsonl")] == [1, 2, 3]


def test_runs_are_exported_evaluated_compared_and_reported(home, medrl):
    def succeed(*arguments):
        status, printed = medrl(*arguments)
        assert status == 0, printed

    succeed("export", "rl", "again")
    torch.testing.assert_close(load_file("again/model.safetensors"), load_file("export/model.safetensors"))
    stored = read_lines(home / "eval/interactions.jsonl")
    succeed("eval", *TASK, *PLAY, "hardware=cpu", "model=export", "run_dir=eval")
    succeed("eval", *TASK, *PLAY, "hardware=cpu", "model=rl", "run_dir=anew")
    assert read_lines(home / "eval/interactions.jsonl") == stored
    assert [line["chats"] for line in read_lines(home / "anew/interactions.jsonl")] == [
        line["chats"] for line in stored
    ]
    succeed("compare", "rl:0", "rl", "eval")
    succeed("report", "sft", "rl", "eval", "audit")
    assert "Step 2 was kept" in Path("report.html").read_text()


def test_a_model_card_has_the_data_and_the_scores_and_no_case_text_or_path(home, medrl):
    for run in ("rl", "sft"):
        assert medrl("export", run, f"{run}-model")[0] == 0
    card, summary = Path("rl-model/README.md").read_text(), json.loads(Path("rl/summary.json").read_text())
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in card.splitlines()]
    train = Path("data/consultation/train.parquet")
    assert ["training", "sample (synthetic)", "train.parquet", hashlib.sha256(train.read_bytes()).hexdigest()] in cells
    assert ["Base model", "model"] in cells and ["Task", "consultation"] in cells and "For research only" in card
    header, reward = (next(row for row in cells if row[:1] == [name]) for name in ("metric", "reward"))
    assert float(reward[1].split()[0]) == pytest.approx(summary["metrics"]["reward"]["mean"], abs=1e-3)
    blind = summary["baselines"]["blind_guess"]["reward"]
    assert float(reward[header.index("blind_guess")]) == pytest.approx(blind, abs=1e-3)
    known = [row["reward_model"] for row in rows(train.parent)]
    secrets = [
        str(home),
        *(each["complaint"] for each in known),
        *(each["ground_truth"]["diagnosis"] for each in known),
    ]
    assert [text for text in secrets if text in card] == []
    assert "kept no scores" in Path("sft-model/README.md").read_text()


def test_a_run_without_lora_has_no_adapter_to_export(home, medrl):
    status, printed = medrl("export", "sft", "adapter", "--adapter")
    assert (status, "trained without LoRA" in printed, Path("adapter").exists()) == (2, True, False), printed


def test_a_person_is_the_patient_of_a_trained_doctor(home, medrl):
    status, printed = medrl("play", *TASK, *PLAY, "hardware=cpu", "model=rl", "--role", "patient")
    assert (status, "doctor: rl; patient: you" in printed, "The episode ended" in printed) == (0, True, True), printed
