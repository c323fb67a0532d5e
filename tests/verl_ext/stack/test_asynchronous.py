"""Runs whose episodes go on during updates. test_resuming.py has the one without staleness."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.verl_ext.stack.runs import toy_run
from tests.verl_ext.stack.test_vision import comparisons
from verl_ext.runs import checkpoints

pytestmark = pytest.mark.stack

STALENESS, SPANS = (f"training/off_policy/trajectory_{name}/max" for name in ("staleness_worst", "spans"))
CASES = (*"abcdefghijk", "slow")
QUICK = ("actor_rollout_ref.rollout.n=3", "actor_rollout_ref.actor.optim.lr=1e-2")


@pytest.fixture(scope="module")
def story(tmp_path_factory, tiny_model):
    home, told = tmp_path_factory.mktemp("separate"), SimpleNamespace()

    def start():
        return toy_run(
            home,
            tiny_model,
            *(*QUICK, "roles.partner={kind:served,max_tokens:4,temperature:1.0}"),
            "trainer={total_training_steps:18,test_freq:4}",
            "trainer.v1={trainer_mode:separate_async,separate_async:{num_warmup_batches:1}}",
            "actor_rollout_ref.rollout.agent.num_workers=2",
            cases=CASES,
            batch=2,
        )

    run = start().past_step(1).kill("ray::LocalServer").past_step(5).kill("ray::LocalSampler").watch()
    told.sampler, told.progress = (run.process.returncode, run.console, run.survivors()), checkpoints.latest(run.folder)
    run = start().past_step(told.progress.step + 5).kill("ray::WorkerDict").watch()
    told.rank = run.process.returncode, run.console, run.survivors()
    told.run = start().succeeded()
    return told


def test_a_dead_sampler_or_rank_ends_the_run_with_its_cause(story):
    for (status, console, survivors), cause in ((story.sampler, "policy's server 0"), (story.rank, "0 of the trainer")):
        assert (status, survivors, f"{cause} died" in console) == (1, [], True), console


def test_a_server_that_an_episode_worker_finds_dead_is_restarted(story):
    assert story.sampler[1].count("The server of the partner died, and is being restarted") == 1
    assert {episode["status"] for episode in story.run.episodes} == {"scored"}


def test_after_two_kills_no_step_and_no_case_is_missing_or_doubled(story):
    assert len(story.progress.cases_in_play) == 2
    assert story.run.series("step") == list(range(19))
    trained = [episode for episode in story.run.episodes if episode["split"] == "train"]
    assert Counter(episode["step"] for episode in trained) == dict.fromkeys(range(1, 19), 2 * 3)
    assert Counter(episode["case"] for episode in trained) == dict.fromkeys(CASES, 3 * 3)  # Three epochs.
    assert not list(story.run.folder.glob("checkpoints/*/transfer_queue"))


def test_staleness_is_bounded_logged_and_corrected(story):
    run = story.run
    assert 1 <= max(run.series(STALENESS)) <= 3
    assert max(run.series(SPANS)) >= 2
    assert max(run.series("rollout_corr/rollout_is_max")) > 1.05
    # A resumed run's first step is sampled by trained weights, and is not stale.
    assert len(gaps := run.series("actor/log_prob_gap_max")) >= 3 and 0 < min(gaps) <= max(gaps) < 1e-3
    assert set(run.series("actor/prefixes_shared")) == {1}
    assert "the importance weights of stale episodes come from the update" in run.console


def test_two_ranks_that_also_sample_drop_a_late_case_and_save_at_sigterm(tmp_path, tiny_model):
    run = toy_run(
        tmp_path,
        tiny_model,
        *QUICK,
        "trainer={total_training_steps:1000,test_freq:-1,val_before_train:false,n_gpus_per_node:2}",
        "trainer.v1={trainer_mode:colocate_async,sampler:{max_off_policy_threshold:2,max_off_policy_strategy:drop}}",
        cases=CASES,
        batch=2,
    )
    run.past_step(16).process.terminate()
    assert run.watch().process.returncode == 143, run.console
    assert checkpoints.latest(run.folder).step == run.series("step")[-1]
    assert max(run.series(STALENESS)) == 1
    dropped = [episode["case"] for episode in run.episodes if "dropped_as_stale" in episode]
    assert "slow" in dropped and sum(run.series("train/dropped_episodes")) == len(dropped)


def test_a_separate_sampler_sees_images_as_the_trainer_does_and_follows_its_adapter(tmp_path, vision_model):
    """Half of each batch is played ahead. The other half is fresh, and shows the gap."""
    mode = "trainer.v1={trainer_mode:separate_async,separate_async:{num_warmup_batches:0.5}}"
    settings = (mode, "actor_rollout_ref.model.lora_rank=2", "trainer.total_training_steps=3")
    run = comparisons(tmp_path, vision_model("idefics3"), "abcd", *settings)
    assert len(gaps := run.series("actor/log_prob_gap_max")) >= 2 and 0 < min(gaps) <= max(gaps) < 1e-3
    assert "savings.skip_old_log_probs is off: a batch gets several updates" in run.console
    assert max(run.series(STALENESS)) >= 1 and max(run.series("rollout_corr/rollout_is_max")) > 1.01
