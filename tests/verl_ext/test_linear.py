import copy

import pytest
import torch
from torch import nn

from verl_ext.cpu import arithmetic


@pytest.mark.parametrize(("library", "amd"), [("mkl", False), ("mkl", True), ("onednn", True)])
@pytest.mark.parametrize("rows", [0, 1, 3, 8, 15, 17, 100])
@pytest.mark.parametrize("bias", [False, True])
def test_every_kernel_gives_torchs_outputs_and_gradients(monkeypatch, library, amd, rows, bias):
    monkeypatch.setattr(arithmetic, "is_amd", lambda: amd)
    monkeypatch.setattr(arithmetic, "library", lambda: library)
    torch.manual_seed(0)
    plain = nn.Linear(24, 40, bias=bias)
    fast = copy.deepcopy(plain)
    arithmetic.use_fastest_kernels(fast)
    assert type(fast) is not nn.Linear
    inputs = torch.randn(24, rows, 1).permute(2, 1, 0).requires_grad_()

    def results(layer):
        with torch.inference_mode():
            sampled = layer(inputs.detach())
        output = layer(inputs)
        return sampled, output, torch.autograd.grad(output.sin().sum(), [inputs, *layer.parameters()])

    torch.testing.assert_close(results(fast), results(plain), atol=1e-4, rtol=0)
