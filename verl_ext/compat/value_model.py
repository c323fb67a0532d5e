"""Load the critic as transformers' own token classifier, whatever else is installed.

veRL demands `flash_attention_2` for it, whatever its config says. And wherever TRL is installed, veRL imports TRL's
value head as it builds any model, the policy too, though newer releases of TRL have none.
"""

from typing import Any

import torch
import verl.utils.model
from transformers import AutoModelForTokenClassification
from verl.models.transformers import monkey_patch


def _load(local_path: str, torch_dtype: torch.dtype, model_config: Any, trust_remote_code: bool) -> Any:
    return AutoModelForTokenClassification.from_pretrained(
        local_path, dtype=torch_dtype, config=model_config, trust_remote_code=trust_remote_code
    )


def apply() -> None:
    verl.utils.model.load_valuehead_model = _load
    monkey_patch.is_trl_available = lambda: False
