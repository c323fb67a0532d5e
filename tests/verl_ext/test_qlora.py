"""QLoRA's 4-bit model, held to transformers' own use of bitsandbytes, and its settings."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from envs.core.errors import UserError
from tests import tiny
from tests.tiny_vision import FAMILIES
from tests.verl_ext.engines import build
from verl_ext.cluster.memory import GB, trainer_memory
from verl_ext.models import families
from verl_ext.models.processing import auto_class
from verl_ext.models.quantized import Dequantized, NF4Linear, load_quantized
from verl_ext.planning import hardware
from verl_ext.planning.build import make_plan
from verl_ext.planning.environment import platform_variables
from verl_ext.rollout.local.server import load_model
from verl_ext.trainer import preflight

pytestmark = pytest.mark.slow
IDS = torch.arange(10, 40).view(2, 15)


def logits_and_gradient(model):
    inputs = model.get_input_embeddings()(IDS).detach().requires_grad_()
    logits = model(inputs_embeds=inputs).logits
    return logits, *torch.autograd.grad(logits.square().sum(), inputs)


@pytest.mark.parametrize("kind", ["llama", "qwen2"], ids=["no biases", "biases"])
def test_logits_and_gradients_are_those_of_transformers_4_bit_model(tmp_path, kind):
    folder = tiny.save(tmp_path, kind=kind)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4).train()
    ours = load_quantized(AutoModelForCausalLM, folder, torch.float32, "cpu")
    torch.testing.assert_close(logits_and_gradient(ours), logits_and_gradient(theirs))
    assert (ours(IDS).logits - tiny.model(kind)(IDS).logits).abs().max() > 0.1

    unpacked = tiny.model(kind)
    unpacked.load_state_dict(dict(Dequantized(ours.state_dict())))
    torch.testing.assert_close(unpacked(IDS).logits, ours(IDS).logits)


def test_the_4_bits_are_the_same_whatever_the_model_computes_in(tiny_model):
    wide, narrow = (load_model(tiny_model, dtype=dtype, quantized=True) for dtype in ("float32", "bfloat16"))
    assert narrow.to(torch.bfloat16)(IDS).logits.dtype == torch.bfloat16
    pairs = zip(wide.model.layers.buffers(), narrow.model.layers.buffers(), strict=True)
    assert [first.equal(second) for first, second in pairs] == [True] * 2 * 7 * 2


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_vision_model_keeps_its_tower_and_output_layer(vision_model, kind):
    model = load_model(vision_model(kind), quantized=True)
    packed = [name for name, layer in model.named_modules() if isinstance(layer, NF4Linear)]
    assert len(packed) == 7 * model.config.get_text_config().num_hidden_layers
    assert not {part for name in packed for part in name.split(".")} & {*families.FAMILIES[kind].tower, "lm_head"}


@pytest.mark.parametrize("merge", [False, True])
def test_vllm_is_sent_the_rounded_base_with_or_without_the_adapter(one_rank, tiny_model, merge):
    engine, *_ = build(tiny_model, model={"lora_rank": 2, "lora_alpha": 8, "lora": {"qlora": True, "merge": merge}})
    for name, parameter in engine.module.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    weights, adapter = engine.get_per_tensor_param(base_sync_done=False)
    sampler = auto_class(AutoConfig.from_pretrained(tiny_model)).from_pretrained(tiny_model)
    sampler.load_state_dict(dict(weights))
    with torch.no_grad():
        base, trained = load_model(tiny_model, quantized=True)(IDS).logits, engine.module(input_ids=IDS).logits
    assert (adapter is None, (base - trained).abs().max() > 0.1) == (merge, True)
    torch.testing.assert_close(sampler(IDS).logits, trained if merge else base, atol=1e-4, rtol=0)


@pytest.fixture
def plan(tiny_model, tmp_path):
    def of(*overrides, stage="train"):
        return make_plan(
            ["experiment=consultation", f"default_models.text={tiny_model}", *overrides], stage, tmp_path / "sample"
        )

    return of


def test_one_setting_is_enough_and_the_users_own_are_kept(plan):
    model = plan("qlora=true").config.actor_rollout_ref.model
    assert (model.lora_rank, model.lora_alpha, model.lora.qlora) == (32, 32, True)
    sft = plan("qlora=true", "optim.lr=1e-3", stage="sft").tree
    assert (sft.model.lora_rank, sft.optim.lr, sft.model.lora.qlora) == (32, 1e-3, True)
    assert plan("qlora=true", "model.lora_rank=4", stage="sft").tree.model.lora_rank == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["qlora=nf4"], "takes true or false"),
        (["qlora=true", "model.lora_rank=0"], "Raise model.lora_rank"),
        (["qlora=true", "model.target_modules=[q_proj,lm_head]"], "no LoRA on the embeddings"),
        (["model.lora.qlora=true"], "Set qlora instead"),
    ],
)
def test_a_mistake_is_named(plan, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(*overrides, stage="sft")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "gpt2"}, "is a Conv1D"),
        ({"kind": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 1}, "quantises plain linear layers"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised already"),
    ],
)
def test_a_model_that_cannot_be_quantised_is_refused(plan, tmp_path, changes, message):
    planned = plan("qlora=true", f"model={tiny.save(tmp_path / 'model', **changes)}", stage="sft")
    with pytest.raises(UserError, match=message):
        preflight.check(planned.config, "sft")


@pytest.mark.parametrize("kl", [False, True])
def test_kl_that_would_undo_a_loaded_adapter_gets_a_warning(plan, tmp_path, kl):
    get_peft_model(tiny.model(), LoraConfig(r=2, target_modules="all-linear")).save_pretrained(tmp_path / "adapter")
    model = f"actor_rollout_ref.model={{lora_rank:2,lora_adapter_path:{tmp_path / 'adapter'}}}"
    planned = plan("qlora=true", model, f"actor_rollout_ref.actor.use_kl_loss={kl}", "algorithm.use_kl_in_reward=false")
    assert ("without any adapter" in " ".join(preflight.check(planned.config, "train"))) == kl


@pytest.mark.parametrize("qlora", [False, True])
def test_only_qlora_gives_freed_memory_back(plan, qlora):
    variables = platform_variables(plan(f"qlora={qlora}", "hardware=cpu").config, ranks=1, cores=2)
    assert ("MALLOC_TRIM_THRESHOLD_" in variables) != qlora


def test_a_layer_quantised_in_pieces_gets_the_same_bits(tiny_model, monkeypatch):
    whole = load_model(tiny_model, quantized=True).state_dict()
    monkeypatch.setattr("verl_ext.models.quantized._PIECE", 3 * 64)
    torch.testing.assert_close(load_model(tiny_model, quantized=True).state_dict(), whole, atol=0, rtol=0)


def test_an_evaluation_says_that_it_does_not_quantise(plan):
    assert "A model is run as it was saved" in " ".join(plan("qlora=true", stage="eval").notes)


def test_a_machine_without_bitsandbytes_is_named(medrl, tiny_model, monkeypatch):
    monkeypatch.setattr(hardware, "PACKAGES", ("verl_ext", "verl"))
    _, printed = medrl("check", "experiment=consultation", f"model={tiny_model}", "qlora=true")
    assert "bitsandbytes is not installed" in printed


def test_rounding_a_merged_export_again_gets_a_warning(plan, tiny_model, tmp_path):
    export = shutil.copytree(tiny_model, tmp_path / "export")
    (export / "medrl.json").write_text(json.dumps({"base_model": str(tiny_model), "qlora": True}))
    assert "export --adapter" in " ".join(plan("qlora=true", f"model={export}", stage="sft").warnings)
    assert not plan(f"model={export}", stage="sft").warnings


def test_the_estimate_counts_the_bytes_that_are_held(plan, tiny_model):
    lora, qlora = (trainer_memory(plan("model.lora_rank=2", f"qlora={each}", stage="sft")) for each in (False, True))
    plain, packed = (
        sum(tensor.nbytes for tensor in load_model(tiny_model, quantized=each).state_dict().values())
        for each in (False, True)
    )
    assert (lora.state - qlora.state) * GB == pytest.approx(plain - packed)
