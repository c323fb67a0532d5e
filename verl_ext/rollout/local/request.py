"""One request to the local engine, and its state while it runs."""

import random
from dataclasses import dataclass, field

from torch import Tensor

from verl_ext.rollout.local.cache import Tree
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
