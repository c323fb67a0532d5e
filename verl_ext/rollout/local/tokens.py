"""Sample next tokens from logits, many at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A CPU is fastest on what fits its cache, and a GPU with few calls.
_LOGITS_AT_ONCE = {"cpu": 2**18}
_GPU_LOGITS_AT_ONCE = 2**24


def draw(
    logits: Tensor, rows: Sequence[int], uniforms: Sequence[float], temperature: float, top_k: int, top_p: float
) -> list[tuple[int, float]]:
    """Return a token and its log-prob for each of the rows of `logits`, which may repeat.

    A draw depends on its row and its number from [0, 1) alone, and so not on what else is in the batch.
    """
    size = max(1, _LOGITS_AT_ONCE.get(logits.device.type, _GPU_LOGITS_AT_ONCE) // logits.shape[1])
    by_row: dict[int, list[int]] = {}
    for number, row in enumerate(rows):
        by_row.setdefault(row, []).append(number)
    distinct, drawn = list(by_row), dict[int, tuple[int, float]]()
    for start in range(0, len(distinct), size):
        chunk = distinct[start : start + size]
        # The draws of one row stand side by side, padded with zeros.
        width = max(len(by_row[row]) for row in chunk)
        numbers = [[uniforms[each] for each in by_row[row]] + [0.0] * (width - len(by_row[row])) for row in chunk]
        found = _draw(logits[chunk].float(), numbers, temperature, top_k, top_p)
        for row, tokens, log_probs in zip(chunk, *found, strict=True):
            drawn |= dict(zip(by_row[row], zip(tokens, log_probs, strict=True), strict=False))
    return [drawn[number] for number in range(len(rows))]


def masked(logits: Tensor, allowed: Sequence[bytes]) -> Tensor:
    """Return the logits without the tokens that are not allowed. Each row has a byte a token, which is 0 for those."""
    mask = torch.frombuffer(bytearray(b"".join(allowed)), dtype=torch.uint8).view(len(allowed), -1)
    return logits.masked_fill(mask[:, : logits.shape[1]].to(logits.device) == 0, -torch.inf)


def _draw(
    logits: Tensor, uniforms: list[list[float]], temperature: float, top_k: int, top_p: float
) -> tuple[list[list[int]], list[list[float]]]:
    log_probs = (_truncate(logits / temperature, top_k, top_p) if temperature else logits).log_softmax(-1)
    if log_probs[:, 0].isnan().any():
        raise FloatingPointError("The model's logits are not finite")
    if temperature:
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        targets = torch.tensor(uniforms, dtype=torch.float64, device=logits.device) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True)
    else:
        tokens = log_probs.argmax(-1, keepdim=True).expand(-1, len(uniforms[0]))
    return tokens.tolist(), log_probs.gather(-1, tokens).tolist()


def _truncate(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits
