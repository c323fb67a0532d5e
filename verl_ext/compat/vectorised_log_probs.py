"""Vectorise veRL's log-probs for the GPU check. Without flash-attn, veRL loops over the tokens in Python."""

from torch import Tensor, cat
from verl.workers.engine.fsdp import transformer_impl


def _log_probs(logits: Tensor, labels: Tensor, **_: object) -> Tensor:
    parts = zip(logits.flatten(0, -2).split(1024), labels.flatten().split(1024), strict=True)
    return cat([rows.log_softmax(-1).gather(-1, ids[:, None]) for rows, ids in parts]).view(labels.shape)


def apply() -> None:
    transformer_impl.logprobs_from_logits = _log_probs
