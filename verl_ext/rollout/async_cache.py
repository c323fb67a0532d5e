"""Cache asynchronous calls, so that equal requests share one answer, even while it is still being computed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

Answer = TypeVar("Answer")

_CAPACITY = 4096


class AsyncCache(Generic[Answer]):
    def __init__(self, capacity: int = _CAPACITY, size_of: Callable[[Answer], int] = lambda _: 1) -> None:
        self._answered: LRUCache[Hashable, Answer] = LRUCache(capacity, lambda answer: min(capacity, size_of(answer)))
        self._pending: dict[Hashable, asyncio.Future[Answer]] = {}
        self._waiting: Counter[Hashable] = Counter()

    async def __call__(self, key: Hashable, ask: Callable[[], Awaitable[Answer]]) -> Answer:
        if key in self._answered:
            return self._answered[key]
        if key not in self._pending:
            self._pending[key] = asyncio.ensure_future(ask())
        self._waiting[key] += 1
        try:
            # One episode's deadline must not cancel the answer that others wait for.
            answer = self._answered[key] = await asyncio.shield(self._pending[key])
            return answer
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._waiting[key]
                self._pending.pop(key).cancel()
