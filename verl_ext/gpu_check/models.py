"""Models with random weights, in the shapes of the defaults: Qwen2.5-1.5B and Qwen3-VL-2B."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verl_ext.gpu_check import Kind, Result, Setup
from verl_ext.models.processing import auto_class

_SPECIAL = {"pad": "<|endoftext|>", "start": "<|im_start|>", "eos": "<|im_end|>"}
_MARKERS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_MARKERS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_DIMENSIONS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_REAL = {"text": (1536, 8960, 28, 12, 2), "vision": (2048, 6144, 28, 16, 8)}
_TINY = (64, 128, 2, 4, 2)
_TOWER = ("hidden_size", "intermediate_size", "depth", "num_heads", "deepstack_visual_indexes")


def _tokenizer(size: int) -> Any:
    """Return a tokenizer that reads a byte as a token, and has a word for every other id that a model may sample."""
    special = [*_SPECIAL.values(), *_MARKERS.values()]
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"Ġ{number}" for number in range(size - len(words) - len(special))]
    backend = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_SPECIAL["eos"], pad_token=_SPECIAL["pad"], chat_template=_TEMPLATE
    )


def describe(folder: Path, kind: Kind, tiny: bool = False) -> Any:
    """Write all of a model but its weights, and return its config."""
    tokenizer = _tokenizer(512 if tiny else 151_936)
    text: dict[str, Any] = dict(zip(_DIMENSIONS, _TINY if tiny else _REAL[kind], strict=True))
    text |= {"vocab_size": len(tokenizer), "max_position_embeddings": 32_768, "tie_word_embeddings": True}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    text |= {"head_dim": 16, "initializer_range": 0.1} if tiny else {"head_dim": 128}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    if kind == "text":
        config = hf.AutoConfig.for_model("qwen2", **text, rope_parameters=rope)
        tokenizer.save_pretrained(folder)
    else:
        rope |= {"mrope_section": [4, 2, 2] if tiny else [24, 20, 20], "mrope_interleaved": True}
        tower = dict(zip(_TOWER, (32, 64, 2, 2, [0]) if tiny else (1024, 4096, 24, 16, [5, 11, 17]), strict=True))
        config = hf.AutoConfig.for_model(
            "qwen3_vl",
            text_config=text | {"rope_parameters": rope},
            vision_config=tower | {"out_hidden_size": text["hidden_size"]},
            tie_word_embeddings=True,
            **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _MARKERS.items()},
        )
        pixels = {"shortest_edge": 2**12 if tiny else 2**16, "longest_edge": 2**14 if tiny else 2**24}
        images, video = hf.Qwen2VLImageProcessor(patch_size=16, size=pixels), hf.Qwen3VLVideoProcessor()
        hf.Qwen3VLProcessor(images, tokenizer, video, chat_template=_TEMPLATE).save_pretrained(folder)
    config.save_pretrained(folder)
    return config


def make(setup: Setup) -> Iterator[Result]:
    config = describe(setup.model, setup.kind, setup.tiny)
    torch.manual_seed(0)
    with torch.device("cpu" if setup.tiny else "cuda"):
        model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(setup.model)
    count, device = model.num_parameters(), "the CPU" if setup.tiny else torch.cuda.get_device_name()
    measured = f"{count:,} on {device}, torch {torch.__version__}"
    yield Result("random weights", "ok", measured, figures={"parameters": count})
