"""Hold the state of one request to the local engine while it runs."""

import random
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from verl_ext.rollout.local.cache import Tree
from verl_ext.rollout.sampling import Completion, Sampling


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """These are the prompt's tokens and then the sampled ones. An image's key replaces its first placeholder."""
    sampling: Sampling
    rng: random.Random
    completion: Completion = field(default_factory=lambda: Completion([], []))
    tree: Tree = field(default_factory=Tree)
    path: list[int] = field(default_factory=list)
    """These slots of `tree` hold the request's tokens."""
    promised: int = 0
    draft: list[int] = field(default_factory=list)
    images: dict[int, bytes] = field(default_factory=dict)
    """The images are indexed by their `image_key`."""
    positions: Tensor | None = None
    """For a vision model, these are the position ids of every token that the request may come to have."""
    matcher: Any = None
    """For a request with a schema, llguidance's `LLMatcher`, which has consumed the sampled tokens."""

    @property
    def tokens_left(self) -> int:
        sampled = self.completion.token_ids
        return 0 if sampled and sampled[-1] in self.sampling.stop_token_ids else self.sampling.max_tokens - len(sampled)
