"""The update itself: ranks, savings, credit, and episodes that fail."""

import math
import os
import re
from collections import defaultdict

import pytest
import torch

from tests import tiny
from tests.verl_ext.stack.runs import toy_run
from verl_ext.models.export import full_state
from verl_ext.runs.checkpoints import find_weights

pytestmark = pytest.mark.stack

# With plain SGD at rate 1 and no clipping, the change in the weights is the gradient.
ONE_STEP = (
    "trainer={total_training_steps:1,val_before_train:false,test_freq:-1,save_freq:1}",
    "actor_rollout_ref.actor.optim={optimizer:SGD,lr:1.0,weight_decay:0.0,clip_grad:1e9}",
    "actor_rollout_ref.actor={loss_agg_mode:seq-mean-token-mean,policy_loss:{loss_mode:gspo},ppo_max_token_len_per_gpu:200}",
    "data={max_prompt_length:100,max_response_length:100}",
    "actor_rollout_ref.rollout={n:3,temperature:0.8}",
    "algorithm.norm_adv_by_std_in_grpo=false",
    "+env={rival:true,deadline:10,max_failed_share:0.5}",
)
CASES = ("a", "b", "flat", "nan", "silent")
SAVINGS_OFF = (
    "savings={share_prefixes:false,skip_old_log_probs:false,skip_zero_advantage:false}",
    "actor_rollout_ref.rollout.enable_prefix_caching=false",
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, tiny_model):
    return toy_run(tmp_path_factory.mktemp("plain"), tiny_model, *ONE_STEP, *SAVINGS_OFF, cases=CASES).succeeded()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, tiny_model):
    home = tmp_path_factory.mktemp("two-ranks")
    return toy_run(home, tiny_model, *ONE_STEP, "trainer.n_gpus_per_node=2", cases=CASES).succeeded()


def test_two_ranks_with_every_saving_make_the_update_of_one_rank_on_verls_own_path(plain, two_ranks):
    assert plain.episodes == two_ranks.episodes
    assert (plain.series("actor/prefixes_shared"), two_ranks.series("actor/prefixes_shared")) == ([0], [1])
    assert two_ranks.series("actor/tokens_computed")[0] < 0.6 * plain.series("actor/tokens_computed")[0]
    first, second = (full_state(find_weights(run.folder)) for run in (plain, two_ranks))
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)
    assert max((first[name] - start).abs().max() for name, start in tiny.model().state_dict().items()) > 1e-2


def test_episodes_are_queued_through_sockets_in_the_runs_private_folder(two_ranks):
    """The controller has two, and the storage one. Only its owner may enter a temporary folder."""
    assert sum(bool(re.search(r"/medrl-\w+/0/\d+$", path)) for path in two_ranks.unix_sockets) >= 3


def test_each_chat_is_compared_with_those_of_its_own_case_and_role(two_ranks):
    """The rival earns about 100 more than the writer, so any mixing of the two would show."""
    groups = defaultdict(list)
    for episode in two_ranks.episodes:
        for chat in episode["chats"]:
            if episode["status"] == "scored" and chat["kind"] == "policy":
                groups[episode["case"], chat["role"]].append(chat["rewards"]["letters"])
    advantages = [reward - sum(group) / 3 for group in groups.values() for reward in group]
    assert len(advantages) == 3 * 3 * 2
    assert two_ranks.series("critic/advantages/max") == [pytest.approx(max(advantages), abs=1e-4)]
    assert two_ranks.series("critic/advantages/min") == [pytest.approx(min(advantages), abs=1e-4)]


def test_failed_episodes_are_named_and_left_out_and_the_step_goes_on(two_ranks):
    failures = {(e["case"], e["stop"], e["reward"]) for e in two_ranks.episodes if e["status"] == "failed"}
    assert failures == {("nan", "bad_reward", None), ("silent", "deadline", None)}
    assert "6 of the 15 train episodes of step 1 failed" in two_ranks.console
    assert all(weights.isfinite().all() for weights in full_state(find_weights(two_ranks.folder)).values())


def test_ppo_with_a_critic_and_a_reference_policy_trains_on_two_ranks_beside_trl(tmp_path, tiny_model):
    (tmp_path / "installed/trl").mkdir(parents=True)
    (tmp_path / "installed/trl/__init__.py").touch()  # Like TRL 1.20, it has no value head for veRL to import.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path / "installed")]))
    run = toy_run(
        tmp_path,
        tiny_model,
        "algo=ppo",
        "+env.rival=true",
        "trainer={total_training_steps:3,n_gpus_per_node:2,val_before_train:false}",
        "actor_rollout_ref.actor={ppo_mini_batch_size:2,optim:{lr:1e-2}}",
        "critic.optim.lr=1e-2",
        variables={"PYTHONPATH": path},
    ).succeeded()
    assert "savings.skip_old_log_probs is off: a batch gets several updates" in run.console
    assert max(run.series("actor/log_prob_gap_max")) < 1e-3
    first_kl, *later_kl = run.series("actor/reward_kl_penalty")
    assert abs(first_kl) < 1e-5 < min(map(abs, later_kl))
    losses = run.series("critic/vf_loss")
    assert math.isfinite(losses[0])
    assert losses[-1] < losses[0]
    assert (run.folder / "checkpoints/global_step_3/critic/fsdp_config.json").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        ("trainer.n_gpus_per_node=2", "actor_rollout_ref.actor.shuffle=true"),
        ("actor_rollout_ref.actor.ppo_epochs=2", "actor_rollout_ref.model.lora_rank=2"),
    ],
    ids=["two-ranks-shuffled", "two-epochs-lora"],
)
def test_in_bf16_with_unchanged_weights_gspo_clips_nothing(tmp_path, tiny_model, overrides):
    run = toy_run(
        tmp_path,
        tiny_model,
        *("algo=gspo", "data={max_prompt_length:100,max_response_length:100}", *overrides),
        "actor_rollout_ref.actor={ppo_mini_batch_size:2,ppo_max_token_len_per_gpu:200,optim:{lr:0.0}}",
        "actor_rollout_ref={rollout:{dtype:bfloat16},actor:{fsdp_config:{mixed_precision:{param_dtype:bf16}}}}",
        "trainer={total_training_steps:2,val_before_train:false,test_freq:-1}",
        cases=("a", "b", "flat", "d"),
    ).succeeded()
    assert run.series("actor/pg_clipfrac") == run.series("actor/ppo_kl") == [0, 0]
    assert min(run.series("actor/grad_norm")) > 0
    assert all(1e-3 < gap < 0.3 for gap in run.series("actor/log_prob_gap_max"))  # Rounding is there, all the same.
