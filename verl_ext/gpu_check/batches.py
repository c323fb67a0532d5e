"""Build batches of random rollouts, in the form in which veRL's engines take them."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

from envs.core import Message
from verl_ext.models.renderer import Renderer
from verl_ext.trainer.micro_batches import IMAGES


@dataclass(frozen=True)
class Prompt:
    ids: Tensor
    images: tuple[bytes, ...] = ()


def random_ids(count: int) -> Tensor:
    return torch.randint(256, (count,))


def image_prompt(renderer: Renderer) -> Prompt:
    """Return a question about two pictures of coloured blocks, which differ in shape."""
    files = []
    for width, height in ((448, 320), (256, 384)):
        blocks = torch.randint(256, (4, 4, 3), dtype=torch.uint8).numpy()
        Image.fromarray(blocks).resize((width, height)).save(stream := io.BytesIO(), "PNG")
        files.append(stream.getvalue())
    return Prompt(torch.tensor(renderer.opening([Message("user", "What is it?", tuple(files))])), tuple(files))


def batch(engine: Any, prompts: Sequence[Prompt], replies: Sequence[Tensor], max_tokens: int) -> TensorDict:
    """Return a row for each prompt and reply. No advantage is 0, so no row is skipped."""
    columns = defaultdict(list)
    for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        ids, ones = torch.cat([prompt.ids, reply]), torch.ones_like(reply)
        values = {"prompts": prompt.ids, "responses": reply, "input_ids": ids, "position_ids": torch.arange(len(ids))}
        values |= {"loss_mask": ones, "response_mask": ones, "rollout_log_probs": 0.0 * ones}
        for name, value in (values | {"advantages": (-0.5 if row % 2 else 1.0) * ones}).items():
            columns[name].append(value)
    nested = {name: torch.nested.as_nested_tensor(values, layout=torch.jagged) for name, values in columns.items()}
    settings = {
        "temperature": 1.0,
        "use_remove_padding": engine.use_remove_padding,
        "max_token_len_per_gpu": max_tokens,
    }
    return tu.get_tensordict(nested | {IMAGES: [{"images": list(each.images)} for each in prompts]}, settings)
