"""Undo the patches that veRL always makes to the Qwen-VL classes as it builds a model.

veRL's forward passes ignore `logits_to_keep`, and Qwen2.5-VL's fails on a batch without images. They serve flash
attention and fused kernels, which vision models do without here.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen2_5
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3

PATCHED = (
    (qwen2_5.Qwen2_5_VLModel, "forward"),
    (qwen2_5.Qwen2_5_VLForConditionalGeneration, "forward"),
    (qwen3.Qwen3VLModel, "forward"),
    (qwen3.Qwen3VLForConditionalGeneration, "forward"),
    (qwen3.Qwen3VLVisionModel, "fast_pos_embed_interpolate"),
)


@contextmanager
def kept() -> Iterator[None]:
    originals = [getattr(owner, name) for owner, name in PATCHED]
    try:
        yield
    finally:
        for (owner, name), original in zip(PATCHED, originals, strict=True):
            setattr(owner, name, original)
