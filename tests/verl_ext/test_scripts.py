"""Each script runs with a `medrl` that only notes its arguments, and `medrl check` then takes those."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from verl_ext.planning.compose import compose_config
from verl_ext.planning.tasks import make_env

FOLDER = Path(__file__).parents[2] / "scripts_exp"
SCRIPTS = sorted(FOLDER.glob("doctor_agent_*.sh"))
CHECK_FLAGS = {"train": [], "sft": ["--sft"], "eval": ["--eval"]}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noting = tmp_path / "noting"
    noting.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    noting.chmod(0o755)

    def run(script, *arguments, **variables):
        environment = {"PATH": os.environ["PATH"], "MEDRL": str(noting), **variables}
        printed = subprocess.run([script, *arguments], env=environment, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in printed.stdout.splitlines()]

    return run


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_what_a_script_composes_passes_the_check(calls, medrl, tiny_model, script, hardware):
    medrl("data", "sample", "--output_dir", "it's my, data")
    extra = [f"hardware={hardware}", f"default_models.text={tiny_model}", "run_dir=mine"]
    (command, *overrides), *after = calls(script, *extra, MODEL=str(tiny_model), DATA_DIR="it's my, data")
    assert overrides[-3:] == extra
    assert after == ([] if command == "eval" else [["export", "mine", "mine/model"]])
    status, printed = medrl("check", *CHECK_FLAGS[command], *overrides)
    assert (status, "built-in sample" in printed) == (0, False), printed


def test_a_resumed_script_exports_to_the_same_place_and_keeps_the_old_export(calls, tmp_path):
    (tmp_path / "mine/model").mkdir(parents=True)
    assert calls(FOLDER / "doctor_agent_sft.sh", RUN_DIR="mine")[-1] == ["export", "mine", "mine/model"]
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["model-old-1"]


def test_an_experiment_that_needs_a_warm_start_says_so(calls):
    with pytest.raises(subprocess.CalledProcessError) as raised:
        calls(FOLDER / "doctor_agent_rm.sh")
    assert (raised.value.returncode, "Set MODEL" in raised.value.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "turns", "overlap"),
    [
        ("dynamic", -1, "published_f1"),
        ("rm_dynamic", -1, "judge"),
        ("rm", 10, "judge"),
        ("dynamic_wo_sft", -1, "published_f1"),
    ],
)
def test_the_published_settings(name, turns, overlap):
    config, _ = compose_config([f"experiment=doctor_agent_{name}"])
    rewards, actor, data = config.env.rewards, config.actor_rollout_ref.actor, config.data
    assert (config.experiment, config.env.max_turns, rewards.overlap) == (f"doctor_agent_{name}", turns, overlap)
    assert [rewards[part] for part in ("malformed", "unanswered", "answered", "new_fact", "out_of_turns")] == [
        -2,
        -1,
        1,
        0,
        -5,
    ]
    assert (data.train_batch_size, actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n) == (128, 128)
    assert data.max_prompt_length + data.max_response_length == 6528


def medserl_settings(overrides):
    config, problems = compose_config(overrides)
    assert not problems
    actor, vcf = config.actor_rollout_ref.actor, make_env(config).config.vcf
    return {
        "PRETRAIN": config.model,
        "ROLLOUT_BATCH_SIZE": config.data.train_batch_size,
        "TRAIN_BATCH_SIZE": actor.ppo_mini_batch_size,
        "MICRO_TRAIN_BATCH_SIZE": actor.ppo_max_token_len_per_gpu // 2048,
        "VCF_MIN_JACCARD": vcf.min_jaccard,
        "VCF_MAX_JACCARD": vcf.max_jaccard,
        "VCF_MAX_WORD_EDITS": vcf.max_word_edits,
        "VCF_MAX_RETRIES": config.env.attempts,
        "ACTOR_LEARNING_RATE": actor.optim.lr,
        "KL_COEF": config.algorithm.kl_ctrl.kl_coef,
        "MAX_EPOCHS": config.trainer.total_epochs,
    }


def test_medserls_variables_and_their_published_defaults(calls):
    defaults = medserl_settings(calls(FOLDER / "medserl_train.sh")[0][1:])
    assert list(defaults.values()) == ["Qwen/Qwen3-4B", 64, 16, 2, 0.85, 0.99, 6, 3, 5e-7, 1e-4, 5]
    chosen = dict(zip(defaults, ["my model", 12, 4, 3, 0.5, 0.9, 7, 2, 1e-05, 0.01, 1], strict=True))
    variables = {name: str(value) for name, value in chosen.items()}
    assert medserl_settings(calls(FOLDER / "medserl_train.sh", **variables)[0][1:]) == chosen
    with pytest.raises(subprocess.CalledProcessError) as raised:
        calls(FOLDER / "medserl_train.sh", KL_COEF="small")
    assert "KL_COEF must be a number" in raised.value.stderr


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("my medec.jsonl", ["notes"]),
        ("some/val.csv", ["medec", "--resplit"]),
        ("some", ["medec", "--resplit"]),
        ("all", ["medec"]),
    ],
)
def test_notes_in_prompt_data_are_built_with_the_runs_prompts(calls, tmp_path, name, source):
    (tmp_path / "my medec.jsonl").write_text('{"note": "He is well."}')
    for file in (tmp_path / "some/val.csv", tmp_path / "all/MEDEC-TrainingSet.csv"):
        file.parent.mkdir()
        file.write_text("Text ID,Error Sentence ID")
    built, trained, _ = calls(FOLDER / "medserl_train.sh", "env.prompts='a b'", PROMPT_DATA=name, RUN_DIR="mine")
    assert built == ["data", *source, "--data_path", name, "--prompts", "a b", "--output_dir", "mine-data"]
    assert "data.train_files='mine-data/train.parquet'" in trained


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_each_stage_of_the_pipeline_passes_the_check(calls, medrl, tiny_model, tmp_path, hardware):
    medrl("data", "sample", "--task", "selfplay", "--output_dir", "it's my, data")
    variables = {"PRETRAIN": str(tiny_model), "PROMPT_DATA": "it's my, data", "RUN_DIR": "p", "MAX_EPOCHS": "2"}
    shared = [f"hardware={hardware}", "sft.optim.lr=0.5", "+data.apply_chat_template_kwargs.enable_thinking=false"]
    stages = calls(FOLDER / "medserl_pipeline.sh", *shared, **variables)
    assert stages[0][-3:] == shared
    assert [stage[0] for stage in stages] == ["sft", "export", "train", "export", "eval", "eval", "compare"]
    models = []
    for command, *overrides in stages:
        if command == "export":
            shutil.copytree(tiny_model, tmp_path / "exports" / overrides[1])
        elif command in CHECK_FLAGS:
            models += [each for each in overrides if each.startswith("model=")]
            overrides = [each.replace("model='p/", "model='exports/p/") for each in overrides if each != "--force"]
            status, printed = medrl("check", *CHECK_FLAGS[command], *overrides)
            assert (status, "built-in sample" in printed) == (0, False), printed
    assert models == [f"model='{model}'" for model in (tiny_model, "p/sft/model", "p/sft/model", "p/rl/model")]
    assert calls(FOLDER / "medserl_pipeline.sh", SKIP_SFT="1", **variables)[0][0] == "train"


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_radvlms_script_builds_and_trains_with_the_published_settings(calls, medrl, vision_model, hardware):
    medrl("data", "sample", "--task", "grounding", "--cases", 20, "--output_dir", "r-data")
    variables = {
        "DATA_PATH": "my sets",
        "IMAGE_DIR": "my images",
        "RUN_DIR": "r",
        "MODEL": str(vision_model("qwen3_vl")),
    }
    built, (_, *overrides), _ = calls(FOLDER / "radvlm_grpo.sh", f"hardware={hardware}", **variables)
    assert built == ["data", "grounding", "--data_dir", "my sets", "--image_dir", "my images", "--output_dir", "r-data"]
    config, _ = compose_config(overrides)
    actor = config.actor_rollout_ref.actor
    assert (config.data.train_batch_size, actor.ppo_mini_batch_size, config.actor_rollout_ref.rollout.n) == (
        512,
        128,
        8,
    )
    assert (actor.use_kl_loss, actor.kl_loss_coef, actor.clip_ratio_low, actor.clip_ratio_high) == (
        True,
        0.01,
        0.2,
        0.28,
    )
    status, printed = medrl("check", *overrides, "data.train_batch_size=8")
    assert status == 0, printed


def test_comparative_r1s_variables_and_their_published_defaults(calls):
    def settings(overrides):
        config, problems = compose_config(overrides)
        assert not problems
        actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        assert (actor.policy_loss.loss_mode, actor.clip_ratio_low, actor.clip_ratio_high) == ("gspo", 3e-4, 4e-4)
        assert actor.ppo_mini_batch_size == config.data.train_batch_size // 2
        return [config.model, config.data.train_batch_size, rollout.n, rollout.temperature, config.trainer.save_freq]

    script = FOLDER / "comparative_r1.sh"
    assert settings(calls(script)[0][1:]) == ["Qwen/Qwen3-VL-2B-Instruct", 32, 4, 0.7, 5]
    variables = {"MODEL_PATH": "m", "BATCH_SIZE": "6", "N_SAMPLES": "2", "TEMPERATURE": "0.5", "SAVE_FREQ": "9"}
    built, trained, _ = calls(script, DATA_PATH="a b", VAL_SPLITS="3", NUM_IMAGES="4", NUM_GPUS="2", **variables)
    assert built[:-2] == ["data", "comparative", "--data_path", "a b", "--val_splits=3", "--num_images=4"]
    assert settings(trained[1:]) == ["m", 6, 2, 0.5, 9]
    assert "trainer.n_gpus_per_node=2" in trained


def test_cross_validation_tests_once_on_every_fold_and_pools_them(calls):
    stages = calls(FOLDER / "comparative_cross_validate.sh", "model=m", DATA_PATH="scans", FOLDS="3", RUN_DIR="cv")
    assert [stage[4:7] for stage in stages if stage[0] == "data"] == [
        [f"--train_splits=,{train}", f"--val_splits={val}", f"--test_splits={test}"]
        for test, val, train in ("012", "120", "201")
    ]
    models = [(stage[0], each) for stage in stages[8:] for each in stage if each.startswith("model=")]
    assert models == [("train", "model='m'"), ("eval", "model='m'"), ("eval", "model='cv/train/2'")]
    assert stages[-1] == ["compare", "before=cv/before", "after=cv/after", "majority_class=cv/after:majority_class"]


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_curvs_script_warm_starts_and_trains_with_the_published_settings(calls, medrl, vision_model, scorers, hardware):
    medrl("data", "sample", "--task", "report", "--cases", 20, "--output_dir", "c/data")
    variables = {"DATA_PATH": "my set", "RUN_DIR": "c", "LORA_RANK": "4"}
    built, check, sft, _, train, _ = calls(FOLDER / "curv.sh", f"hardware={hardware}", scorers[1], **variables)
    assert built == ["data", "mimic-cxr", "--data_path", "my set", "--output_dir", "c/data"]
    assert (check[0], scorers[1] in check) == ("check", True)
    config, _ = compose_config(train[1:])
    data, rollout, model = config.data, config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    assert (data.train_batch_size, data.max_response_length, data.mm_processor_kwargs.max_pixels) == (16, 1536, 602112)
    assert (rollout.n, rollout.top_p, rollout.top_k, model.lora_rank, model.path) == (8, 0.9, 50, 4, "c/sft/model")
    for command, *overrides in (sft, train):
        tiny = (f"model={vision_model('qwen2_5_vl')}", "data.train_batch_size=8")
        status, printed = medrl("check", *CHECK_FLAGS[command], *overrides, *tiny)
        assert status == 0, printed
