"""Load the critic without `flash_attention_2`, which veRL demands whatever its config says, installed or not."""

from typing import Any

import torch
import verl.utils.model
from transformers import AutoModelForTokenClassification


def _load(local_path: str, torch_dtype: torch.dtype, model_config: Any, trust_remote_code: bool) -> Any:
    return AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
    )


def apply() -> None:
    verl.utils.model.load_valuehead_model = _load
