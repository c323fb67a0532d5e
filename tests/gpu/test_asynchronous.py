"""vLLM samples while the trainer updates. Half of a batch is played ahead, and the fresh half shows the gap."""

import pytest

from tests.gpu import runs

pytestmark = pytest.mark.stack


def asynchronous_run(home, mode, *overrides, gpus):
    """Two requests run at once, so those that are played ahead are still running or waiting when the weights change."""
    return runs.text_run(
        home,
        runs.text_model(home / "model"),
        f"trainer.v1={{trainer_mode:{mode},{mode}:{{num_warmup_batches:0.5}}}}",
        *("actor_rollout_ref.rollout.max_num_seqs=2", "roles.writer.max_tokens=30", *overrides),
        gpus=gpus,
    )


def assert_stale_episodes_are_corrected(run):
    gaps = run.succeeded().series("actor/log_prob_gap_max")
    print("Gaps:", gaps, "Versions in an episode:", run.series("training/off_policy/trajectory_spans/max"))
    assert len(gaps) >= 2 and 0 < min(gaps) <= max(gaps) < 1e-3
    assert 1 <= max(run.series("training/off_policy/trajectory_staleness_worst/max")) <= 3
    assert max(run.series("rollout_corr/rollout_is_max")) > 1.01
    assert {episode["status"] for episode in run.episodes} == {"scored"}
    runs.assert_listens_on_loopback_alone(run)


@pytest.mark.parametrize("overrides", [(), (runs.LORA,)], ids=["full", "lora"])
def test_separate(tmp_path, overrides):
    run = asynchronous_run(tmp_path, "separate_async", *overrides, gpus=2)
    assert_stale_episodes_are_corrected(run)
    assert "GPU 1: the policy's sampler" in run.console


def test_colocated_with_an_adapter_and_a_served_model_that_stays_awake(tmp_path):
    partner = "roles.partner={kind:served,max_tokens:4}"
    run = asynchronous_run(tmp_path, "colocate_async", runs.LORA, partner, gpus=1)
    assert_stale_episodes_are_corrected(run)
    assert max(run.series("training/off_policy/trajectory_spans/max")) >= 2
    log = runs.engine_log(tmp_path)
    assert len({line["pid"] for line in log}) == 2
    assert len({line["pid"] for line in log if line["event"] == "sleep"}) == 1
