"""Runs that were stopped end as unbroken ones do."""

import json

import pytest
import torch

from tests.verl_ext.stack.runs import Run, toy_run
from verl_ext.models.export import full_state
from verl_ext.runs.checkpoints import find_weights

pytestmark = pytest.mark.stack

SETTINGS = (
    *("algo=ppo", "algorithm.kl_ctrl={type:adaptive,kl_coef:0.1,horizon:10}", "rollout.n_agent=2"),
    *("actor_rollout_ref.actor.optim.lr=1e-2", "critic.optim.lr=1e-2"),
    *("trainer={total_epochs:2,test_freq:1,val_before_train:false}", "best_by=scripted"),
    "+env.val_scores=[-1.4,-1.2,-1.5,-1.3]",
)


def steps_kept(run):
    return {int(folder.name[-1]) for folder in run.folder.glob("checkpoints/global_step_*")}


def ppo_run(home, model, *overrides):
    return toy_run(home, model, *SETTINGS, *overrides, cases=tuple("abcdefgh"), batch=4)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    return ppo_run(tmp_path_factory.mktemp("unbroken"), tiny_model).succeeded()


def test_a_separate_sampler_without_staleness_and_two_episode_workers_give_the_same_run(tmp_path, tiny_model, unbroken):
    mode = "trainer.v1={trainer_mode:separate_async,sampler:{max_off_policy_threshold:1}}"
    run = ppo_run(tmp_path, tiny_model, mode, "actor_rollout_ref.rollout.agent.num_workers=2").succeeded()
    assert sum("ray::EpisodeWorker" in command for command in run.commands) > 0
    assert run.episodes == unbroken.episodes
    assert run.series("training/off_policy/trajectory_staleness_worst/max") == [0] * 4
    assert steps_kept(run) == {2, 4}
    torch.testing.assert_close(run.weights(), unbroken.weights(), atol=1e-5, rtol=0)


def test_ppo_after_a_failed_save_and_a_stop_at_the_end_of_an_epoch(tmp_path_factory, tiny_model, medrl, unbroken):
    home = tmp_path_factory.mktemp("broken")

    def start(where, *overrides):
        return ppo_run(where, tiny_model, *overrides)

    (home / "spoil-save-2").touch()
    run = start(home).watch()
    assert (run.process.returncode, steps_kept(run)) == (1, {1}), run.console
    assert "global_step_1" in medrl("export", run.folder, home / "first")[1]
    assert (home / "first/model.safetensors").exists()

    (home / "spoil-save-2").unlink()
    assert "Resuming after step 1" in start(home, "trainer.total_training_steps=2").succeeded().console
    run = start(home).succeeded()
    assert [line.split()[1] for line in run.console.splitlines() if line.startswith("step ")] == ["3/4", "4/4"]
    assert steps_kept(run) == {2, 4}
    assert json.loads((run.folder / "summary.json").read_text())["step"] == 2

    assert run.series("step") == [1, 2, 3, 4]
    assert run.episodes == unbroken.episodes
    for name in ("actor/reward_kl_penalty_coeff", "critic/vf_loss", "actor/grad_norm"):
        assert run.series(name) == pytest.approx(unbroken.series(name), rel=1e-4)
        assert len(set(run.series(name))) == 4
    last = [full_state(find_weights(each.folder / "checkpoints/global_step_4")) for each in (run, unbroken)]
    torch.testing.assert_close(*last, atol=1e-5, rtol=0)


def test_lora_sft_stopped_inside_an_epoch_and_at_its_end(tmp_path, tiny_model):
    def start(steps, *overrides):
        return Run(
            tmp_path,
            *("sft", "experiment=consultation", f"model={tiny_model}", "model.lora_rank=4", "optim.lr=1e-2"),
            "optim.lr_scheduler_type=constant",  # A cosine would follow each command's number of steps.
            *("data.train_max_samples=12", f"trainer.total_training_steps={steps}", *overrides),
        ).succeeded()

    unbroken = start(7, "trainer={save_freq:2,max_ckpt_to_keep:null}").rewind(2)
    assert "Resuming after step 2" in start(6, "trainer.max_ckpt_to_keep=1").console
    run = start(7, "optim.lr=1e-3", "--force")
    assert run.series("train/loss") == pytest.approx(unbroken.series("train/loss"), rel=1e-5)
    assert run.series("train/lr") == [1e-2] * 6 + [1e-3]
    assert steps_kept(run) == {7}


def test_redrawn_groups_after_a_stop(tmp_path, tiny_model):
    def start():
        settings = ("algorithm.filter_groups={enable:true,metric:reward}", "actor_rollout_ref.actor.optim.lr=1e-2")
        trainer = "trainer={total_training_steps:3,test_freq:-1,val_before_train:false}"
        keep_all = "trainer={save_freq:1,max_actor_ckpt_to_keep:null}"
        cases = (*"abcd", *(f"flat{number}" for number in range(8)))
        return toy_run(tmp_path, tiny_model, *settings, trainer, keep_all, cases=cases, batch=3).succeeded()

    unbroken = start().rewind(1)
    run = start()
    assert "Resuming after step 1" in run.console
    trained = [each["case"] for each in run.episodes if "dropped_by_filter_groups" not in each]
    assert len(trained) == 3 * 3 * 8 and set(trained) <= set("abcd")
    assert sum(run.series("train/dropped_episodes")) == len(run.episodes) - len(trained) > 0
    assert run.episodes == unbroken.episodes
    torch.testing.assert_close(run.weights(), unbroken.weights(), atol=1e-5, rtol=0)
