"""Mistakes are named before Ray starts: exit status 2, and no traceback."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny, tiny_vision
from verl_ext.planning.build import make_plan
from verl_ext.planning.compose import compose_config, sweep

NO_SYSTEM_ROLE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.CHATML
).encode()


@pytest.fixture
def check(medrl, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *overrides, command="check": medrl(
        command, "experiment=consultation", f"default_models.text={tiny_model}", f"model={tiny_model}", *overrides
    )


@pytest.mark.parametrize(
    "overrides",
    [(), ("--sft",), ("--eval",), ("algo=ppo",), ("algorithm.adv_estimator=brpo",), ("experiment=consultation_demo",)],
)
def test_the_shipped_configs_pass(check, overrides):
    status, printed = check(*overrides)
    assert status == 0, printed


def test_the_manuals_environment_passes(medrl, tiny_model, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "environments.md").read_text()
    (tmp_path / "sums.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    case = {"question": "1 + 1?", "ground_truth": "2"}
    rows = [{"ability": "arithmetic", "reward_model": case, "extra_info": {"sample_id": str(n)}} for n in range(6)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "sums.parquet")
    overrides = re.search(r"trained with `medrl train (.*?)`", page)[1].replace("FILE", str(tmp_path / "sums")).split()
    files = [f"data.{split}_files={tmp_path / 'sums.parquet'}" for split in ("train", "val")]
    status, printed = medrl("check", "hardware=cpu", f"model={tiny_model}", *overrides, *files)
    assert status == 0, printed


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("+actor_rollout_ref.model.load_in_4bit=true", "actor_rollout_ref.model.load_in_4bit is no key"),
        ("+actor_rollout_ref.actor.optim.learning_rate=1", "actor.optim.learning_rate is no key"),
        ("--sft +model.load_in_4bit=true", "model.load_in_4bit is no key"),
        ("actor_rollout_ref.rollout.multi_turn.enable=true", "multi_turn.enable must stay False"),
        ("algorithm.adv_estimator=remax", "remax needs"),
        ("--sft data.max_length=32 data.truncation=right", "have no reply left"),
    ],
)
def test_what_would_be_ignored_or_crash_or_train_on_nothing_is_refused(check, overrides, cause):
    status, printed = check(*overrides.split())
    assert (status, cause in printed) == (2, True), printed


def test_rows_that_lose_their_reply_to_truncation_are_named(check, tmp_path):
    def row(question):
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}]}

    pq.write_table(pa.Table.from_pylist([row("a"), row("long " * 99), row("b"), row("c")]), tmp_path / "rows.parquet")
    status, printed = check("--sft", "data.train_files=rows.parquet", "data.max_length=32", "data.truncation=right")
    assert (status, "1 of the 4 rows of data.train_files have no reply left" in printed) == (0, True), printed


def test_a_task_of_ones_own_with_images_is_refused_a_text_model(medrl, tiny_model, tmp_path):
    (tmp_path / "own.py").write_text(
        "from envs.core import Env, Message\nfrom envs.core.imaging import ImageCase\n"
        "class Own(Env):\n    ability, roles, case_type = 'own', ('reader',), ImageCase\n"
        "    async def play(self, case, episode):\n"
        "        await episode.chat('reader').ask('See?', images=case.read_images())\n"
        "    def opening(self, case):\n        return [Message('user', 'See?')]\n"
    )
    row = {"ability": "own", "images": [{"bytes": tiny_vision.image(0)}], "reward_model": {"style": "rule"}}
    rows = [row | {"extra_info": {"sample_id": str(number)}} for number in range(6)]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "own.parquet")
    files = f"data={{train_files:{file},val_files:{file}}}"
    status, printed = medrl("check", f"env.name={tmp_path}/own.py:Own", f"model={tiny_model}", files)
    assert (status, "cannot see" in printed) == (2, True), printed


@pytest.mark.parametrize("kind", ["GatedRepoError", "HfHubHTTPError"])
def test_a_gated_model_says_how_to_get_it(check, monkeypatch, kind):
    import httpx
    from huggingface_hub import errors

    def refuse(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1"))
        raise getattr(errors, kind)("401 Client Error", response=response)

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    status, printed = check("model=google/medgemma-4b-it")
    assert (status, "its terms" in printed, "hf auth login" in printed) == (2, True, True), printed


def test_a_plus_sign_adds_to_a_section_that_exists():
    config, problems = compose_config(["experiment=consultation", "+roles.doctor={top_k:5}"], "train")
    assert not problems
    assert (config.roles.doctor.top_k, config.roles.doctor.kind) == (5, "policy")


def test_env_takes_its_keys_in_braces_though_it_is_also_a_group():
    config, problems = compose_config(["experiment=consultation", "env={max_turns:3}"], "train")
    assert not problems
    assert (config.env.name, config.env.max_turns) == ("consultation", 3)


def test_one_message_lists_every_mistake_with_its_fix(check, tmp_path):
    status, printed = check(
        "hardware=gpu",
        "trainer.n_gpus_per_node=2",
        "data.train_batch_size=6",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.actor.optim.lrr=1e-5",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=4",
        command="train",
    )
    assert status == 2
    assert "3 problems" in printed
    assert "Set the mini-batch to one of 1, 2, 3, 6" in printed
    assert "Did you mean actor_rollout_ref.actor.optim.lr?" in printed
    assert "tensor_model_parallel_size=4 does not divide the 2 GPU(s)" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["experiment=consultaton"], "Did you mean consultation?"),
        (["oops"], "oops is not a key=value override"),
        (["seed=1,2"], "Add --multirun"),
        (["env.max_turns=0"], "env.max_turns: must be at least 1"),
        (["+env.max_trns=3"], "env.max_trns: Extra inputs"),
        (["env.rewards.diagnosis=high"], "takes a number"),
        (["trainer={total_epochz:3}"], "total_epochz"),
        (["roles.patient.kind=actor"], "roles.patient.kind"),
        (["roles.doctor.kind=scripted"], "no script for the doctor"),
        (["roles.doctor.temperature=0.5"], "Set actor_rollout_ref.rollout.temperature"),
        (["roles.patient.model=./nowhere"], "There is no model folder ./nowhere"),
        (["model=nobody/no-such-model"], "nobody/no-such-model is no folder"),
        (["data.train_files=gone.parquet", "data.val_files=gone.parquet"], "There is no file"),
        (["data.train_batch_size=1000"], "there are 256 training rows"),
        (["data.train_batch_size=0"], "whole number above 0"),
        (["data.max_prompt_length=20"], "train.parquet, row"),
        (["algorithm.adv_estimator=best"], "best"),
        (["actor_rollout_ref.rollout.n=1"], "compares rollouts"),
        (["trainer.logger=[wandbb]"], "Did you mean wandb?"),
        (["trainer.default_local_dir=/shared"], "Set run_dir instead"),
        (["data.train_max_samples=null"], "takes a number"),
        (["trainer={test_freq:after_each_epoch}"], "takes a number for test_freq"),
        (["actor_rollout_ref.rollout.top_p=0"], "top_p must be above 0"),
        (["actor_rollout_ref.model={lora_rank:4,target_modules:[lm_head]}"], "no LoRA on the embeddings"),
        (["--sft", "trainer.nnodes=2"], "one node"),
        (["roles.judge.kind=api"], "needs both roles.judge.url and roles.judge.model"),
        (["roles.judge.model=big"], "has a model, but no kind"),
        (["env.rewards.overlap=judge"], "Nobody plays the judge"),
        (["roles.patient.url=http://127.0.0.1:1/v1"], "Add roles.patient.kind=api"),
        (["policy.url=http://127.0.0.1:1/v1"], "evaluated, but not trained"),
        (["trainer.resume_mode=resume_path"], "resumes from its own run_dir"),
        (["--eval", "policy.model=big"], "needs policy.url"),
        (["--eval", "policy.url=127.0.0.1:8000", "policy.model=m"], "must be an address"),
        (["--eval", "policy={url:'http://127.0.0.1:1',model:m,api_key_env:NOT_SET}"], "variable that is not set"),
        (["--eval", "split=dev"], "must be train, val or test"),
        (["--eval", "data.max_prompt_length=20"], "exceed data.max_prompt_length=20"),
        (["run_dir=/"], "is not empty"),
        (["--sft", "optim.lrr=1"], "Did you mean optim.lr?"),
        (["--sft", "data.max_length=20"], "exceed data.max_length=20"),
    ],
)
def test_a_mistake_is_named(check, overrides, message):
    status, printed = check(*overrides)
    assert (status, message in printed) == (2, True), printed


def test_a_bad_row_and_the_wrong_kind_of_file_are_named(check, medrl, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    medrl("data", "sample", "--output_dir", "data")
    rows = pq.read_table("data/train.parquet").to_pylist()
    rows[4]["reward_model"]["complaint"] = " "
    pq.write_table(pa.Table.from_pylist(rows), "bad.parquet")
    status, printed = check("data.train_files=bad.parquet", "data.val_files=data/sft_val.parquet")
    assert status == 2
    assert "bad.parquet, row 5: complaint" in printed
    assert "sft_val.parquet, row 1: no reward_model" in printed


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"cut short", "will not load"),
        ("config.json", b"{", "will not load"),
        ("chat_template.jinja", None, "no chat template"),
        ("chat_template.jinja", NO_SYSTEM_ROLE, "No system role"),
        ("model.safetensors", None, "no weights"),
    ],
)
def test_a_model_that_will_not_load_is_named(check, tiny_model, tmp_path, file, content, message):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / file).write_bytes(content) if content else (broken / file).unlink()
    status, printed = check("model=broken")
    assert (status, message in printed, "broken" in printed) == (2, True, True), printed


def test_weights_of_another_model_are_refused_and_not_replaced_by_random_ones(check, tmp_path):
    tiny.save(tmp_path / "mixed")
    tiny.model(num_hidden_layers=3).config.to_json_file(tmp_path / "mixed" / "config.json")
    status, printed = check("model=mixed")
    assert (status, "model.layers.2" in printed) == (2, True), printed


def test_a_gpu_config_can_be_checked_but_not_started_without_one(check):
    status, printed = check("hardware=gpu")
    assert (status, "Not on this machine" in printed) == (0, True), printed
    assert check("hardware=gpu", command="train")[0] == 2


def test_sft_takes_verls_sft_keys_and_our_model():
    config, problems = compose_config(
        ["model=m", "model.lora_rank=8", "optim.lr=0.5", "data.train_batch_size=2"], "sft"
    )
    sft = config.sft
    assert (problems, sft.model.path, sft.model.lora_rank, sft.optim.lr, sft.data.train_batch_size) == (
        [],
        "m",
        8,
        0.5,
        2,
    )


def test_a_run_without_validation_still_saves_its_last_step(tiny_model, tmp_path):
    overrides = ["experiment=consultation", f"model={tiny_model}", "trainer={test_freq:-1,total_training_steps:7}"]
    assert make_plan(overrides, "train", tmp_path).config.trainer.save_freq == 7


@pytest.mark.parametrize("key", ["rollout.n_agent", "actor_rollout_ref.rollout.n_agent", "+rollout.n_agent"])
def test_n_agent_is_the_number_of_rollouts(key):
    config, problems = compose_config([f"{key}=3"])
    assert (problems, config.actor_rollout_ref.rollout.n) == ([], 3)


def test_a_sweep_gives_every_combination():
    assert list(sweep(["seed=1,2", "a=[x,y]"])) == [["seed=1", "a=[x,y]"], ["seed=2", "a=[x,y]"]]


@pytest.mark.parametrize("command", [["--help"], ["data", "sample", "--output_dir", "out"], ["train", "oops=1"]])
@pytest.mark.slow
def test_light_commands_import_no_torch_ray_or_verl(tmp_path, command):
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "verl_ext", *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    imported = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "ray", "verl", "transformers"} & imported


def test_export_refuses_what_is_no_checkpoint(medrl, tmp_path):
    status, printed = medrl("export", tmp_path, tmp_path / "out")
    assert (status, "holds no checkpoint" in printed) == (2, True)


def test_a_micro_batch_grows_with_the_limits_that_the_user_raises(check):
    assert check("data.max_response_length=6000")[0] == check("--sft", "data.max_length=7000")[0] == 0
    status, printed = check("data.max_response_length=6000", "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=4096")
    assert (status, "cannot hold the longest episode" in printed) == (2, True), printed


def test_sft_takes_a_shared_section_in_braces():
    config, problems = compose_config(["experiment=qa", "token_caps={follow:false}"], "sft")
    assert (config.token_caps.follow, problems) == (False, [])
