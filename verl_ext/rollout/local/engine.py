"""Generate with continuous batching: each step runs all running requests' new tokens in one flat batch."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verl_ext.models.attention import tree_attention
from verl_ext.models.processing import image_key
from verl_ext.models.vision_forward import VisionForward
from verl_ext.rollout.local.cache import PrefixCache, Tree
from verl_ext.rollout.local.drafts import Drafter
from verl_ext.rollout.local.request import Request
from verl_ext.rollout.local.step import PerTreeLayout, PooledLayout, TreeStep
from verl_ext.rollout.local.tokens import draw, masked
from verl_ext.rollout.sampling import Sampling


class Engine:
    def __init__(
        self,
        model: Any,
        cache: PrefixCache,
        max_running: int = 128,
        max_prefill: int = 2048,
        draft_tokens: int = 0,
        vision: VisionForward | None = None,
    ) -> None:
        self._drafter = Drafter(draft_tokens)
        self.model, self.cache, self.vision = model, cache, vision
        self.tokens_computed = 0
        self.pooled = model.device.type != "cpu"
        """If true, keys and values are kept in the cache's pool. Otherwise each tree keeps its own."""
        self._max_running, self._max_prefill = max_running, max_prefill
        self._waiting: list[Request] = []
        self._running: list[Request] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, prompt: list[int], sampling: Sampling, images: Sequence[bytes] = (), matcher: Any = None) -> Request:
        """Queue a request. A bad one is refused here, where it cannot make a whole batch fail."""
        config = self.model.config.get_text_config()
        if not prompt or sampling.max_tokens < 1 or sampling.temperature < 0 or sampling.top_p <= 0:
            raise ValueError("A request needs a prompt, max_tokens of 1 or more, temperature >= 0 and top_p > 0")
        if min(prompt) < 0 or max(prompt) >= config.vocab_size:
            raise ValueError(f"The prompt has a token outside the model's vocabulary of {config.vocab_size}")
        context = getattr(config, "max_position_embeddings", None)
        if context is not None and len(prompt) + sampling.max_tokens > context:
            raise ValueError(f"{len(prompt)} + {sampling.max_tokens} tokens exceed the model's context of {context}")
        request = Request(list(prompt), sampling, random.Random(sampling.seed), matcher=matcher)
        if self.vision:
            ids = torch.tensor(prompt)
            for place, key in self.vision.processing.image_keys(ids, images).items():
                request.tokens[place] = key
            request.images = {image_key(image): image for image in images}
            request.positions = self.vision.positions(ids, images, more=sampling.max_tokens)
        elif images:
            raise ValueError("The request has an image, and the model cannot see")
        self._waiting.append(request)
        return request

    def ids(self, tokens: list[int]) -> list[int]:
        """Return the token ids, with a placeholder in place of each image's key."""
        return [self.vision.processing.placeholder if each < 0 else each for each in tokens] if self.vision else tokens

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

        two_way = self.vision.two_way if self.vision else None
        device = self.model.device
        self._sample(*self._forward([TreeStep(tree, own, device, two_way) for tree, own in by_tree.items()]))
        finished = [request for request in self._running if not request.tokens_left]
        for request in finished:
            self.remove(request)
        return finished

    def _sample(self, rows: dict[Request, list[int]], logits: Tensor) -> None:
        """Draw each request's next token, and go on along its draft for as long as the draws equal the draft."""
        going, depth = self._running, 0
        while going:
            alike: dict[tuple[bool, tuple[float, int, float]], list[Request]] = defaultdict(list)
            for request in going:
                sampling = request.sampling
                alike[bool(request.matcher), (sampling.temperature, sampling.top_k, sampling.top_p)].append(request)
            for (constrained, settings), requests in alike.items():
                source, own = logits, [rows[request][depth] for request in requests]
                if constrained:  # Requests with equal tokens share a row, so each masks a copy.
                    source = masked(logits[own], [request.matcher.compute_logit_bias() for request in requests])
                    own = list(range(len(own)))
                drawn = draw(source, own, [request.rng.random() for request in requests], *settings)
                for request, (token, log_prob) in zip(requests, drawn, strict=True):
                    if constrained:
                        request.matcher.consume_token(token)
                    request.tokens.append(token)
                    request.completion.token_ids.append(token)
                    request.completion.log_probs.append(log_prob)
                    self._drafter.observe(request.tokens)
            going = [each for each in going if each.tokens_left and each.draft[depth : depth + 1] == each.tokens[-1:]]
            depth += 1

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

    def _forward(self, steps: list[TreeStep]) -> tuple[dict[Request, list[int]], Tensor]:
        """Run the model on the new tokens, and return each request's rows of the logits, and the logits."""
        tokens: list[int] = []
        wanted: dict[int, int] = {}
        rows = {}
        for step in steps:
            for request, own in step.rows.items():
                rows[request] = [wanted.setdefault(len(tokens) + row, len(wanted)) for row in own]
            tokens += step.tree.tokens[step.tree.computed :]
        device = self.model.device
        positions = torch.cat([step.positions() for step in steps]).to(device)
        inputs: dict[str, Any] = {"position_ids": positions[None]}
        if self.vision:
            images = {key: image for request in rows for key, image in request.images.items()}
            shown = [images[token] for token in tokens if token < 0]
            inputs = {"position_ids": self.vision.position_ids(positions), "shown": shown}
        with tree_attention(self.model):
            output = self.model(
                input_ids=torch.tensor([self.ids(tokens)], device=device),
                **inputs,
                logits_to_keep=torch.tensor(list(wanted), device=device),
                use_cache=False,
                token_layout=PooledLayout(steps, self.cache, device) if self.pooled else PerTreeLayout(steps),
            )
        for step in steps:
            step.tree.computed = len(step.tree.tokens)
        self.tokens_computed += len(tokens)
        return rows, output.logits[0]
