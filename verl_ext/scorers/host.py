"""Load and run the scoring models: in a Ray actor for training, and otherwise in the command's own process."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from envs.core.blocking import as_exception
from envs.core.episode import Scorer
from verl_ext.models.attention import avoid_cudnn_attention
from verl_ext.models.checks import as_user_error
from verl_ext.planning.scorers import ScoringModels
from verl_ext.scorers.client import clients


class Host:
    def __init__(self, chosen: ScoringModels, gpu: int | None = None) -> None:
        """Prepare to load onto `gpu`, or the CPU if None. A Ray actor sees only its own GPU, as number 0."""
        self._chosen, self._gpu, self._one_at_a_time = chosen, gpu, threading.Lock()
        self._models: dict[str, Callable[[list[str]], Sequence[Any]]] = {}

    def ready(self) -> None:
        """Load the models."""
        avoid_cudnn_attention()
        device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        if self._gpu is not None and (share := self._chosen.hosting.gpu_memory_utilization):
            torch.cuda.set_per_process_memory_fraction(share, device)
        for name, load in self._chosen.loaders().items():
            with as_user_error(f"The scorer {name} will not load"), torch.no_grad():
                self._models[name] = load(device)

    def read(self, name: str, texts: Sequence[str]) -> list[Any]:
        with self._one_at_a_time, torch.no_grad():
            try:
                # Tokenizers refuse a lone surrogate, which JSON from an API can hold.
                return list(self._models[name]([text.encode(errors="replace").decode() for text in texts]))
            except BaseException as error:
                failure = as_exception(error)
        raise failure


def in_process(chosen: ScoringModels, gpu: int | None = None) -> dict[str, Scorer]:
    host = Host(chosen, gpu)
    host.ready()
    return clients(chosen, [lambda name, texts: asyncio.to_thread(host.read, name, texts)])
