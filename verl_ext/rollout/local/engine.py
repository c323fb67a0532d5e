"""Continuous batching: each step runs every running request's new tokens through the model in one flat batch."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.models.attention import Visibility, tree_attention
from verl_ext.rollout.local.cache import PrefixCache, Tree
from verl_ext.rollout.local.tokens import Distribution
from verl_ext.rollout.sampling import Completion, Sampling


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    rng: random.Random
    completion: Completion = field(default_factory=lambda: Completion([], []))
    tree: Tree = field(default_factory=Tree)
    path: list[int] = field(default_factory=list)
    """The slots of its tokens so far."""
    promised: int = 0

    @property
    def finished(self) -> bool:
        tokens = self.completion.token_ids
        return len(tokens) >= self.sampling.max_tokens or (bool(tokens) and tokens[-1] in self.sampling.stop_token_ids)


class _Growth:
    """What one step adds to one tree."""

    def __init__(self, tree: Tree, requests: list[Request]) -> None:
        self.tree, start = tree, tree.computed
        # Logits are not kept, so a request that ends on a computed slot runs that token again, in a spare slot.
        spares: dict[int, int] = {}
        paths = {}
        self.rows: dict[Request, int] = {}
        for request in requests:
            path = request.path
            if path[-1] < start:
                if path[-1] not in spares:
                    spares[path[-1]] = tree.new_slot(tree.tokens[path[-1]], len(path) - 1)
                path = [*path[:-1], spares[path[-1]]]
            paths[path[-1]] = path
            self.rows[request] = path[-1] - start
        self.size = len(tree.tokens) - start

        sees = np.zeros((self.size, len(tree.tokens)), dtype=bool)
        for path in paths.values():
            slots = np.array(path)
            new = slots[slots >= start]
            sees[np.ix_(new - start, slots)] = slots <= new[:, None]
        positions = torch.tensor(tree.positions)
        self.visibility = Visibility(torch.from_numpy(sees), positions[start:], positions)


class _Step:
    """The attention layout of one step. Not a dataclass, which wrappers would take apart."""

    def __init__(self, growths: list[_Growth]) -> None:
        self._growths, self._sizes = growths, [growth.size for growth in growths]

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        parts = zip(self._growths, *(tensor.split(self._sizes, dim=2) for tensor in (query, key, value)), strict=True)
        mixed = [
            growth.visibility.attend(q, *growth.tree.store(layer, k, v), scale, window) for growth, q, k, v in parts
        ]
        return torch.cat(mixed, dim=2)


class Engine:
    def __init__(self, model: Any, cache: PrefixCache, max_running: int = 128, max_prefill: int = 2048) -> None:
        self.model, self.cache = model, cache
        self.tokens_computed = 0
        self._max_running, self._max_prefill = max_running, max_prefill
        self._waiting: list[Request] = []
        self._running: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, prompt: list[int], sampling: Sampling) -> Request:
        """Bad requests are refused here, where they cannot take others with them."""
        config = self.model.config.get_text_config()
        if not prompt or sampling.max_tokens < 1 or sampling.temperature < 0 or sampling.top_p <= 0:
            raise ValueError("A request needs a prompt, max_tokens of 1 or more, temperature >= 0 and top_p > 0")
        if min(prompt) < 0 or max(prompt) >= config.vocab_size:
            raise ValueError(f"The prompt has a token outside the model's vocabulary of {config.vocab_size}")
        context = getattr(config, "max_position_embeddings", None)
        if context is not None and len(prompt) + sampling.max_tokens > context:
            raise ValueError(f"{len(prompt)} + {sampling.max_tokens} tokens exceed the model's context of {context}")
        self._waiting.append(Request(prompt, sampling, random.Random(sampling.seed)))
        return self._waiting[-1]

    def remove(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
        elif request in self._running:
            self._running.remove(request)
            self.cache.release(request.tree, request.promised)

    def reset(self) -> None:
        """Forget every request and all that was computed."""
        self._waiting, self._running = [], []
        self.cache.clear()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Give each running request one more token, and return those that are finished."""
        for request in self._running:
            self._advance(request, request.completion.token_ids[-1:])
        self._admit()
        by_tree: dict[Tree, list[Request]] = defaultdict(list)
        for request in self._running:
            by_tree[request.tree].append(request)

        rows, logits = self._forward([_Growth(tree, requests) for tree, requests in by_tree.items()])
        distributions: dict[tuple[int, float, int, float], Distribution] = {}
        for request in self._running:
            sampling = request.sampling
            key = (rows[request], sampling.temperature, sampling.top_k, sampling.top_p)
            if key not in distributions:
                distributions[key] = Distribution(logits[rows[request]], sampling)
            token, log_prob = distributions[key].draw(request.rng)
            request.completion.token_ids.append(token)
            request.completion.log_probs.append(log_prob)
        finished = [request for request in self._running if request.finished]
        for request in finished:
            self.remove(request)
        return finished

    def _admit(self) -> None:
        prefill = 0
        for request in list(self._waiting):
            if len(self._running) >= self._max_running or prefill >= self._max_prefill:
                return
            place = self.cache.admit(request.prompt, request.sampling.max_tokens)
            if place is not None:
                request.tree, request.path = place
                unseen = request.prompt[len(request.path) :]
                request.promised = len(unseen) + request.sampling.max_tokens
                self._advance(request, unseen)
                self._waiting.remove(request)
                self._running.append(request)
                prefill += len(unseen)

    @staticmethod
    def _advance(request: Request, tokens: list[int]) -> None:
        for token in tokens:
            request.tree.extend(request.path, token)
        request.promised -= len(tokens)
        request.tree.promised -= len(tokens)

    def _forward(self, growths: list[_Growth]) -> tuple[dict[Request, int], Tensor]:
        """Each request's row of the logits, and the logits."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: dict[int, int] = {}
        rows = {}
        for growth in growths:
            for request, row in growth.rows.items():
                rows[request] = wanted.setdefault(len(tokens) + row, len(wanted))
            tokens += growth.tree.tokens[growth.tree.computed :]
            positions += growth.tree.positions[growth.tree.computed :]
        with tree_attention(self.model):
            output = self.model(
                input_ids=torch.tensor([tokens]),
                position_ids=torch.tensor([positions]),
                logits_to_keep=torch.tensor(list(wanted)),
                use_cache=False,
                token_layout=_Step(growths),
            )
        for growth in growths:
            growth.tree.computed = len(growth.tree.tokens)
        self.tokens_computed += len(tokens)
        return rows, output.logits[0].float()
