"""Whole runs of tiny models with `hardware=gpu`, in bf16, sampled by the local engine."""

import json
from statistics import mean

import pytest

from tests import tiny_vision
from tests.conftest import DEVICE
from tests.gpu import on_cpu
from tests.gpu.runs import IMAGE_TASK, LORA, text_model, vision_model, write_image_rows
from tests.verl_ext.stack import selfplay_model
from tests.verl_ext.stack.runs import Run, toy_run

LOCAL = ("actor_rollout_ref.rollout.name=local", f"trainer.device={DEVICE}")
QUICK = ("actor_rollout_ref.actor.optim.lr=1e-2", "trainer={total_training_steps:3,val_before_train:false}")
_NO_CARD = {name: on_cpu.variables()[name] for name in ("PATH", "CUDA_VISIBLE_DEVICES")}
OPTIONS = {"hardware": "gpu", "variables": _NO_CARD if DEVICE == "cpu" else {}}


def assert_sampler_follows_trainer(run, steps=3):
    """At this rate a sampler that missed an update is off by over 1."""
    gaps = run.succeeded().series("actor/log_prob_gap_max")
    print("Largest gap of each step:", gaps)
    assert len(gaps) == steps and max(gaps) < 0.5
    assert all(0 < norm < float("inf") for norm in run.series("actor/grad_norm")[:3])
    assert {episode["status"] for episode in run.episodes} == {"scored"}
    assert not run.survivors()


def test_it_learns_beside_a_served_model_and_resumes(tmp_path):
    model = text_model(tmp_path / "model")
    task = (*LOCAL, *QUICK, f"+roles.partner={{kind:served,model:{model},max_tokens:3}}")
    toy_run(tmp_path, model, *task, "trainer.total_training_steps=9", **OPTIONS).succeeded()
    run = toy_run(tmp_path, model, *task, "trainer.total_training_steps=18", **OPTIONS)
    assert_sampler_follows_trainer(run, steps=18)
    letters = run.series("train/letters")
    print("Share of letters:", letters)
    assert mean(letters[-3:]) > letters[0] + 0.2


@pytest.mark.parametrize(
    "overrides",
    [
        (LORA, "actor_rollout_ref.actor.use_kl_loss=true"),
        ("algo=ppo", "actor_rollout_ref.actor.ppo_mini_batch_size=2"),
        ("savings={share_prefixes:false,skip_old_log_probs:false,skip_zero_advantage:false}",),
        ("actor_rollout_ref.actor.fsdp_config={param_offload:true,optimizer_offload:true}",),
    ],
    ids=["lora-kl", "ppo", "no-savings", "offload"],
)
def test_text(tmp_path, overrides):
    assert_sampler_follows_trainer(
        toy_run(tmp_path, text_model(tmp_path / "model"), *LOCAL, *QUICK, *overrides, **OPTIONS)
    )


def test_with_unchanged_weights_gspo_clips_nothing(tmp_path):
    settings = ("algo=gspo", "actor_rollout_ref.actor={ppo_mini_batch_size:2,ppo_epochs:2,optim:{lr:0.0}}")
    run = toy_run(tmp_path, text_model(tmp_path / "model"), *LOCAL, *QUICK, *settings, **OPTIONS).succeeded()
    assert run.series("actor/pg_clipfrac") == run.series("actor/ppo_kl") == [0, 0, 0]


@pytest.mark.parametrize(("kind", "lora"), [(kind, number % 2) for number, kind in enumerate(tiny_vision.FAMILIES)])
def test_images(tmp_path, kind, lora):
    write_image_rows(tmp_path)
    task = (*IMAGE_TASK, f"model={vision_model(tmp_path / 'model', kind)}", "best_by=reward", *[LORA] * lora)
    assert_sampler_follows_trainer(Run(tmp_path, "train", *task, *LOCAL, *QUICK, **OPTIONS))


def test_self_play_trains_both_roles(tmp_path):
    task = selfplay_model.prepare(tmp_path, head_dim=16)
    run = Run(tmp_path, "train", *task, *LOCAL, "trainer.total_training_steps=2", **OPTIONS)
    assert_sampler_follows_trainer(run, steps=2)
    assert {each["injector_won"] for each in run.episodes if each["split"] == "train"} >= {True, False}


@pytest.mark.parametrize(("task", "role"), [("consultation", "doctor"), ("grounding", "reader")])
def test_sft_lowers_the_loss_and_its_checkpoint_is_evaluated(tmp_path, task, role):
    folder = tmp_path / "model"
    model = text_model(folder) if task == "consultation" else vision_model(folder, "qwen3_vl")
    settings = ("sft.optim.lr=1e-2", "sft.data.train_batch_size=8", "sft.trainer.total_training_steps=6")
    run = Run(tmp_path, "sft", f"experiment={task}", f"model={model}", f"trainer.device={DEVICE}", *settings, **OPTIONS)
    losses = run.succeeded().series("train/loss")
    assert losses[-1] < 0.9 * losses[0]
    settings = (f"experiment={task}", f"model={run.folder}", "data.val_max_samples=4", f"roles.{role}.max_tokens=8")
    settings += (f"default_models.text={model}", "token_caps.max_cut_share=1")
    Run(tmp_path, "eval", *settings, *LOCAL, run_dir="eval", **OPTIONS).succeeded()
    summary = json.loads((tmp_path / "eval/summary.json").read_text())
    assert (summary["episodes"], summary["failed"]) == (4, 0)
