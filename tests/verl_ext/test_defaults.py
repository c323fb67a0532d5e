"""The rate, the batch and the limits on tokens follow the model and the data, unless somebody has set them."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny, tiny_vision
from tests.mock_api import said
from verl_ext.planning.build import make_plan

pytestmark = pytest.mark.slow
QWEN = {"vocab_size": 151936, "num_key_value_heads": 2, "num_hidden_layers": 28, "max_position_embeddings": 32768}
SIZES = {
    "135M": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    | {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True},
    "1.5B": QWEN | {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12}
    | {"tie_word_embeddings": True},
    "7.6B": QWEN | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
    | {"num_key_value_heads": 4, "vocab_size": 152064},
}  # fmt: skip
LORA = {"sft": "model.lora_rank=8", "train": "actor_rollout_ref.model.lora_rank=8"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: tiny.hollow(root / name, **settings) for name, settings in SIZES.items()}


@pytest.fixture
def check(medrl, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*overrides, status=0):
        found, printed = medrl("check", "experiment=qa", f"model={tiny_model}", *overrides)
        assert found == status, printed
        return printed

    return run


@pytest.fixture
def questions(medrl, tmp_path):
    """Builds so many questions, and gives the overrides that train on them."""

    def build(count, context="A note.", answer="yes", stage="train"):
        rows = [{"context": f"{context} {n}", "question": "Is it?", "answer": answer} for n in range(count)]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        assert medrl("data", "qa", "--data_path", tmp_path / "rows.json", "--output_dir", tmp_path / "rows")[0] == 0
        prefix = "sft_" * (stage == "sft")
        return [f"data.{split}_files={tmp_path}/rows/{prefix}{split}.parquet" for split in ("train", "val")]

    return build


# By hand: 0.1345^-0.75 = 4.50, 1.544^-0.75 = 0.722 and 7.616^-0.75 = 0.218.
@pytest.mark.parametrize(
    ("size", "stage", "lora", "rate"),
    [
        ("135M", "sft", False, 1.8e-4),
        ("135M", "sft", True, 3e-4),
        ("135M", "train", False, 2.7e-5),
        ("1.5B", "train", False, 4.3e-6),
        ("1.5B", "train", True, 4.3e-5),
        ("7.6B", "sft", True, 8.7e-5),
    ],
)
def test_the_rate_follows_the_stage_the_size_and_lora(models, tmp_path, size, stage, lora, rate):
    tree = make_plan(["experiment=qa", f"model={models[size]}", *[LORA[stage]] * lora], stage, tmp_path).tree
    assert (tree if stage == "sft" else tree.actor_rollout_ref.actor).optim.lr == rate


@pytest.mark.parametrize(
    ("size", "given", "lines"),
    [
        ("1.5B", "--sft hardware=gpu", ["65 steps of 32 dialogues", "2.9e-05, with 6 steps of warm-up and cosine"]),
        ("7.6B", "--sft hardware=node", ["32 steps of 64 dialogues", "8.7e-06, with 3 steps of warm-up and cosine"]),
        ("7.6B", "hardware=node", ["32 steps of 64 cases x 8", "1.3e-06, with 3 steps of warm-up and no decay"]),
    ],
)
def test_check_prints_the_plan_for_a_gpu(check, questions, models, size, given, lines):
    data = questions(2600, stage="sft" if "--sft" in given else "train")
    printed = check(f"model={models[size]}", *given.split(), *data)
    expected = [*lines, f"Trained: all of the language model's {size} weights", "Token caps: "]
    assert [line for line in expected if line not in printed] == [], printed


def test_a_frozen_tower_does_not_count_towards_the_size(check, vision_model):
    printed = check("--sft", "experiment=vqa", f"model={vision_model('qwen3_vl')}")
    assert re.search(r"language model's [\d.]+M weights; the vision tower is frozen", printed), printed


@pytest.mark.parametrize(
    ("given", "batch"),
    [
        ("--sft", "4 dialogues"),
        ("--sft trainer.n_gpus_per_node=3", "3 dialogues"),
        ("data.train_max_samples=5", "5 cases"),
        ("actor_rollout_ref.actor.ppo_mini_batch_size=3", "6 cases"),
    ],
)
def test_the_default_batch_suits_the_rows_the_ranks_and_the_mini_batch(check, given, batch):
    assert f"steps of {batch}" in check(*given.split())


def test_what_the_user_sets_stays(check):
    printed = check(
        "--sft", "optim={lr:0.5,lr_warmup_steps_ratio:0.5,lr_scheduler_type:constant}", "data.train_batch_size=16"
    )
    assert "16 steps of 16 dialogues" in printed and "0.5, with 8 steps of warm-up and no decay" in printed, printed


def test_what_a_published_experiment_sets_stays(check):
    printed = check("experiment=doctor_agent_dynamic", "hardware=cpu", "data.train_max_samples=256")
    assert "2 steps of 128 cases" in printed and "1e-06, with 0 steps of warm-up" in printed, printed
    assert "256 for a reply of the doctor" in printed and "1024 for a prompt, and 5504" in printed, printed


def caps(printed):
    return list(map(int, re.findall(r"\d+", re.search("Token caps: .*", printed)[0])))


def test_the_limits_grow_with_the_prompts_and_the_right_answers(check, questions):
    """This tokenizer takes a token for each of these letters."""
    reply, prompt, _ = caps(check(*questions(20, context="Q" * 3000, answer="Z" * 600)))
    assert 900 <= reply < 1100 and 3000 < prompt < 3500
    assert 3000 < caps(check("--sft", *questions(20, context="Q" * 3000, stage="sft")))[0] < 4200
    assert caps(check("--sft", *questions(20, context="Q" * 5000, stage="sft")))[0] > 5000


def test_the_limits_grow_with_the_images(medrl, vision_model, tmp_path):
    row = {"question": "Is it?", "answer": "yes", "image": [{"bytes": tiny_vision.image(0)}]}
    pq.write_table(pa.Table.from_pylist([row | {"id": str(n)} for n in range(3)]), tmp_path / "rows.parquet")
    medrl("data", "qa", "--data_path", tmp_path / "rows.parquet", "--split", "test", "--output_dir", tmp_path / "d")
    given = ("experiment=vqa", f"model={vision_model('qwen3_vl')}", f"data.val_files={tmp_path}/d/test.parquet")
    status, printed = medrl("check", "--eval", *given, "data.mm_processor_kwargs={min_pixels:800000,max_pixels:900000}")
    assert (status, caps(printed)[1] > 1024) == (0, True), printed


def test_a_model_that_reasons_gets_room_to_within_its_context(check, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "thinker")
    thought = "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    (tmp_path / "thinker/chat_template.jinja").write_text(tiny.CHATML + thought)
    assert caps(check("model=thinker")) == [512 + 4096, *caps(check())[1:2], 2048 + 4096]
    assert caps(check("model=thinker", "+data.apply_chat_template_kwargs.enable_thinking=false"))[0] == 512
    assert sum(caps(check("model=thinker", "data.max_prompt_length=4000"))[1:]) == 8192


@pytest.mark.parametrize("key", ["roles.doctor.max_tokens", "data.max_response_length"])
@pytest.mark.parametrize("stage", [(), ("--eval",)])
def test_check_refuses_a_limit_that_cuts_off_the_oracle(check, key, stage):
    printed = check(*stage, "experiment=consultation", "roles.patient.kind=scripted", f"{key}=20", status=2)
    assert f"{key}=20 cuts off right answers" in printed


def test_an_api_is_sent_no_limit_but_the_users(medrl, api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.answer = lambda body: said('{"criteria_met": true}' if body["model"] == "judge" else "Rest.")
    given = ("eval", "experiment=rubric", "data.val_max_samples=1", f"policy={{url:'{api.url}',model:doctor}}")
    given += (f"roles.judge={{kind:api,url:'{api.url}',model:judge}}",)
    medrl(*given)
    assert {(body["model"], body.get("max_tokens")) for body in api.bodies} == {("doctor", None), ("judge", None)}
    api.bodies.clear()
    medrl(*given, "roles.responder.max_tokens=700")
    assert {(body["model"], body.get("max_tokens")) for body in api.bodies} == {("doctor", 700), ("judge", None)}


@pytest.mark.parametrize("task", ["experiment=consultation", "experiment=rubric roles.judge.kind=served"])
def test_two_models_are_evaluated_with_the_same_frozen_model(check, tiny_model, tmp_path, task):
    for seed in (1, 2):
        tiny.save(tmp_path / f"model{seed}", seed=seed)
        printed = check("--eval", *task.split(), f"model=model{seed}", f"default_models.text={tiny_model}")
        assert f"served {tiny_model}" in printed


def test_a_finished_score_is_never_another_models(medrl, tiny_model, tmp_path):
    given = ("eval", "experiment=qa", "data.val_max_samples=1", "roles.solver.max_tokens=2", f"run_dir={tmp_path}/run")
    medrl(*given, f"model={tiny_model}")
    status, printed = medrl(*given, f"model={tiny.save(tmp_path / 'other', seed=1)}")
    assert (status, "model.path has other content" in printed) == (2, True), printed


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("optim.lr=1e-5", "Did you mean actor_rollout_ref.actor.optim.lr?"),
        ("lr_warmup_steps=3", "Did you mean actor_rollout_ref.actor.optim.lr_warmup_steps?"),
        ("model.lora_alpha=8", "Did you mean actor_rollout_ref.model.lora_alpha?"),
        ("--sft actor_rollout_ref.actor.optim.lr=1e-5", "Did you mean optim.lr?"),
        ("--sft actor_rollout_ref.model.lora_rank=8", "Did you mean model.lora_rank?"),
        ("algo=opo", "write algorithm.adv_estimator=opo"),
        ("algo=grpo_passk", "write algorithm.adv_estimator=grpo_passk"),
        ("algo=grop", "Did you mean grpo?"),
    ],
)
def test_a_key_of_the_other_stage_gets_the_one_that_has_the_effect(check, given, advice):
    assert advice in check(*given.split(), status=2)


@pytest.mark.parametrize(
    "given",
    [
        "+trainer.early_stopping_patience=3",
        "++data.shuffle_seed=3",
        "+algorithm={beta:0.1}",
        "+early_stopping=true",
        "+optim.lr=1e-5",
        "--sft +trainer.eval_steps=3",
        "--eval +data.limit=3",
    ],
)
def test_an_added_key_that_nothing_reads_is_refused(check, given):
    assert "would have no effect" in check(*given.split(), status=2)


def test_an_added_key_that_is_read_is_taken(check):
    assert "7 steps of" in check("+steps=7", "trainer.total_training_steps=${steps}", "+trainer.wandb_proxy=none")
