"""Load a model for the local engine, and keep its weights in step with the trainer's."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AutoConfig

from verl_ext.cpu.linear import use_fastest_kernels
from verl_ext.models.attention import avoid_cudnn_attention, obstacle
from verl_ext.models.processing import auto_class
from verl_ext.models.quantized import load_quantized
from verl_ext.models.vision_forward import VisionForward
from verl_ext.rollout.local.cache import PrefixCache
from verl_ext.rollout.local.engine import Engine
from verl_ext.rollout.sampling import Sampling

_LORA_A = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")


def load_model(
    folder: str, trust_remote_code: bool = False, device: str = "cpu", dtype: str = "float32", quantized: bool = False
) -> Any:
    kind = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
    if quantized:
        wanted = None if dtype == "auto" else getattr(torch, dtype)
        model = load_quantized(kind, folder, wanted, device, trust_remote_code=trust_remote_code)
    else:
        model = kind.from_pretrained(folder, dtype=dtype, trust_remote_code=trust_remote_code)
    if device == "cpu":
        use_fastest_kernels(model)
    avoid_cudnn_attention()
    return model.to(device).eval().requires_grad_(False)


def verified_bytes_per_slot(model: Any, vision: VisionForward | None = None) -> int:
    """Check that the engine gives this model's own log-probs, and return the cache memory that a token takes."""
    if reason := obstacle(model):
        raise ValueError(f"The local engine cannot run this model: {reason}")
    engine = Engine(model, PrefixCache(max_slots=1024), vision=vision)
    image_ids, images = vision.processing.probe() if vision else ([], [])
    words = [token for token in range(5, 20) if not vision or token not in vision.processing.banned]
    requests = [
        engine.add([words[0], *image_ids, *words[1:3], last], Sampling(2, temperature=0), images) for last in words[3:5]
    ]
    while engine.busy:
        engine.step()
    sequences = torch.tensor([engine.ids(request.tokens) for request in requests], device=model.device)
    image_inputs = vision.plain_inputs(sequences[:, :-1], images * len(requests)) if vision else {}
    with torch.inference_mode():
        logits = model(input_ids=sequences[:, :-1], use_cache=False, logits_to_keep=2, **image_inputs).logits
    expected = logits.float().log_softmax(-1).gather(-1, sequences[:, -2:, None])[..., 0].cpu()
    gaps = (expected - torch.tensor([request.completion.log_probs for request in requests])).abs()
    # In half precision two right answers differ by rounding, so only the mean can be held to a bound.
    gap, bound = (gaps.max(), 1e-3) if model.dtype == torch.float32 else (gaps.mean(), 0.25)
    if not gap < bound:
        raise ValueError(f"The local engine cannot run this model: its log-probs are off by {gap:.2g}")
    return engine.cache.bytes_per_slot


class Weights:
    """This class loads the trainer's weights strictly: a name dropped in silence would leave the sampler stale.

    Tensors are adopted, and never written to. With one rank they are the trainer's own, so memory holds them once.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._state = model, model.state_dict(keep_vars=True)
        self._adapter_hooks: list[RemovableHandle] = []
        self._base: dict[str, Tensor] = {}

    @contextmanager
    def loading(self, copy: bool = False) -> Iterator[Callable[[str, Tensor], None]]:
        """Give a function that takes one tensor by its name. All must have been given when the block ends."""
        missing = set(self._state)

        def take(name: str, tensor: Tensor) -> None:
            if name not in self._state or self._state[name].shape != tensor.shape:
                shape = list(tensor.shape)
                raise ValueError(f"The trainer sent {name} of shape {shape}, which the sampler's model lacks")
            self._state[name].data = tensor.detach().to(self._state[name], copy=copy).contiguous()
            missing.discard(name)

        yield take
        if missing:
            raise ValueError(f"The trainer did not send {', '.join(sorted(missing)[:3])}")
        self._base.clear()

    def load_adapter(self, weights: Iterable[tuple[str, Tensor]], scale: float) -> None:
        """Take a LoRA adapter in place of the last one.

        In fp32 it is merged into the base weights. Fewer bits would round most of it away, so there it stays apart.
        """
        adapter = {name: tensor.detach() for name, tensor in weights}
        targets = {name: f"{match[1]}.weight" for name in adapter if (match := _LORA_A.fullmatch(name))}
        if not targets or len(adapter) != 2 * len(targets) or not set(targets.values()) <= set(self._state):
            raise ValueError("The local engine takes LoRA adapters on the model's linear layers, and nothing else")
        while self._adapter_hooks:
            self._adapter_hooks.pop().remove()
        dtype = next(self._model.parameters()).dtype
        for name, target in targets.items():
            base = self._base.setdefault(target, self._state[target].data)
            up, down = (adapter[name.replace("lora_A", side)].to(base.device, dtype) for side in ("lora_B", "lora_A"))
            if base.dtype == torch.float32:
                self._state[target].data = torch.addmm(base, up, down, alpha=scale)
            else:
                layer = self._model.get_submodule(target.removesuffix(".weight"))
                self._adapter_hooks.append(layer.register_forward_hook(partial(_add_adapter, down, up * scale)))


def _add_adapter(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + inputs[0] @ down.T @ up.T
