"""Convert veRL's sharded checkpoint to a plain Hugging Face folder.

veRL's own merger rounds to bf16 and leaves a LoRA adapter beside an unchanged base model.
"""

import json
import logging
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoConfig

from envs.core.errors import UserError
from verl_ext.compat import siglip_names
from verl_ext.models.hub import ORIGIN
from verl_ext.models.processing import auto_class
from verl_ext.runs.checkpoints import trained_from


def export(weights: Path, out_dir: Path, dtype: str = "float32", trust_remote_code: bool = False) -> None:
    try:
        model = _assemble(weights, trust_remote_code)
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"The checkpoint {weights} will not load: {' '.join(str(error).split())[:400]}") from error
    try:
        out_dir.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out_dir.parent, prefix=".exporting-") as scratch:
            staging = Path(scratch, "model")
            state = model.to(getattr(torch, dtype)).state_dict()
            renamed = {siglip_names.for_vllm(name): each for name, each in state.items()}
            model.save_pretrained(staging, state_dict=renamed)
            # The tokenizer, the generation config and any custom code.
            kept = shutil.ignore_patterns("config.json", "model*.safetensors*")
            shutil.copytree(weights / "huggingface", staging, ignore=kept, dirs_exist_ok=True)
            if base := trained_from(weights):
                (staging / ORIGIN).write_text(json.dumps({"format_version": 1, "base_model": base}))
            for file in staging.glob("*.safetensors"):  # The library makes them private, whatever the umask.
                shutil.copymode(staging / "config.json", file)
            staging.replace(out_dir)
    except OSError as error:
        raise UserError(f"Cannot write to {out_dir}: {error}") from error


def _assemble(weights: Path, trust_remote_code: bool) -> Any:
    state = full_state(weights)
    config = AutoConfig.from_pretrained(weights / "huggingface", trust_remote_code=trust_remote_code)
    adapted = [name.removeprefix("base_model.model.").partition(".lora_")[0] for name in state if ".lora_" in name]
    with init_empty_weights(include_buffers=False):
        model = auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
        if adapted:
            lora = json.loads((weights / "lora_train_meta.json").read_text())
            adapter = LoraConfig(r=lora["r"], lora_alpha=lora["lora_alpha"], target_modules=adapted)
            model = get_peft_model(model, adapter)
    model.load_state_dict(state, strict=True, assign=True)
    # Loading has untied the embeddings. They stay apart only where an adapter is about to change one of them.
    if not any(hasattr(end, "base_layer") for end in (model.get_input_embeddings(), model.get_output_embeddings())):
        model.tie_weights()
    return model.merge_and_unload() if adapted else model


def full_state(weights: Path) -> dict[str, torch.Tensor]:
    """Return the whole state dict, joined from the shards of all ranks."""
    ranks = json.loads((weights / "fsdp_config.json").read_text())["world_size"]
    logging.getLogger("torch.distributed.device_mesh").setLevel(logging.ERROR)  # It misses a process group.
    files = [weights / f"model_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]
    shards = [torch.load(file, map_location="cpu", weights_only=True, mmap=True) for file in files]
    state = {}
    for name, first in shards[0].items():
        if isinstance(first, DTensor) and isinstance(shard_by := first.placements[-1], Shard):
            # With hybrid sharding, the ranks of the mesh's last dimension hold one whole copy.
            parts = [shard[name].to_local() for shard in shards[: first.device_mesh.shape[-1]]]
            state[name] = torch.cat(parts, dim=shard_by.dim)
        else:
            state[name] = first.to_local() if isinstance(first, DTensor) else first
    return state
