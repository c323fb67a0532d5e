"""The families of vision models, and all that differs between them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str
    tower: tuple[str, ...]
    """The modules that turn pixels into the language model's embeddings, projector included."""
    settings: tuple[str, ...]
    """What `data.mm_processor_kwargs` may hold."""
    language_model: str = "language_model"
    marker: str = "image_token"
    """The processor's name for what a chat template writes for an image."""
    type_ids: str | None = None
    """The argument that tells the model's own forward pass which tokens are an image's."""
    grid_positions: bool = False
    """Whether a token has a place in time, height and width, instead of one position."""
    image_axis: int = 0
    """The dimension of the pixel values along which one image follows another."""
    two_way: bool = False
    """Whether an image's tokens also attend to those of it that follow."""


_QWEN: dict[str, Any] = {
    "tower": ("visual",),
    "settings": ("min_pixels", "max_pixels"),
    "type_ids": "mm_token_type_ids",
    "grid_positions": True,
}
FAMILIES = {
    "qwen2_5_vl": Family("Qwen2.5-VL", **_QWEN),
    "qwen3_vl": Family("Qwen3-VL", **_QWEN),
    "gemma3": Family(
        "Gemma 3",
        ("vision_tower", "multi_modal_projector"),
        (),
        marker="boi_token",
        type_ids="token_type_ids",
        two_way=True,
    ),
    "idefics3": Family(
        "SmolVLM",
        ("vision_model", "connector"),
        ("do_image_splitting", "do_resize", "size", "max_image_size", "image_seq_len"),
        language_model="text_model",
        image_axis=1,
    ),
}
"""By `model_type`."""


def stored_settings(folder: str | Path, name: str = "config.json") -> dict[str, Any]:
    """Empty where there is no such file."""
    file = Path(folder, name)
    return json.loads(file.read_text()) if file.exists() else {}


def family_of(folder: str | Path) -> Family | None:
    return FAMILIES.get(stored_settings(folder).get("model_type", ""))
