"""Compute attention within a pack of sequences that share prefixes: without masks on a GPU, or with masks anywhere.

In both, a token attends to itself and to its ancestors in the pack's tree. Tensors are [1, heads, tokens, head size].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from verl_ext.models.attention import Visibility, same_run

MAX_GATHERED_KEYS = 2**16
"""One of the trainer's calls gathers at most this many keys. Its backward pass copies them for every query head."""


def has_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether torch's own flash attention takes these. It needs half precision, and Ampere or a later GPU."""
    if not query.is_cuda:
        return False
    cuda = torch.backends.cuda
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True)))


@dataclass(frozen=True)
class Segment:
    """A segment is a run of tokens that follow one another both in the pack and in a sequence."""

    length: int
    keys: Tensor
    """These are the indices in the pack of the segment's ancestors, and then of its own tokens."""


class _VarlenCall:
    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._keys = torch.cat([segment.keys for segment in segments]).to(device)
        lengths = [segment.length for segment in segments], [len(segment.keys) for segment in segments]
        self.queries, self._longest = sum(lengths[0]), tuple(map(max, lengths))
        self._offsets = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device) for each in lengths]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Attend from this call's queries to the whole pack's keys and values. All are [tokens, heads, head size]."""
        mixed = varlen_attn(
            query.contiguous(),
            key.index_select(0, self._keys),
            value.index_select(0, self._keys),
            self._offsets[0],
            self._offsets[1],
            *self._longest,
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),
        )
        assert isinstance(mixed, Tensor)
        return mixed


class VarlenAttention:
    """Each segment attends to a copy of its ancestors' keys, as one sequence of a variable-length call.

    Flash attention aligns its causal mask with the last key, so a segment's queries are the end of their keys.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device, max_keys: int) -> None:
        groups: list[list[Segment]] = []
        gathered = 0
        for segment in segments:
            gathered += len(segment.keys)
            if not groups or gathered > max_keys:
                groups.append([])
                gathered = len(segment.keys)
            groups[-1].append(segment)
        self._calls = [_VarlenCall(group, device) for group in groups]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        parts = zip(self._calls, query.split([call.queries for call in self._calls]), strict=True)
        mixed = [call.attend(queries, key, value, scale, window) for call, queries in parts]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).transpose(0, 1)[None]


class MaskedAttention:
    """Queries attend in blocks, each to its own ancestors alone, so masks grow with a pack's length, not its square."""

    def __init__(self, end: Tensor, positions: Tensor, images: Tensor | None, block: int) -> None:
        """Build the masks for a pack in which each token's descendants follow it directly, up to its `end`.

        `images` numbers each token's image from 1, if an image's tokens all attend to each other.
        """
        self._block, device = block, positions.device
        self._blocks: list[tuple[Tensor, Visibility]] = []
        for queries in torch.arange(len(positions)).split(block):
            last = int(queries[-1])
            if images is not None and images[last]:
                last = int((images == images[last]).nonzero()[-1])
            seen = (end[: last + 1] > queries[0]).nonzero()[:, 0]
            sees = (seen <= queries[:, None]) & (queries[:, None] < end[seen])
            mutual = None if images is None else same_run(images[queries], images[seen]).to(device)
            seen, queries = seen.to(device), queries.to(device)
            self._blocks.append((seen, Visibility(sees.to(device), positions[queries], positions[seen], mutual)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        mixed = [
            visibility.attend(queries, key.index_select(2, seen), value.index_select(2, seen), scale, window)
            for queries, (seen, visibility) in zip(query.split(self._block, dim=2), self._blocks, strict=True)
        ]
        return torch.cat(mixed, dim=2)
