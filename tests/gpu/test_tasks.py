"""Each task on this machine's GPUs, with its default model: two steps, and an evaluation of the result."""

import json
import subprocess

import pytest

from tests.conftest import ORIGINAL_VARIABLES
from tests.verl_ext.stack.runs import MEDRL
from verl_ext.runs.run_folder import read_lines

# An untrained model may earn the same everywhere, and then nothing would be updated.
CHECKSUM = "env.custom_rewards.checksum.function=verl_ext.gpu_check.random_task:checksum"


@pytest.mark.parametrize(
    "task",
    ["consultation", "symptoms", "selfplay", "grounding", "comparative", "report", "qa", "vqa", "rubric", "sql"],
)
def test_two_steps(task, tmp_path):
    def medrl(command, *overrides):
        arguments = [*MEDRL, command, f"experiment={task}", "hardware=gpu", "data.val_max_samples=8", *overrides]
        done = subprocess.run(arguments, env=ORIGINAL_VARIABLES, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    medrl("train", CHECKSUM, "data.train_batch_size=8", "trainer.total_training_steps=2", f"run_dir={tmp_path / 'run'}")
    steps = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [(line["step"], line["train/failed"]) for line in steps] == [(1, 0), (2, 0)]
    assert all(line["actor/grad_norm"] > 0 for line in steps)
    # Half precision leaves gaps of tenths. Wrong weights or wrong image tokens leave far larger ones.
    assert all(line["actor/log_prob_gap_max"] < 3 for line in steps)

    medrl("eval", f"model={tmp_path / 'run'}", "token_caps.max_cut_share=1", f"run_dir={tmp_path / 'eval'}")
    assert json.loads((tmp_path / "eval/summary.json").read_text())["failed"] == 0
