"""A run whose gradients stop being finite fails, and leaves a sound checkpoint."""

import os
import stat

import pytest

from tests.verl_ext.stack import trackers
from tests.verl_ext.stack.runs import Run, toy_run

pytestmark = pytest.mark.stack
SFT = ("sft", "experiment=consultation", "trainer={save_freq:1,test_freq:2,logger:[console,wandb]}")


def rl(home, model, steps, *more):
    schedule = f"trainer={{total_training_steps:{steps},test_freq:1,val_before_train:false}}"
    return toy_run(home, model, schedule, "rollout.n_agent=3", *more).watch()


def sft(home, model, steps, *more):
    settings = (f"model={model}", f"trainer.total_training_steps={steps}", "data.val_max_samples=4", *more)
    return Run(home, *SFT, *settings, variables={"WANDB_MODE": "offline"}).watch()


@pytest.mark.parametrize(("train", "rate"), [(rl, "actor_rollout_ref.actor.optim.lr"), (sft, "optim.lr")])
def test_a_diverged_run_fails_and_its_last_sound_checkpoint_survives(medrl, tmp_path, tiny_model, train, rate):
    sound = train(tmp_path, tiny_model, 2).succeeded()
    before = sound.folder / "checkpoints/global_step_2"
    if train is sft:
        assert trackers.wandb(sound.folder)["val/loss"] == pytest.approx(sound.series("val/loss"))

    # Step 3 has a finite gradient, and ruins the weights.
    run = train(tmp_path, tiny_model, 12, f"{rate}=1e9", "--force")
    assert run.process.returncode == 1, run.console
    assert "Warning: Step 4: the" in run.console and f"not been finite since step 4. Lower {rate}" in run.console
    assert "The checkpoint of step 2 is whole" in run.console and "Done" not in run.console
    assert max(run.series("step")) == 6
    assert before.exists() and before.with_name("diverged_step_3").exists()
    assert not any(before.parent.glob("global_step_[3-9]"))

    usual = os.umask(0o022)
    try:
        status, printed = medrl("export", run.folder, tmp_path / "model")
    finally:
        os.umask(usual)
    assert status == 0 and ("global_step_1" in printed or "global_step_2" in printed), printed
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "model").iterdir()} == {0o640}
