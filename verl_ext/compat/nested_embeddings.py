"""Keep veRL from making two FSDP units of one embedding.

In a model with untied embeddings, veRL wraps every embedding layer, also one inside a block that it has already
wrapped. SigLIP's position embedding is such a layer, and its forward pass then fails.
"""

from typing import Any

from torch import nn


def unwrap_holders(model: Any) -> None:
    """Take the blocks that hold an embedding off the list of those that veRL wraps."""
    if not getattr(model.config, "tie_word_embeddings", False):
        holders = {
            type(each).__name__
            for each in model.modules()
            if any(isinstance(child, nn.Embedding) for child in each.children())
        }
        model._no_split_modules = sorted(set(model._no_split_modules) - holders)
