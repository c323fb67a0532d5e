"""Run linear layers on torch's fastest fp32 kernels. The choice follows the CPU's make, so a run repeats exactly."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# For the few rows of a decoding step, `W @ x.T` is up to twice as fast as `x @ W.T`.
_FEW_ROWS = {"mkl": range(5, 65), "onednn": range(12, 65)}
_MKL_ROWS_ON_AMD = range(2, 65)
_ROW_GROUP = 8
"""On AMD's cores MKL takes rows in groups of this size, and each that is left over costs as much as three in one."""


@cache
def is_amd() -> bool:
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


@cache
def library() -> str:
    """Choose the library. MKL, the default, has half oneDNN's speed on AMD's AVX-512 cores, and ties elsewhere."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return "onednn" if wide and is_amd() else "mkl"


def times_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, for use where no gradient is needed."""
    if library() == "mkl":
        return left @ right.T
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def _in_whole_groups(rows: Tensor) -> Tensor:
    """Fill the last group up with zeros, where that is cheaper than the rows that are left over."""
    left_over = len(rows) % _ROW_GROUP
    if len(rows) < _ROW_GROUP - 1 or left_over < 3:
        return rows
    return nn.functional.pad(rows, (0, 0, 0, _ROW_GROUP - left_over))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return times_transposed(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return (
            times_transposed(gradient, weight.T) if for_rows else None,
            times_transposed(gradient.T, rows.T) if for_weight else None,
        )


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != torch.float32 or torch.is_autocast_enabled("cpu") or not input.numel():
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        if not torch.is_grad_enabled() and library() == "mkl" and is_amd() and len(rows) in _MKL_ROWS_ON_AMD:
            output = times_transposed(self.weight, _in_whole_groups(rows)).T[: len(rows)].contiguous()
        elif not torch.is_grad_enabled() and len(rows) in _FEW_ROWS[library()]:
            output = times_transposed(self.weight, rows).T.contiguous()
        elif library() == "mkl":
            return super().forward(input)
        elif torch.is_grad_enabled():
            output = _Product.apply(rows, self.weight)
        else:
            output = times_transposed(rows, self.weight)
        output = output.view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def use_fastest_kernels(model: nn.Module) -> None:
    """Switch the linear layers of a model that computes on the CPU to the fastest kernels, in place."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
