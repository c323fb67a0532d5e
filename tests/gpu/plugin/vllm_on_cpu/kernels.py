"""Paged attention in plain torch. A cache is [blocks, key heads, block size, head size]."""

from itertools import pairwise

import torch


def compute_slot_mapping(query_start_loc, positions, block_table, slot_mapping, block_size):
    for request, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        own = positions[start:stop]
        slot_mapping[start:stop] = block_table[request, own // block_size].long() * block_size + own % block_size


def reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, isa, **_):
    size = key_cache.shape[2]
    slots = slot_mapping[: len(key)]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // size, :, slots % size] = new[: len(slots)]


def attention(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, sliding_window, **others
):
    """Attend as the Triton kernel does on a GPU: causally within the window, and both ways within an image."""
    assert others["causal"] and not others["softcap"] and others["alibi_slopes"] is None and others["s_aux"] is None
    image_ranges, size = others["scheduler_metadata"] or {}, key_cache.shape[2]
    for request, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[request])
        blocks = block_table[request, : -(-length // size)]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        seen = torch.arange(length)
        vision_config = seen[length - (stop - start) :, None]
        mask = seen <= vision_config
        if sliding_window > 0:
            mask &= vision_config - seen < sliding_window
        for first, last in image_ranges.get(request, ()):
            mask |= (first <= vision_config) & (vision_config <= last) & (first <= seen) & (seen <= last)
        output[start:stop] = torch.nn.functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1)[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
