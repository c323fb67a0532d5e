"""Reading veRL's batches, and cutting them into micro-batches."""

import sys
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from verl_ext.models.processing import ImageProcessing
from verl_ext.trainer.packing import Scored

IMAGES = "multi_modal_inputs"
"""veRL's name for the field, which it empties in a padding row."""


def images_of(data: TensorDict) -> list[list[bytes]]:
    """Each row's, as files hold them: a small part of what their pixel values would take."""
    cells = tu.get(data, IMAGES) if IMAGES in data else [{}] * len(data)
    return [list(cell.get("images", ())) for cell in cells]


def scored_sequences(data: TensorDict, processing: ImageProcessing | None = None) -> list[Scored]:
    """`loss_mask` lines up with the end of a sequence: it spans the response in RL, and everything in SFT."""
    return [
        Scored(
            ids,
            mask.nonzero()[:, 0] + len(ids) - len(mask) - 1,
            processing.image_keys(ids, images) if processing else {},
        )
        for ids, mask, images in zip(
            data["input_ids"].unbind(), data["loss_mask"].unbind(), images_of(data), strict=True
        )
    ]


def limits(data: TensorDict) -> tuple[int, int]:
    """The most tokens and the most sequences of a micro-batch, by veRL's settings."""
    if tu.get_non_tensor_data(data, "use_dynamic_bsz", True):
        return data["max_token_len_per_gpu"], sys.maxsize
    return sys.maxsize, data["micro_batch_size_per_gpu"]


def plan_plain(keys: Sequence[list[int]], max_tokens: int, max_sequences: int) -> list[list[int]]:
    """Micro-batches for veRL's padded forward pass, longest first so that lengths within one are alike."""
    plan: list[list[int]] = []
    for index in sorted(range(len(keys)), key=lambda index: -len(keys[index])):
        if plan and len(plan[-1]) < max_sequences and (len(plan[-1]) + 1) * len(keys[plan[-1][0]]) <= max_tokens:
            plan[-1].append(index)
        else:
            plan.append([index])
    return plan


def weightless(data: TensorDict) -> TensorDict:
    """A micro-batch that adds nothing to any loss, for a rank that has fewer than the others."""
    batch = tu.index_select_tensor_dict(data, [int(data["input_ids"].offsets().diff().argmin())])
    for name in ("loss_mask", "response_mask"):
        if name in batch:
            batch[name] = torch.zeros_like(batch[name])
    return batch
