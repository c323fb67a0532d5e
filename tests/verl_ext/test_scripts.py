"""Each script runs with a `medrl` that only notes its arguments, and `medrl check` then takes those."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from verl_ext.settings.compose import compose_config

SCRIPTS = sorted(file for file in (Path(__file__).parents[2] / "scripts_exp").glob("*.sh") if file.stem != "common")
CHECK_FLAGS = {"train": [], "sft": ["--sft"], "eval": ["--eval"]}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noting = tmp_path / "noting"
    noting.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    noting.chmod(0o755)

    def run(script, *arguments, **variables):
        environment = {"PATH": os.environ["PATH"], "MEDRL": str(noting), **variables}
        printed = subprocess.run([script, *arguments], env=environment, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in printed.stdout.splitlines()]

    return run


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_what_a_script_composes_passes_the_check(calls, medrl, tiny_model, script, hardware):
    medrl("data", "sample", "--output_dir", "it's my, data")
    extra = [f"hardware={hardware}", "run_dir=mine"]
    (command, *overrides), *after = calls(script, *extra, MODEL=str(tiny_model), DATA_DIR="it's my, data")
    assert overrides[-2:] == extra
    assert after == ([] if command == "eval" else [["export", "mine", "mine/model"]])
    status, printed = medrl("check", *CHECK_FLAGS[command], *overrides)
    assert (status, "built-in sample" in printed) == (0, False), printed


def test_a_resumed_script_exports_to_the_same_place_and_keeps_the_old_export(calls, tmp_path):
    (tmp_path / "mine/model").mkdir(parents=True)
    assert calls(SCRIPTS[0].with_name("doctor_agent_sft.sh"), RUN_DIR="mine")[-1] == ["export", "mine", "mine/model"]
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["model-old-1"]


def test_an_experiment_that_needs_a_warm_start_says_so(calls):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        calls(SCRIPTS[0].with_name("doctor_agent_rm.sh"))
    assert (raised.value.returncode, "Set MODEL" in raised.value.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "turns", "overlap"),
    [
        ("dynamic", -1, "published_f1"),
        ("rm_dynamic", -1, "judge"),
        ("rm", 10, "judge"),
        ("dynamic_wo_sft", -1, "published_f1"),
    ],
)
def test_the_published_settings(name, turns, overlap):
    config, _ = compose_config([f"experiment=doctor_agent_{name}"])
    rewards, actor, data = config.env.rewards, config.actor_rollout_ref.actor, config.data
    assert (config.experiment, config.env.max_turns, rewards.overlap) == (f"doctor_agent_{name}", turns, overlap)
    assert [rewards[part] for part in ("malformed", "unanswered", "answered", "new_fact", "out_of_turns")] == [
        -2,
        -1,
        1,
        0,
        -5,
    ]
    assert (data.train_batch_size, actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n) == (128, 128)
    assert data.max_prompt_length + data.max_response_length == 6528
