"""Recompute old log-probs in half precision, in the same micro-batches as the update that uses them.

Rounding depends on what is computed together. From differently cut batches, the ratio of new to old probabilities is
off by more than GSPO's whole clip range before any weight has changed.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.workers.utils.padding import response_from_nested

from verl_ext.trainer.engine import AS_IN_UPDATE
from verl_ext.trainer.on_policy import take_current_as_old

_ROW, _FIRST_UPDATE = "row_number", "in_first_update"


def recompute(worker: Any, data: TensorDict) -> None:
    """Replace the `old_log_probs` of a batch that veRL's `TrainingWorker` is about to train on."""
    engine, limits = worker.engine, worker.engine_config
    old = list(data["old_log_probs"].unbind())
    data[_ROW], data[_FIRST_UPDATE] = torch.arange(len(data)), torch.zeros(len(data), dtype=torch.bool)
    size, seed = len(data) // tu.get(data, "num_mini_batch"), tu.get(data, "seed") + engine.get_data_parallel_rank()
    mini_batches = tu.make_iterator(data, size, 1, seed, tu.get(data, "dataloader_kwargs"))
    if tu.get(data, "epochs") == 1:  # The first update's own log-probs are its old ones, and are not needed again.
        data[_FIRST_UPDATE][next(mini_batches)[_ROW]] = True

    def record(model_output: dict[str, Any], data: TensorDict, dp_group: Any = None) -> Any:
        masks = data["response_mask"]
        found = response_from_nested(model_output["log_probs"], masks)
        for row, values, mask in zip(data[_ROW].tolist(), found.unbind(), masks.unbind(), strict=True):
            if mask.any():  # A rank with too few micro-batches repeats a row, with an empty mask.
                old[row] = values.to(old[row])
        return torch.zeros(()), {}

    if remaining := list(mini_batches):
        with engine.eval_mode():
            for mini_batch in remaining:
                tu.assign_non_tensor(
                    mini_batch,
                    **{AS_IN_UPDATE: True},
                    use_remove_padding=worker.model_config.use_remove_padding,
                    use_dynamic_bsz=limits.use_dynamic_bsz,
                    max_token_len_per_gpu=limits.max_token_len_per_gpu,
                    micro_batch_size_per_gpu=limits.micro_batch_size_per_gpu,
                    use_fused_kernels=limits.use_fused_kernels,
                )
                engine.infer_batch(mini_batch, record)
        offsets = data["old_log_probs"].offsets()
        data["old_log_probs"] = torch.nested.nested_tensor_from_jagged(torch.cat(old), offsets)


def with_recomputed(
    loss: Callable[..., Any], model_output: dict[str, Any], data: TensorDict, dp_group: Any = None
) -> Any:
    """Return veRL's policy loss for a micro-batch that `recompute` has prepared."""
    if data[_FIRST_UPDATE].all():
        take_current_as_old(model_output, data)
    return loss(model_output=model_output, data=data, dp_group=dp_group)
