"""Hands out the keys of the random draws in one forward pass, or in one call of a block.

A draw gets one 32-bit key for each sample, which is the sum of three parts:

    key = sample key + site key + (the earlier draws of the site's stream in this pass) * stride

The sample key comes from the run's seed and the sample's global position. A draw that the whole
batch shares has the batch's key in its place. A site is a module that may draw, and its key is a
hash of the module's path. So no part depends on the rank, on the micro-batch, or on the draws that
other modules make. Dropout and `Context` share the main stream. Each other kind of draw has a
stream of its own, whose name is hashed into the site key.

`torch.compile` traces this code. A frame therefore gets its keys as tensors, and reads the earlier
counts only if it has to, so that all blocks of one class can share their compiled code.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import compat, host_copies
from oarlock.compat.interception import constant_in_graph
from oarlock.random.batch_dims import BatchDim, BatchDimTable, DrawKind, Library, library_of
from oarlock.random.seeds import derive_key

DRAW_STRIDE = 0x2545F491
_LOOP_STRIDE = 0x61C88647
_IN_LOOP_STRIDE = 0x1B873593

MAIN_STREAM = "main"
SEEDED_STREAM = "seeded"
"""Takes its keys from PyTorch's generator, so that a caller who seeds that can repeat a mask."""

CallCounts = dict[int, Mapping[DrawKind, int]]
"""For each site that has drawn, how often it has made each kind of draw."""


class FrameKeys(NamedTuple):
    """What a frame is given.

    Attributes:
        samples: The key of each sample in the micro-batch.
        batch: The key of the global batch, in a tensor of one element, or a function that makes it.
        sites: The key of each site.
        advanced_sites: Those keys as of the start of the frame, for the main stream and for each
            other one from which the sites have drawn.
        tables: For each site, where the samples lie in its draws.
        earlier_calls: The draws that the sites have made in this pass before the frame.
    """

    samples: Tensor
    batch: Tensor | Callable[[], Tensor]
    sites: Tensor
    advanced_sites: Mapping[str, Tensor]
    tables: Sequence[BatchDimTable]
    earlier_calls: CallCounts


class DrawCounts(NamedTuple):
    """What has been drawn in a frame.

    Attributes:
        draws: For each stream, how many keys each site has taken.
        calls: How often the sites have made each kind of draw.
        unknown: The site and the kind of each draw that the tables did not cover.
    """

    draws: dict[str, list[int]]
    calls: CallCounts
    unknown: list[tuple[int, DrawKind]]

    def copy(self) -> "DrawCounts":
        """Returns counts that later draws do not change."""
        draws = {stream: list(counts) for stream, counts in self.draws.items()}
        return DrawCounts(draws, dict(self.calls), list(self.unknown))

    def rewound(self, earlier: "DrawCounts", library: Library | None) -> "DrawCounts":
        """Returns these counts with the `earlier` ones of one library, or of all."""

        def is_rewound(name: str) -> bool:
            return library is None or library_of(name) == library

        draws = {stream: n for stream, n in self.draws.items() if not is_rewound(stream)}
        draws |= {stream: list(n) for stream, n in earlier.draws.items() if is_rewound(stream)}
        calls: CallCounts = {}
        for site in {*self.calls, *earlier.calls}:
            kept = {k: n for k, n in self.calls.get(site, {}).items() if not is_rewound(k[0])}
            old = {k: n for k, n in earlier.calls.get(site, {}).items() if is_rewound(k[0])}
            calls[site] = kept | old
        return DrawCounts(draws, calls, self.unknown)


class LoopStep(NamedTuple):
    """The latest draw of a loop over the samples.

    Attributes:
        sample: The index of its sample in the micro-batch.
        key: Its key, without that of the sample.
        draws: The site and the stream of each draw that has been made within the loop since.
    """

    sample: int
    key: Tensor
    draws: tuple[tuple[int, str], ...]


class KeyFrame:
    """The source of keys during a pass, or during one call of a compiled or recomputed block.

    Attributes:
        sample_keys: The key of each sample in the micro-batch.
        is_block: Whether the frame has only the sites of one block, numbered from 0.
        site_count: The number of its sites.
        counts: What has been drawn so far.
        site_stack: The sites whose `forward` is running. A draw belongs to the last one.
        loop_keys: For each loop over the samples that is under way, the key that it has taken.
        loop_step: The latest draw of such a loop, if there has been one.
    """

    def __init__(self, keys: FrameKeys, sites: int, is_block: bool) -> None:
        self.keys = keys
        self.sample_keys = keys.samples
        self.is_block = is_block
        self.site_count = sites
        self.counts = DrawCounts({MAIN_STREAM: [0] * sites}, {}, [])
        self.site_stack = [0]
        self.loop_keys: dict[tuple[int, DrawKind], Tensor] = {}
        self.loop_step: LoopStep | None = None

    def next_keys(self, on_host: bool = False, stream: str = MAIN_STREAM) -> Tensor:
        """Returns each sample's key for a new draw by the running module."""
        return (_located(self.sample_keys, on_host) + self._next_draw_key(on_host, stream)).int()

    def next_batch_key(self, on_host: bool, stream: str) -> Tensor:
        """Returns the one key of a new draw that all samples of the global batch share."""
        key = self.keys.batch if isinstance(self.keys.batch, Tensor) else self.keys.batch()
        return (_located(key, on_host) + self._next_draw_key(on_host, stream)).int()

    def next_loop_key(
        self, kind: DrawKind, calls_per_sample: int, on_host: bool, stream: str
    ) -> Tensor:
        """Returns the one key of a draw in a loop over the samples. Call `count_call` first.

        The whole loop counts as one draw of its site, because its length depends on the layout.
        """
        site = self.site_stack[-1]
        call = (self._calls_in_pass(kind) - 1) % (self.sample_keys.shape[0] * calls_per_sample)
        if call == 0 or (site, kind) not in self.loop_keys:
            self.loop_keys[site, kind] = self._next_draw_key(on_host, stream)
        sample = call // calls_per_sample
        key = self.loop_keys[site, kind] + (call % calls_per_sample) * _LOOP_STRIDE
        self.loop_step = LoopStep(sample, key, ())
        return (_located(self.sample_keys, on_host)[sample : sample + 1] + key).int()

    def next_key_in_loop(self, on_host: bool, stream: str) -> Tensor:
        """Returns the one key of another draw for the sample that a loop has reached."""
        assert self.loop_step is not None
        sample, key, draws = self.loop_step
        site = self.site_stack[-1]
        self.loop_step = LoopStep(sample, key, (*draws, (site, stream)))
        offset = _stream_key(stream) + draws.count((site, stream)) * _IN_LOOP_STRIDE
        key = _located(key, on_host) + _located(self.keys.sites, on_host)[site] + offset
        return (_located(self.sample_keys, on_host)[sample : sample + 1] + key).int()

    def snapshot(self) -> Callable[[Library | None], None]:
        """Returns a function that rewinds the draws of one library, or the whole frame."""
        counts = self.counts.copy()
        site_stack = self.site_stack.copy()
        loop_keys = self.loop_keys.copy()
        loop_step = self.loop_step

        def rewind(library: Library | None) -> None:
            self.counts = self.counts.rewound(counts, library)
            self.loop_step = loop_step
            if library is None:
                self.site_stack = site_stack.copy()
                self.loop_keys = loop_keys.copy()

        return rewind

    def counts_of(self, sites: Sequence[int]) -> list[Any]:
        """Returns what these sites have drawn, in a form that can be sent to another rank."""
        found = []
        for site in sites:
            draws = {stream: n[site] for stream, n in self.counts.draws.items() if n[site]}
            if draws or site in self.counts.calls:
                found.append([site, draws, self.counts.calls.get(site, {})])
        return found

    def set_counts(self, sites: Sequence[int], counts: Sequence[Any]) -> None:
        """Has these sites go on from where they were when `counts_of` returned `counts`."""
        for site in sites:
            self.counts.calls.pop(site, None)
            for draws in self.counts.draws.values():
                draws[site] = 0
        for site, by_stream, calls in counts:
            self.counts.calls[site] = calls
            for stream, count in by_stream.items():
                self._draws_of(stream)[site] = count

    def count_call(self, kind: DrawKind) -> BatchDim | None:
        """Counts a draw by the running module, and returns its `BatchDim` if that is known."""
        site = self.site_stack[-1]
        calls = dict(self.counts.calls.get(site, {}))  # A copy of the counts may share the old one.
        calls[kind] = calls.get(kind, 0) + 1
        self.counts.calls[site] = calls
        batch_dims = self.keys.tables[site].get(kind, ())
        if batch_dims and batch_dims[0].kind == "in loop" and self.loop_step is None:
            return None
        if len(batch_dims) <= 1:
            return batch_dims[0] if batch_dims else None
        call = self._calls_in_pass(kind) - 1
        return batch_dims[call] if call < len(batch_dims) else None

    def _calls_in_pass(self, kind: DrawKind) -> int:
        site = self.site_stack[-1]
        return self.counts.calls[site][kind] + self.keys.earlier_calls.get(site, {}).get(kind, 0)

    def _next_draw_key(self, on_host: bool, stream: str) -> Tensor:
        if stream == SEEDED_STREAM:
            is_traced = torch.compiler.is_dynamo_compiling()
            return _untraced_generator_key() if is_traced else _generator_key()
        site = self.site_stack[-1]
        draws = self._draws_of(stream)
        offset = draws[site] * DRAW_STRIDE + _stream_key(stream)
        draws[site] += 1
        return (
            _located(self.keys.advanced_sites.get(stream, self.keys.sites), on_host)[site] + offset
        )

    def _draws_of(self, stream: str) -> list[int]:
        if stream not in self.counts.draws:
            self.counts.draws[stream] = [0] * self.site_count
        return self.counts.draws[stream]

    def add_block_counts(self, first_site: int, block: DrawCounts) -> None:
        """Adds the draws of a block's frame, whose site 0 is `first_site` in this frame."""
        counts = self.counts
        for stream, block_draws in block.draws.items():
            draws = self._draws_of(stream)
            for site, count in enumerate(block_draws, first_site):
                draws[site] += count
        for site, calls in block.calls.items():
            earlier = counts.calls.get(first_site + site, {})
            added = {kind: earlier.get(kind, 0) + count for kind, count in calls.items()}
            counts.calls[first_site + site] = {**earlier, **added}
        counts.unknown.extend((first_site + site, kind) for site, kind in block.unknown)


@constant_in_graph
def _stream_key(stream: str) -> int:
    return 0 if stream == MAIN_STREAM else _hash_of(stream)


@functools.cache
def _hash_of(stream: str) -> int:
    return derive_key(stream) % 2**31


def _generator_key() -> Tensor:
    return torch.randint(2**32, (), generator=torch.default_generator, device="cpu")


_untraced_generator_key = compat.disable_dynamo(_generator_key)


def _located(keys: Tensor, on_host: bool) -> Tensor:
    return host_copies.on_host(keys) if on_host else keys
