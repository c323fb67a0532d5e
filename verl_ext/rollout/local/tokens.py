"""Drawing the next token."""

import random

import torch
from torch import Tensor


class Distribution:
    """The next token's odds under one setting of temperature, top-k and top-p."""

    def __init__(self, logits: Tensor, temperature: float, top_k: int, top_p: float) -> None:
        self._greedy = temperature == 0
        if not self._greedy:
            logits = _truncate(logits / temperature, top_k, top_p)
        self._log_probs = logits.log_softmax(0)
        if self._log_probs[0].isnan():
            raise FloatingPointError("The model's logits are not finite")
        self._cumulative = None if self._greedy else self._log_probs.exp().cumsum(0, dtype=torch.float64)

    def draw(self, rng: random.Random) -> tuple[int, float]:
        """One number from the request's own generator, so its tokens do not depend on what else is in the batch."""
        if self._cumulative is None:
            token = int(self._log_probs.argmax())
        else:
            token = int(torch.searchsorted(self._cumulative, rng.random() * float(self._cumulative[-1]), right=True))
        return token, float(self._log_probs[token])


def _truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        probs, order = logits.softmax(0).sort(descending=True)
        logits = logits.index_fill(0, order[probs.cumsum(0) - probs >= top_p], -torch.inf)
    return logits
