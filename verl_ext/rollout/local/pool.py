"""Keep all trees' keys and values in one tensor for each layer, so that a GPU serves them with one attention call."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Pool:
    """Each token's keys and values have a row. Trees list the rows that they use, and may share them."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows, self.size = max_rows, 0
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def free_rows(self, count: int, in_use: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
        """Return `count` rows that no tree uses. The pool grows past `max_rows` only for a request that needs it."""
        used = np.zeros(self.size + count, dtype=bool)
        used[np.concatenate(in_use)] = True
        rows = np.flatnonzero(~used)[:count]
        if rows[-1] >= self.size:
            self.size = max(int(rows[-1]) + 1, min(2 * self.size, self._max_rows))
        return rows

    def store(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Write one layer's new keys and values, and return all of that layer's. All are [1, heads, rows, size]."""
        held = self.layers.get(layer)
        if held is None or held[0].shape[2] < self.size:
            grown = self._room_for(key), self._room_for(value)
            for new, old in zip(grown, held or (), strict=False):
                new[:, :, : old.shape[2]] = old
            held = self.layers[layer] = grown
        return held[0].index_copy_(2, rows, key), held[1].index_copy_(2, rows, value)

    def _room_for(self, like: Tensor) -> Tensor:
        """Allocate one layer's tensor. A row is contiguous in memory, since attention gathers whole rows."""
        return torch.empty(1, self.size, *like.shape[1::2], dtype=like.dtype, device=like.device).transpose(1, 2)
