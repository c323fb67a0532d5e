"""The scoring models, loaded once: in a Ray actor for training, and otherwise in the command's own process."""

import asyncio
import threading
from collections.abc import Sequence

import torch

from envs.core.episode import Scorer
from envs.report.settings import Scorers
from rewards.reports.reading import Reading
from verl_ext.models.checks import blame
from verl_ext.scorers.chexbert import CheXbert
from verl_ext.scorers.client import clients
from verl_ext.scorers.radgraph import RadGraph


class Host:
    def __init__(self, chosen: Scorers) -> None:
        self._chosen, self._one_at_a_time = chosen, threading.Lock()
        self._models: dict[str, RadGraph | CheXbert] = {}

    def load(self) -> None:
        """Each model also reads a sentence, since one can load and then fail."""
        # An actor sees only its own GPU. Elsewhere the policy fills them from the first.
        device = torch.device("cuda", torch.cuda.device_count() - 1) if self._chosen.gpu else torch.device("cpu")
        for name in self._chosen.models:
            own = getattr(self._chosen, name)
            with blame(f"Point env.scorers.{name}.weights at a whole copy. {own.weights} will not load"):
                self._models[name] = (RadGraph if name == "radgraph" else CheXbert)(own, device)
                self.read(name, ["There is no pleural effusion."])

    def read(self, name: str, texts: Sequence[str]) -> list[Reading]:
        with self._one_at_a_time, torch.no_grad():
            # Tokenizers refuse a lone surrogate, which JSON from an API can hold.
            return self._models[name].read([text.encode(errors="replace").decode() for text in texts])


def in_process(chosen: Scorers) -> dict[str, Scorer]:
    host = Host(chosen)
    host.load()
    return clients(chosen, lambda name, texts: asyncio.to_thread(host.read, name, texts))
