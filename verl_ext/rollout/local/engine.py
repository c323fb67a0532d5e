"""Continuous batching: each step runs every running request's new tokens through the model in one flat batch."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_ext.models.attention import Visibility, run_numbers, same_run, tree_attention
from verl_ext.models.processing import image_key
from verl_ext.models.sight import Sight
from verl_ext.rollout.local.cache import PrefixCache, Tree
from verl_ext.rollout.local.drafts import Drafter
from verl_ext.rollout.local.tokens import Distribution
from verl_ext.rollout.sampling import Completion, Sampling


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then what has been sampled. An image's key stands in place of its first placeholder."""
    sampling: Sampling
    rng: random.Random
    completion: Completion = field(default_factory=lambda: Completion([], []))
    tree: Tree = field(default_factory=Tree)
    path: list[int] = field(default_factory=list)
    """The slots of its tokens."""
    promised: int = 0
    draft: list[int] = field(default_factory=list)
    images: dict[int, bytes] = field(default_factory=dict)
    """By their keys."""
    positions: Tensor | None = None
    """A vision model's own, for every token that the request may come to have."""

    @property
    def tokens_left(self) -> int:
        sampled = self.completion.token_ids
        return 0 if sampled and sampled[-1] in self.sampling.stop_token_ids else self.sampling.max_tokens - len(sampled)


class _Growth:
    """What one step adds to one tree."""

    def __init__(self, tree: Tree, requests: list[Request], device: torch.device, two_way: int | None = None) -> None:
        self.tree, start = tree, tree.computed
        paths: dict[int, tuple[list[int], Request]] = {}
        # Logits are not kept, so where a request wants those of a computed slot, its token runs again in a spare one.
        spares: dict[int, int] = {}
        self.rows: dict[Request, list[int]] = {}
        """Which of the new slots give each request's next token, and those after each token of its draft."""
        for request in requests:
            path = list(request.path)
            for token in request.draft:
                tree.extend(path, token)
            paths[path[-1]] = path, request
            for position in range(len(request.path) - 1, len(path)):
                if (slot := path[position]) < start and slot not in spares:
                    spares[slot] = tree.new_slot(tree.tokens[slot], position)
                    paths[spares[slot]] = [*path[:position], spares[slot]], request
            self.rows[request] = [spares.get(slot, slot) - start for slot in path[len(request.path) - 1 :]]
        self.size = len(tree.tokens) - start

        sees = np.zeros((self.size, len(tree.tokens)), dtype=bool)
        depths = torch.tensor(tree.positions)
        like = depths if requests[0].positions is None else requests[0].positions
        self.positions = like.new_empty(self.size, *like.shape[1:])
        for path, request in paths.values():
            slots = np.array(path)
            new = slots[slots >= start]
            sees[np.ix_(new - start, slots)] = slots <= new[:, None]
            self.positions[new - start] = depths[new] if request.positions is None else request.positions[depths[new]]
        mutual = None
        if two_way is not None and min(tree.tokens[start:]) < 0:
            runs = run_numbers(torch.tensor([token < 0 or token == two_way for token in tree.tokens]))
            mutual = same_run(runs[start:], runs).to(device)
        depths = depths.to(device)
        self.visibility = Visibility(torch.from_numpy(sees).to(device), depths[start:], depths, mutual)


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
    def __init__(
        self,
        model: Any,
        cache: PrefixCache,
        max_running: int = 128,
        max_prefill: int = 2048,
        draft_tokens: int = 0,
        sight: Sight | None = None,
    ) -> None:
        self._drafter = Drafter(draft_tokens)
        self.model, self.cache, self.sight = model, cache, sight
        self.tokens_computed = 0
        self._max_running, self._max_prefill = max_running, max_prefill
        self._waiting: list[Request] = []
        self._running: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, prompt: list[int], sampling: Sampling, images: Sequence[bytes] = ()) -> Request:
        """Bad requests are refused here, where they cannot take others with them."""
        config = self.model.config.get_text_config()
        if not prompt or sampling.max_tokens < 1 or sampling.temperature < 0 or sampling.top_p <= 0:
            raise ValueError("A request needs a prompt, max_tokens of 1 or more, temperature >= 0 and top_p > 0")
        if min(prompt) < 0 or max(prompt) >= config.vocab_size:
            raise ValueError(f"The prompt has a token outside the model's vocabulary of {config.vocab_size}")
        context = getattr(config, "max_position_embeddings", None)
        if context is not None and len(prompt) + sampling.max_tokens > context:
            raise ValueError(f"{len(prompt)} + {sampling.max_tokens} tokens exceed the model's context of {context}")
        request = Request(list(prompt), sampling, random.Random(sampling.seed))
        if self.sight:
            ids = torch.tensor(prompt)
            for place, key in self.sight.processing.image_keys(ids, images).items():
                request.tokens[place] = key
            request.images = {image_key(image): image for image in images}
            request.positions = self.sight.positions(ids, images, more=sampling.max_tokens)
        elif images:
            raise ValueError("The request has an image, and the model cannot see")
        self._waiting.append(request)
        return request

    def ids(self, tokens: list[int]) -> list[int]:
        """With placeholders again in place of the images' keys."""
        return [self.sight.processing.placeholder if token < 0 else token for token in tokens] if self.sight else tokens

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
        """Give each running request at least one more token, and return those that are finished."""
        for request in self._running:
            self._place_tokens(request)
        self._admit()
        by_tree: dict[Tree, list[Request]] = defaultdict(list)
        for request in self._running:
            by_tree[request.tree].append(request)
            request.draft = self._drafter.draft(request.tokens, request.tokens_left - 1)
        for tree, requests in by_tree.items():
            if not self.cache.make_room_in(tree, sum(len(request.draft) for request in requests)):
                for request in requests:
                    request.draft = []

        two_way = self.sight.two_way if self.sight else None
        device = self.model.device
        rows, logits = self._forward([_Growth(tree, own, device, two_way) for tree, own in by_tree.items()])

        @lru_cache(maxsize=64)  # Requests at the same slot share their odds.
        def odds(row: int, temperature: float, top_k: int, top_p: float) -> Distribution:
            return Distribution(logits[row].float(), temperature, top_k, top_p)

        for request in self._running:
            sampling = request.sampling
            for row, guess in zip(rows[request], [*request.draft, None], strict=True):
                token, log_prob = odds(row, sampling.temperature, sampling.top_k, sampling.top_p).draw(request.rng)
                request.tokens.append(token)
                request.completion.token_ids.append(token)
                request.completion.log_probs.append(log_prob)
                self._drafter.observe(request.tokens)
                if token != guess or not request.tokens_left:
                    break
        finished = [request for request in self._running if not request.tokens_left]
        for request in finished:
            self.remove(request)
        return finished

    def _admit(self) -> None:
        prefill = 0
        for request in list(self._waiting):
            if len(self._running) >= self._max_running or prefill >= self._max_prefill:
                return
            place = self.cache.admit(request.tokens, request.sampling.max_tokens)
            if place is not None:
                request.tree, request.path = place
                unseen = len(request.tokens) - len(request.path)
                request.promised = unseen + request.sampling.max_tokens
                self._place_tokens(request)
                self._waiting.remove(request)
                self._running.append(request)
                prefill += unseen

    @staticmethod
    def _place_tokens(request: Request) -> None:
        unplaced = request.tokens[len(request.path) :]
        for token in unplaced:
            request.tree.extend(request.path, token)
        request.promised -= len(unplaced)
        request.tree.promised -= len(unplaced)

    def _forward(self, growths: list[_Growth]) -> tuple[dict[Request, list[int]], Tensor]:
        """Each request's rows of the logits, and the logits."""
        tokens: list[int] = []
        wanted: dict[int, int] = {}
        rows = {}
        for growth in growths:
            for request, own in growth.rows.items():
                rows[request] = [wanted.setdefault(len(tokens) + row, len(wanted)) for row in own]
            tokens += growth.tree.tokens[growth.tree.computed :]
        device = self.model.device
        positions = torch.cat([growth.positions for growth in growths]).to(device)
        inputs: dict[str, Any] = {"position_ids": positions[None]}
        if self.sight:
            images = {key: image for request in rows for key, image in request.images.items()}
            inputs = {"position_ids": self.sight.position_ids(positions), "shown": [images[t] for t in tokens if t < 0]}
        with tree_attention(self.model):
            output = self.model(
                input_ids=torch.tensor([self.ids(tokens)], device=device),
                **inputs,
                logits_to_keep=torch.tensor(list(wanted), device=device),
                use_cache=False,
                token_layout=_Step(growths),
            )
        for growth in growths:
            growth.tree.computed = len(growth.tree.tokens)
        self.tokens_computed += len(tokens)
        return rows, output.logits[0]
