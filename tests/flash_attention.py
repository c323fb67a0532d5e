"""Flash attention's two operations as a plain loop on the CPU, so that torch's own `varlen_attn` runs there."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch

from verl_ext.models import attention


def _weights(query, key, query_offsets, key_offsets, max_q, max_k, scale, left, right):
    """Yield each sequence's slices, its keys for every query head, and its attention weights [heads, queries, keys]."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and query.stride(-1) == key.stride(-1) == 1
    assert (query_offsets[-1], key_offsets[-1], right) == (len(query), len(key), 0)
    assert (query_offsets.diff().max(), key_offsets.diff().max()) == (max_q, max_k)
    for ours, theirs in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        queries, keys = query[slice(*ours)], _for_every_head(key[slice(*theirs)], query)
        behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (behind < 0) | (behind > left) if left >= 0 else behind < 0
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
        yield slice(*ours), slice(*theirs), keys, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _for_every_head(tensor, query):
    return tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _layout(query, arguments, options):
    scale = options.get("scale") or query.shape[-1] ** -0.5
    return (*arguments[:4], scale, options["window_size_left"], options["window_size_right"])


def _forward(query, key, value, *arguments, **options):
    output = torch.empty_like(query)
    for ours, theirs, _, weights in _weights(query, key, *_layout(query, arguments, options)):
        output[ours] = torch.einsum("hqk,khd->qhd", weights, _for_every_head(value[theirs], query))
    return output, *(torch.zeros(1) for _ in range(4))


def _backward(upstream, query, key, value, output, log_sums, *arguments, **options):
    layout, found = _layout(query, arguments, options), [torch.empty_like(each) for each in (query, key, value)]

    def by_key_head(gradient):
        return gradient.unflatten(1, (key.shape[1], -1)).sum(2)

    for ours, theirs, keys, weights in _weights(query, key, *layout):
        of_weights = torch.einsum("qhd,khd->hqk", upstream[ours], _for_every_head(value[theirs], query))
        of_scores = layout[4] * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
        found[0][ours] = torch.einsum("hqk,khd->qhd", of_scores, keys)
        found[1][theirs] = by_key_head(torch.einsum("hqk,qhd->khd", of_scores, query[ours]))
        found[2][theirs] = by_key_head(torch.einsum("hqk,qhd->khd", weights, upstream[ours]))
    return tuple(found)


_KERNELS = torch.library.Library("aten", "IMPL")
_KERNELS.impl("_flash_attention_forward", _forward, "CPU")
_KERNELS.impl("_flash_attention_backward", _backward, "CPU")


@contextmanager
def on_cpu():
    """Make packs take the path that they take on a GPU. Yields the list of their variable-length calls."""
    with (
        mock.patch.object(attention, "has_flash_attention", return_value=True),
        mock.patch.object(attention, "varlen_attn", wraps=attention.varlen_attn) as kernel,
    ):
        yield kernel.call_args_list
