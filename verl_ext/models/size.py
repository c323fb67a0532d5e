"""Read a model's dimensions from its config and the headers of its weight files."""

import math
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

from verl_ext.models.attention import dropout
from verl_ext.models.checks import as_user_error
from verl_ext.models.hub import language_shapes, weight_shapes

_ALTERING_LOGITS = ("final_logit_softcapping", "logits_scaling", "logit_scale")


@dataclass(frozen=True)
class Size:
    parameters: int
    tower_parameters: int
    """This many of the parameters belong to the vision tower."""
    linear_parameters: int
    """This many belong to the language model's linear layers, without its output layer."""
    lora_parameters: int
    """A LoRA adapter of rank 1 on all the language model's linear layers has this many parameters."""
    stored_bytes: int
    layers: int
    width: int
    mlp_width: int
    vocabulary: int
    heads: int
    cache_bytes: int
    """One token's keys and values take this many bytes in half precision."""
    has_dropout: bool
    alters_logits: bool
    """This is true if the model's config scales or caps its logits."""

    @property
    def layer_bytes(self) -> int:
        """Return the bytes that one layer keeps of a token for the backward pass, in half precision."""
        return 24 * self.width + 8 * self.mlp_width

    @classmethod
    def of(cls, folder: str, trust_remote_code: bool = False) -> "Size":
        with as_user_error(f"The model {folder} will not load"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            text, files = config.get_text_config(), list(Path(folder).glob("model*.safetensors"))
            shapes, language = weight_shapes(folder), language_shapes(folder)
            layers, width, heads = text.num_hidden_layers, text.hidden_size, text.num_attention_heads
        cached = (getattr(text, "num_key_value_heads", 0) or heads) * (getattr(text, "head_dim", 0) or width // heads)
        linear = [shape for shape in language if len(shape) == 2 and text.vocab_size not in shape]
        parameters = sum(map(math.prod, shapes.values()))
        return cls(
            parameters=parameters,
            tower_parameters=parameters - sum(map(math.prod, language)),
            linear_parameters=sum(map(math.prod, linear)),
            lora_parameters=sum(map(sum, linear)),
            stored_bytes=sum(file.stat().st_size for file in files),
            layers=layers,
            width=width,
            mlp_width=getattr(text, "intermediate_size", None) or 4 * width,
            vocabulary=text.vocab_size,
            heads=heads,
            cache_bytes=4 * layers * cached,
            has_dropout=bool(dropout(config)),
            alters_logits=any(getattr(text, key, None) for key in _ALTERING_LOGITS),
        )
