"""Compute attention over a tree of tokens, for any transformers model that uses the library's attention interface.

The model sees one flat sequence. A `Layout`, passed as the `token_layout` argument, decides who attends to whom.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from verl_ext.compat.transformers_patches import switch_attention

TREE_ATTENTION = "medrl_tree"


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Compute one layer's attention. The inputs and the result are [1, heads, tokens, head size]."""


class Visibility:
    """This class holds the attention mask of a block of queries. It is built once, and serves every layer."""

    def __init__(
        self, sees: Tensor, query_positions: Tensor, key_positions: Tensor, mutual: Tensor | None = None
    ) -> None:
        """Take boolean [queries, keys] masks. The pairs in `mutual` attend whatever their order and distance."""
        self._sees, self._query_positions, self._key_positions = sees, query_positions, key_positions
        self._mutual = mutual
        self._biases: dict[tuple[int | None, int, torch.dtype], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        _, heads, tokens, size = query.shape
        # The heads that share a key head become further queries of it, so keys and values are never repeated.
        fold = heads // key.shape[1]
        bias = self._biases.get((window, fold, query.dtype))
        if bias is None:
            sees = self._sees
            if window is not None:
                sees = sees & (self._query_positions[:, None] - self._key_positions < window)
            if self._mutual is not None:
                sees = sees | self._mutual
            bias = query.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf).repeat(fold, 1)[None, None]
            self._biases[window, fold, query.dtype] = bias
        folded = query.reshape(1, heads // fold, fold * tokens, size)
        mixed = torch.nn.functional.scaled_dot_product_attention(folded, key, value, bias, scale=scale)
        return mixed.reshape(1, heads, tokens, -1)


def run_numbers(marked: Tensor) -> Tensor:
    """Return for each marked token the number of its unbroken run, from 1, and 0 for the other tokens."""
    return (marked & ~torch.cat([marked.new_zeros(1), marked[:-1]])).cumsum(0) * marked


def same_run(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries[:, None] == keys) & (keys > 0)


def _tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    token_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    mixed = token_layout.attend(module.layer_idx, query, key, value, scaling, sliding_window)
    return mixed.transpose(1, 2).contiguous(), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)


def avoid_cudnn_attention() -> None:
    """Keep SDPA from cuDNN's kernels in this process. They build a plan for each new shape, and few shapes recur."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def dropout(hf_config: Any) -> str | None:
    """Return a reason against sharing tokens if the model has dropout, which each sequence must draw by itself."""
    values = hf_config.get_text_config().to_dict()
    rates = [name for name in values if name.endswith(("dropout", "pdrop"))]
    active = [name for name in rates if values[name] and not name.startswith(("summary", "classifier"))]
    return f"the model trains with {active[0]}" if active else None


def obstacle(model: Any) -> str | None:
    """Return why this model cannot run on a tree of tokens, as far as can be told without running it."""
    if not model.is_backend_compatible():
        return f"{type(model).__name__} does not use transformers' attention interface"
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"the model has layers of type {', '.join(sorted(others))}"
    return None


@contextmanager
def tree_attention(model: Any) -> Iterator[None]:
    """Switch the model to tree attention. With gradient checkpointing, run the backward pass in this context too."""
    config = model.config.get_text_config()  # A vision tower keeps its own attention.
    usual = switch_attention(config, TREE_ATTENTION)
    try:
        yield
    finally:
        switch_attention(config, usual)
