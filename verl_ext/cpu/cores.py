"""Share the CPU's cores between engines, and keep their arithmetic fast."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from verl_ext.cpu.environment import CORES_VARIABLE, REPEATABLE_VARIABLE, SCRATCH_VARIABLE


def flush_denormals() -> None:
    """Treat denormal numbers as 0. A confident model's probabilities and gradients underflow to them, which is slow.

    The setting belongs to a thread, and passes to the pool that it starts: call this before it first computes.
    """
    torch.set_flush_denormal(True)


class CoreShare:
    """Divide the cores among the busy engines. Two that each used all would wait for each other's threads.

    A busy engine keeps a file in the run's scratch folder, so counting them is one directory listing.
    """

    def __init__(self) -> None:
        self._cores = int(os.environ[CORES_VARIABLE])
        self._folder = Path(os.environ[SCRATCH_VARIABLE], "busy")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._is_busy = False

    @contextmanager
    def busy(self) -> Iterator[None]:
        marker, usual = self._folder / f"{os.getpid()}-{id(self)}", torch.get_num_threads()
        marker.touch()
        self._is_busy = True
        flush_denormals()
        try:
            yield
        finally:
            self._is_busy = False
            marker.unlink()
            torch.set_num_threads(usual)

    def follow(self, layers: Iterable[Any]) -> None:
        """Take a share anew after each of these layers' passes, forward and backward, since an update is long."""

        def after_forward(_: nn.Module, __: Any, output: Any) -> None:
            if self._is_busy:
                self.take_share()
                if isinstance(output, Tensor) and output.requires_grad:
                    output.register_hook(lambda _: self.take_share())

        for layer in layers:
            layer.register_forward_hook(after_forward)

    def take_share(self) -> None:
        if REPEATABLE_VARIABLE in os.environ:
            return  # Rounding depends on the number of threads.
        # Engines in one process take turns, and one that was killed has left its file.
        processes = {int(marker.name.partition("-")[0]) for marker in self._folder.iterdir()}
        threads = max(1, self._cores // sum(map(psutil.pid_exists, processes)))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
