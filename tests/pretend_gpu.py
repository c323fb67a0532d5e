"""A second device that is really the CPU, to find tensors that code leaves on the wrong one."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _placed(result, on_gpu):
    for tensor in _tensors(result):
        tensor.untyped_storage().on_gpu = on_gpu
    return result


class PretendGpu(TorchFunctionMode):
    """Within it, "cuda" is a mark on a tensor's storage, and an operation refuses the mixtures that CUDA refuses."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ == "device":
            return GPU if is_on_gpu(args[0]) else func(*args)
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        given = _tensors((args, kwargs))
        if name in ("__get__", "__set__", "_parse_to", "_has_compatible_shallow_copy_type", "copy_"):
            return func(*args, **kwargs)
        on_gpu = any(map(is_on_gpu, given))
        if name in ("numpy", "__array__") and on_gpu:
            raise TypeError("A GPU's tensor has no NumPy form")
        indexes_gpu = name in ("__getitem__", "__setitem__") and is_on_gpu(args[0])
        if on_gpu and not indexes_gpu and any(each.dim() and not is_on_gpu(each) for each in given):
            raise RuntimeError(f"{name} was given tensors of two devices")
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs = kwargs | {"device": CPU} if on_gpu else kwargs
        return _placed(func(*args, **kwargs), on_gpu)

    @staticmethod
    def _move(tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        on_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], torch.Tensor):
            on_gpu = is_on_gpu(args[0])
        return _placed(tensor.to(dtype or tensor.dtype, copy=copy or on_gpu != is_on_gpu(tensor)), on_gpu)
