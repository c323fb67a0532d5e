"""One run meets every kind of fault, and ends as an unbroken one does. `make faults` tries many more moments."""

import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

from tests.verl_ext.stack import trackers
from tests.verl_ext.stack.runs import MEDRL, can_isolate, on_small_disk, toy_run
from verl_ext.runs import checkpoints

pytestmark = pytest.mark.stack

STEPS = 16
SECRET = "not-for-trackers"


@pytest.fixture(scope="module")
def story(tmp_path_factory, tiny_model):
    def start(home, *overrides):
        return toy_run(
            home,
            tiny_model,
            *("repeatable=true", "rollout.n_agent=2", "actor_rollout_ref.actor.optim.lr=1e-2"),
            *("roles.partner={kind:served,max_tokens:4,temperature:1.0}", f"+env.api_key={SECRET}"),
            f"trainer={{total_training_steps:{STEPS},test_freq:4,logger:[console,wandb,tensorboard]}}",
            *overrides,
            variables={"WANDB_MODE": "offline"},
        )

    home, told = tmp_path_factory.mktemp("faults"), SimpleNamespace()
    run = start(home).past_step(1).kill("ray::LocalServer").past_step(5)
    told.second = start_second(run, tiny_model)
    # As `ray job stop` does on a cluster, where Ray's own processes are not the job's.
    [driver] = run.process.children()
    for process in (run.process, driver, *(each for each in driver.children() if "wandb" in each.name())):
        process.terminate()
    told.stopped = run.watch().process.returncode, run.console, run.series("step")[-1], checkpoints.latest(run.folder)

    run = start(home).past_step(9).kill("ray::WorkerDict").watch()
    told.rank = run.process.returncode, run.console, run.survivors()

    run = start(home).past_step(STEPS - 1)
    [driver] = run.process.children()
    run.wait_for(lambda: checkpoints.is_saved(run.folder, STEPS), interval=0.001)
    driver.suspend()
    run.kill().watch()
    told.in_view = [(each / "progress.json").exists() for each in run.folder.glob("checkpoints/global_step_*")]

    told.run = start(home).succeeded()
    told.unbroken = start(tmp_path_factory.mktemp("unbroken"), "trainer.log_val_generations=2").succeeded()
    return told


def start_second(run, model):
    run.process.children()[0].suspend()
    command = [*MEDRL, "train", "experiment=consultation", f"model={model}", f"run_dir={run.folder}"]
    second = subprocess.run(command, capture_output=True, text=True, check=False)
    run.process.children()[0].resume()
    return second


def test_a_killed_server_is_restarted_and_no_episode_fails(story):
    assert "The server of the partner died, and is being restarted" in story.stopped[1]
    assert {episode["status"] for episode in story.run.episodes} == {"scored"}


def test_a_second_command_is_kept_out_of_the_folder(story):
    assert (story.second.returncode, "Another command is running" in story.second.stderr) == (2, True)


def test_sigterm_saves_the_last_whole_step(story):
    status, console, last_logged, progress = story.stopped
    assert (status, progress.step) == (143, last_logged), console
    assert 5 <= progress.step < 8
    assert f"Stopped. The checkpoint of step {progress.step} is whole" in console


def test_a_dead_rank_ends_the_run_with_its_cause(story):
    status, console, survivors = story.rank
    assert (status, survivors) == (1, [])
    assert "Rank 0 of the trainer died" in console
    assert "The checkpoint of step 8 is whole" in console


def test_a_checkpoint_is_never_seen_half_written(story):
    assert story.in_view and all(story.in_view)
    assert "Resuming after step 12" in story.run.console


def test_it_ends_as_an_unbroken_run(story):
    assert story.run.series("step") == list(range(STEPS + 1))
    assert story.run.episodes == story.unbroken.episodes
    assert min(story.run.series("actor/grad_norm")) > 0
    torch.testing.assert_close(story.run.weights(), story.unbroken.weights(), atol=0, rtol=0)


@pytest.mark.parametrize("read", [trackers.tensorboard, trackers.wandb])
def test_trackers_get_every_figure_of_every_step(story, read):
    found = read(story.run.folder)
    for name in (
        *("train/reward/letters", "train/letters", "val/reward/letters", "train/failed"),
        *("perf/throughput", "perf/episodes_per_second", "perf/driver_memory_gb", "actor/perf/max_memory_allocated_gb"),
    ):
        assert found[name] == pytest.approx(story.run.series(name), rel=1e-6), name


def test_weights_and_biases_sees_one_run(story):
    names = {file.name for file in story.run.folder.glob("wandb/offline-run-*/*.wandb")}
    assert names == {f"run-{json.loads((story.run.folder / 'run.json').read_text())['id']}.wandb"}


@pytest.mark.parametrize("folder", ["wandb", "tensorboard_log"])
def test_episodes_reach_a_tracker_only_when_asked_for(story, folder):
    def stored(run):
        return b"".join(file.read_bytes() for file in (run.folder / folder).rglob("*") if file.is_file())

    assert b"Begin a." in stored(story.unbroken)
    assert b"Begin a." not in stored(story.run)
    assert SECRET.encode() not in stored(story.run)


def test_a_full_disk_ends_the_run_and_spares_the_last_checkpoint(tmp_path, tiny_model, medrl):
    if not can_isolate():
        pytest.skip("A small disk needs a mount namespace")
    keep_all = (
        "trainer={total_training_steps:20,save_freq:1,test_freq:-1,val_before_train:false,max_actor_ckpt_to_keep:null}"
    )
    run = toy_run(tmp_path, tiny_model, keep_all, program=on_small_disk(2)).watch()
    assert (run.process.returncode, "is full" in run.console, "Traceback" in run.console) == (1, True, False), (
        run.console
    )
    assert f"The checkpoint of step {checkpoints.latest(tmp_path / 'after').step} is whole" in run.console
    assert medrl("export", tmp_path / "after", tmp_path / "model")[0] == 0
