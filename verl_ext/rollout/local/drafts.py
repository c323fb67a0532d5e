"""Draft a reply's next tokens from earlier replies, so that a step can check several at once (speculative decoding).

A decoding step on a CPU costs much the same for one token as for twenty, and trained replies are full of fixed
phrases. A guess only decides which logits are computed: every token is still drawn from the model's own distribution.
"""

from collections.abc import Sequence

from cachetools import FIFOCache

_CONTEXT = 3
_REPEATS_TO_TRUST = 2
_REMEMBERED = 50_000


class Drafter:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._next: FIFOCache[tuple[int, ...], tuple[int, int]] = FIFOCache(_REMEMBERED)

    def observe(self, tokens: Sequence[int]) -> None:
        """Record that the last of `tokens` has just been sampled after those before it."""
        context, token = tuple(tokens[-_CONTEXT - 1 : -1]), tokens[-1]
        expected, repeats = self._next.get(context, (None, 0))
        self._next[context] = (token, repeats + 1 if token == expected else 0)

    def draft(self, tokens: Sequence[int], limit: int) -> list[int]:
        context, guesses = tuple(tokens[-_CONTEXT:]), list[int]()
        while len(guesses) < min(limit, self._max_tokens):
            token, repeats = self._next.get(context, (0, 0))
            if repeats < _REPEATS_TO_TRUST:
                break
            guesses.append(token)
            context = (*context[1:], token)
        return guesses
