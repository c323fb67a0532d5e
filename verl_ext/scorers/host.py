"""The scoring models, loaded once: in a Ray actor for training, and otherwise in the command's own process."""

import asyncio
import threading
from collections.abc import Sequence

import torch

from envs.core.episode import Scorer
from envs.report.settings import Scorers
from rewards.reports.reading import Reading
from verl_ext.models.attention import avoid_cudnn_attention
from verl_ext.models.checks import blame
from verl_ext.scorers.chexbert import CheXbert
from verl_ext.scorers.client import clients
from verl_ext.scorers.radgraph import RadGraph


class Host:
    def __init__(self, chosen: Scorers, gpu: int | None = None) -> None:
        """An actor sees only its own GPU."""
        self._chosen, self._gpu, self._one_at_a_time = chosen, gpu, threading.Lock()
        self._models: dict[str, RadGraph | CheXbert] = {}

    def ready(self) -> None:
        """Loads them. Each also reads a sentence, since one can load and then fail."""
        avoid_cudnn_attention()
        device = torch.device("cpu") if self._gpu is None else torch.device("cuda", self._gpu)
        if self._gpu is not None and self._chosen.gpu_memory_utilization:
            torch.cuda.set_per_process_memory_fraction(self._chosen.gpu_memory_utilization, device)
        for name in self._chosen.models:
            own = getattr(self._chosen, name)
            with blame(f"Point env.scorers.{name}.weights at a whole copy. {own.weights} will not load"):
                self._models[name] = (RadGraph if name == "radgraph" else CheXbert)(own, device)
                self.read(name, ["There is no pleural effusion."])

    def read(self, name: str, texts: Sequence[str]) -> list[Reading]:
        with self._one_at_a_time, torch.no_grad():
            # Tokenizers refuse a lone surrogate, which JSON from an API can hold.
            return self._models[name].read([text.encode(errors="replace").decode() for text in texts])


def in_process(chosen: Scorers, gpu: int | None = None) -> dict[str, Scorer]:
    host = Host(chosen, gpu)
    host.ready()
    return clients(chosen, [lambda name, texts: asyncio.to_thread(host.read, name, texts)])
