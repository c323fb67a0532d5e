import signal
import time

import pytest

from tests.verl_ext.stack.runs import toy_run
from verl_ext.runs import checkpoints

pytestmark = pytest.mark.stack


def test_too_many_failures_stop_the_run_with_the_first_cause(tmp_path, tiny_model):
    run = toy_run(tmp_path, tiny_model, "trainer.val_before_train=false", cases=("a", "nan")).watch()
    assert run.process.returncode == 1
    assert "8 of the 16 train episodes of step 1 failed" in run.console
    assert "reward part 'letters' of case nan is nan" in run.console
    assert "Traceback" not in run.console
    assert len(run.episodes) == 16
    assert not run.survivors()


def test_ctrl_c_leaves_no_process_behind_and_the_clock_has_saved(tmp_path, tiny_model):
    rarely = "trainer={total_training_steps:10000,test_freq:5000}"
    run = toy_run(tmp_path, tiny_model, rarely, "checkpoint_minutes=1e-6")
    run.watch(until=lambda: run.console.count("\nstep ") > 2)
    assert any("WorkerDict" in command for command in run.commands)
    run.process.send_signal(signal.SIGINT)
    assert run.watch().process.returncode == 130
    assert checkpoints.latest(run.folder).out_of_turn
    assert "Traceback" not in run.console
    assert not run.survivors()


def test_a_killed_command_takes_its_run_with_it(tmp_path, tiny_model):
    run = toy_run(tmp_path, tiny_model, "trainer.total_training_steps=10000", fork=False)
    run.watch(until=lambda: any("TransferQueueController" in command for command in run.commands))
    run.process.kill()
    deadline = time.monotonic() + 60
    while run.survivors() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert run.descendants
    assert not run.survivors()
