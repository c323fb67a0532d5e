"""QLoRA through the real trainers, and out again."""

import json
from statistics import mean

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import tiny
from tests.verl_ext.stack.runs import Run, toy_run
from tests.verl_ext.stack.test_vision import comparisons

pytestmark = pytest.mark.stack
IDS = torch.arange(10, 40)[None]


def test_rl_learns_on_two_ranks_with_a_sampler_that_holds_the_same_weights(tmp_path):
    # With untied embeddings, only the first rank reads the weights.
    model = tiny.save(tmp_path / "model", tie_word_embeddings=False)
    settings = "actor_rollout_ref={model:{lora_rank:4,lora_alpha:32},actor:{use_kl_loss:true,optim:{lr:1e-2}}}"
    trainer = "trainer={n_gpus_per_node:2,total_training_steps:24,val_before_train:false,test_freq:-1}"
    run = toy_run(tmp_path, model, "qlora=true", settings, trainer).succeeded()
    letters = run.series("train/letters")
    assert mean(letters[-3:]) > letters[0] + 0.1
    assert max(run.series("actor/log_prob_gap_max")) < 1e-3


def test_sft_resumes_and_both_exports_give_the_trained_models_logits(tmp_path, tiny_model, medrl):
    def start():
        trainer = "trainer={total_training_steps:6,save_freq:2,max_ckpt_to_keep:null}"
        settings = ("qlora=true", "optim={lr:1e-2,lr_scheduler_type:constant}", trainer)
        return Run(tmp_path, "sft", "experiment=consultation", f"model={tiny_model}", *settings).succeeded()

    unbroken = start().rewind(2)
    run = start()
    assert "Resuming after step 2" in run.console
    losses = run.series("train/loss")
    assert losses == pytest.approx(unbroken.series("train/loss"), rel=1e-5) and losses[-1] < losses[0] - 0.5
    assert {tensor.dtype for name, tensor in run.weights().items() if "base_layer.weight" in name} == {
        torch.uint8,
        torch.int32,
    }

    assert medrl("export", run.folder, tmp_path / "merged")[0] == 0
    assert medrl("export", run.folder, tmp_path / "adapter", "--adapter")[0] == 0
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=nf4)
    trained = PeftModel.from_pretrained(base, tmp_path / "adapter").train()  # On some CPUs, eval mode computes in bf16.
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, trained(IDS).logits, atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "merged/medrl.json").read_text())["qlora"]
    assert "4-bit NF4" in (tmp_path / "adapter/README.md").read_text()


def test_sft_from_an_adapter_exports_it_at_the_alpha_that_it_was_trained_with(tmp_path, tiny_model, medrl):
    adapter = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(tiny.model(), adapter).save_pretrained(tmp_path / "start")
    settings = (f"model.lora_adapter_path={tmp_path / 'start'}", "model.lora_rank=2", "trainer.total_training_steps=1")
    run = Run(tmp_path, "sft", "experiment=consultation", f"model={tiny_model}", "qlora=true", *settings).succeeded()
    assert medrl("export", run.folder, tmp_path / "adapter", "--adapter")[0] == 0
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["lora_alpha"] == 6


def test_a_vision_model(vision_model, tmp_path, medrl):
    run = comparisons(tmp_path, vision_model("qwen2_5_vl"), "ab", "qlora=true", "trainer.test_freq=-1")
    assert max(run.series("actor/log_prob_gap_max")) < 1e-3 and min(run.series("actor/grad_norm")) > 0
    assert run.series("actor/prefixes_shared") == [1, 1]
    assert medrl("export", run.folder, tmp_path / "merged")[0] == 0
