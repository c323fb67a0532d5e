"""Switch a model's attention function through transformers' private `_attn_implementation`.

The public `set_attn_implementation` reads the source file of the model's class, which FSDP and PEFT replace.
"""

from typing import Any


def switch_attention(config: Any, name: str) -> str:
    """Make the model of this config use the named attention function, and return the one that it used."""
    before: str = config._attn_implementation
    config._attn_implementation = name
    return before
