"""Hands out the keys of the random draws in one forward pass, or in one call of a block.

A draw gets one 32-bit key for each sample, which is the sum of three parts:

    key = sample key + site key + (the site's earlier draws in this pass) * stride

The sample key comes from the run's seed and the sample's global position. A draw that the whole
batch shares has the batch's key in its place. A site is a module that may draw, and its key is a
hash of the module's path. So no part depends on the rank, on the micro-batch, or on the draws that
other modules make.

`torch.compile` traces this code. A frame therefore gets its keys as tensors, and reads the earlier
counts only if it has to, so that all blocks of one class can share their compiled code.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from oarlock import host_copies
from oarlock.random.batch_dims import BatchDim, BatchDimTable, DrawKind

DRAW_STRIDE = 0x2545F491
_LOOP_STRIDE = 0x61C88647

CallCounts = dict[int, Mapping[DrawKind, int]]
"""For each site that has drawn, how often it has made each kind of draw."""


class FrameKeys(NamedTuple):
    """What a frame is given.

    Attributes:
        samples: The key of each sample in the micro-batch.
        batch: The key of the global batch, in a tensor of one element, or a function that makes it.
        sites: The key of each site, as of the start of the frame.
        tables: For each site, where the samples lie in its draws.
        earlier_calls: The draws that the sites have made in this pass before the frame.
    """

    samples: Tensor
    batch: Tensor | Callable[[], Tensor]
    sites: Tensor
    tables: Sequence[BatchDimTable]
    earlier_calls: CallCounts


class DrawCounts(NamedTuple):
    """What has been drawn in a frame.

    Attributes:
        draws: How many keys each site has taken.
        calls: How often the sites have made each kind of draw.
        unknown: The site and the kind of each draw that the tables did not cover.
    """

    draws: list[int]
    calls: CallCounts
    unknown: list[tuple[int, DrawKind]]

    def copy(self) -> "DrawCounts":
        """Returns counts that later draws do not change."""
        return DrawCounts(list(self.draws), dict(self.calls), list(self.unknown))


class KeyFrame:
    """The source of keys during a pass, or during one call of a compiled or recomputed block.

    Attributes:
        sample_keys: The key of each sample in the micro-batch.
        is_block: Whether the frame has only the sites of one block, numbered from 0.
        counts: What has been drawn so far.
        site_stack: The sites whose `forward` is running. A draw belongs to the last one.
        loop_keys: For each loop over the samples that is under way, the key that it has taken.
    """

    def __init__(self, keys: FrameKeys, sites: int, is_block: bool) -> None:
        self.keys = keys
        self.sample_keys = keys.samples
        self.is_block = is_block
        self.counts = DrawCounts([0] * sites, {}, [])
        self.site_stack = [0]
        self.loop_keys: dict[tuple[int, DrawKind], Tensor] = {}

    def next_keys(self, on_host: bool = False) -> Tensor:
        """Returns each sample's key for a new draw by the running module."""
        return (_located(self.sample_keys, on_host) + self._next_draw_key(on_host)).int()

    def next_batch_key(self, on_host: bool) -> Tensor:
        """Returns the one key of a new draw that all samples of the global batch share."""
        key = self.keys.batch if isinstance(self.keys.batch, Tensor) else self.keys.batch()
        return (_located(key, on_host) + self._next_draw_key(on_host)).int()

    def next_loop_key(self, kind: DrawKind, calls_per_sample: int, on_host: bool) -> Tensor:
        """Returns the one key of a draw in a loop over the samples. Call `count_call` first.

        The whole loop counts as one draw of its site, because its length depends on the layout.
        """
        site = self.site_stack[-1]
        call = (self._calls_in_pass(kind) - 1) % (self.sample_keys.shape[0] * calls_per_sample)
        if call == 0 or (site, kind) not in self.loop_keys:
            self.loop_keys[site, kind] = self._next_draw_key(on_host)
        sample = call // calls_per_sample
        sample_key = _located(self.sample_keys, on_host)[sample : sample + 1]
        offset = (call % calls_per_sample) * _LOOP_STRIDE
        return (sample_key + self.loop_keys[site, kind] + offset).int()

    def count_call(self, kind: DrawKind) -> BatchDim | None:
        """Counts a draw by the running module, and returns its `BatchDim` if that is known."""
        site = self.site_stack[-1]
        calls = dict(self.counts.calls.get(site, {}))  # A copy of the counts may share the old one.
        calls[kind] = calls.get(kind, 0) + 1
        self.counts.calls[site] = calls
        batch_dims = self.keys.tables[site].get(kind, ())
        if len(batch_dims) <= 1:
            return batch_dims[0] if batch_dims else None
        call = self._calls_in_pass(kind) - 1
        return batch_dims[call] if call < len(batch_dims) else None

    def _calls_in_pass(self, kind: DrawKind) -> int:
        site = self.site_stack[-1]
        return self.counts.calls[site][kind] + self.keys.earlier_calls.get(site, {}).get(kind, 0)

    def _next_draw_key(self, on_host: bool) -> Tensor:
        site = self.site_stack[-1]
        draws = self.counts.draws
        key = _located(self.keys.sites, on_host)[site] + draws[site] * DRAW_STRIDE
        draws[site] += 1
        return key

    def add_block_counts(self, first_site: int, block: DrawCounts) -> None:
        """Adds the draws of a block's frame, whose site 0 is `first_site` in this frame."""
        counts = self.counts
        for site, draws in enumerate(block.draws, first_site):
            counts.draws[site] += draws
        for site, calls in block.calls.items():
            earlier = counts.calls.get(first_site + site, {})
            added = {kind: earlier.get(kind, 0) + count for kind, count in calls.items()}
            counts.calls[first_site + site] = {**earlier, **added}
        counts.unknown.extend((first_site + site, kind) for site, kind in block.unknown)


def _located(keys: Tensor, on_host: bool) -> Tensor:
    return host_copies.on_host(keys) if on_host else keys
