"""Vision models through the real trainers, and out again."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import AutoPeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.tiny_vision import image
from tests.verl_ext.stack.runs import HERE, Run
from verl_ext.models.families import FAMILIES

pytestmark = pytest.mark.stack


def comparisons(home, model, names, *overrides):
    def row(seed, name):
        images = [{"bytes": image(seed)}, {"bytes": image(seed + 100, (56, 112))}]
        task = {"ground_truth": "A", "classes": ["benign", "malignant"], "target": "benign"}
        return {"ability": "comparative", "images": images, "reward_model": task, "extra_info": {"sample_id": name}}

    pq.write_table(pa.Table.from_pylist([row(*each) for each in enumerate(names)]), home / "rows.parquet")
    return Run(
        home,
        "train",
        "experiment=comparative",
        f"env.name={HERE / 'looking.py'}:Looking",
        f"model={model}",
        f"data={{train_files:rows.parquet,val_files:rows.parquet,train_batch_size:{len(names)}}}",
        "roles.reader.max_tokens=5",
        "best_by=reward",
        "actor_rollout_ref={rollout:{n:3},actor:{optim:{lr:1e-2}}}",
        "trainer={total_training_steps:2,val_before_train:false}",
        *overrides,
    ).succeeded()


def changed_parts(medrl, run, start, kind):
    """Whether the exported tower, and the rest, differ from the start."""
    assert medrl("export", run.folder, run.folder / "model")[0] == 0
    before, after = (
        AutoModelForImageTextToText.from_pretrained(each).state_dict() for each in (start, run.folder / "model")
    )
    changed = [name.split(".")[1] in FAMILIES[kind].tower for name in before if not before[name].equal(after[name])]
    return any(changed), not all(changed)


def test_gspo_with_lora_on_smolvlm_keeps_the_tower_and_the_processors_settings(medrl, vision_model, tmp_path):
    start = vision_model("idefics3")
    run = comparisons(tmp_path, start, "abcd", "actor_rollout_ref.model.lora_rank=2")
    assert max(run.series("actor/log_prob_gap_max")) < 1e-3
    assert max(run.series("actor/pg_clipfrac")) > 0
    assert run.series("actor/images_computed") == [0, 0]  # The sampler had computed them.
    assert changed_parts(medrl, run, start, "idefics3") == (False, True)
    assert AutoProcessor.from_pretrained(run.folder / "model").image_processor.do_image_splitting is False

    assert medrl("export", run.folder, tmp_path / "adapter", "--adapter")[0] == 0
    merged = AutoModelForImageTextToText.from_pretrained(run.folder / "model").state_dict()
    by_peft = AutoPeftModel.from_pretrained(tmp_path / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(by_peft, merged)


def test_qwen_trains_its_tower_on_two_ranks_of_which_one_has_no_image(medrl, vision_model, tmp_path):
    start, actor = vision_model("qwen3_vl"), "{freeze_vision_tower:false,ppo_mini_batch_size:2,use_kl_loss:true}"
    run = comparisons(tmp_path, start, ["a", "blind"], "trainer.n_gpus_per_node=2", f"actor_rollout_ref.actor={actor}")
    assert max(run.series("actor/log_prob_gap_max")) < 1e-3
    assert run.series("actor/prefixes_shared") == [1, 1]
    assert "GSPO clips nothing" in run.console
    assert changed_parts(medrl, run, start, "qwen3_vl") == (True, True)


@pytest.mark.parametrize(("kind", "frozen"), [("gemma3", True), ("qwen2_5_vl", False), ("llava_onevision", False)])
def test_sft_on_the_sample_then_export_and_eval(medrl, vision_model, tmp_path, kind, frozen):
    start = vision_model(kind)
    settings = (
        "trainer.total_training_steps=6",
        "optim.lr=1e-2",
        "data.val_max_samples=4",
        f"freeze_vision_tower={frozen}",
    )
    run = Run(tmp_path, "sft", "experiment=grounding", f"model={start}", *settings).succeeded()
    losses = run.series("train/loss")
    assert losses[-1] < 0.9 * losses[0]
    assert changed_parts(medrl, run, start, kind) == (not frozen, True)
    published_name = (
        "visual.merger.ln_q.weight" if "qwen" in kind else "vision_tower.vision_model.post_layernorm.weight"
    )
    assert published_name in load_file(run.folder / "model/model.safetensors")
    settings = (
        f"model={run.folder}",
        "data.val_max_samples=2",
        "roles.reader.max_tokens=4",
        f"run_dir={tmp_path / 'eval'}",
    )
    status, printed = medrl("eval", "experiment=grounding", "hardware=cpu", "token_caps.max_cut_share=1", *settings)
    assert status == 0, printed
    assert "2 episodes. Results" in printed
