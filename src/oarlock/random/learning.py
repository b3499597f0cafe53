"""Finds where the samples lie in each random draw, by running the model on a few samples.

Two passes of different sizes show which dimension of a draw grows with the batch, or whether the
number of draws does. If a dimension has several rows for each sample, their order is still open:
`[batch * heads]` keeps a sample's rows together, and `torch.cat([a, b])` does not. Two more passes,
with two samples in both orders, show which rows change places.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.random.batch_dims import (
    END_OF_LINES,
    NO_DIM,
    SAMPLES_LAST,
    BatchDim,
    BatchDimTable,
    DrawKind,
    with_fewer_lines,
)
from oarlock.random.keys import RngScope

Source = tuple[int, DrawKind]
"""A site, and a kind of draw that it makes."""

RowSums = dict[int, Tensor]
"""For some dimensions of a tensor, by their sizes, a weighted sum at each of its indices."""


class _Draw(NamedTuple):
    """One draw in a trial pass.

    Attributes:
        shape: Its shape.
        row_sums: The sums of the activations that it was for. For a size that those do not have,
            they are the sums of the last module input that had it.
        time: A number that grows with each draw.
    """

    shape: tuple[int, ...]
    row_sums: RowSums
    time: int


class DrawLog:
    """Records the draws of one trial pass.

    Args:
        samples: The number of samples in the pass.
        folded_sizes: The sizes of the dimensions in which the order of the rows is to be found.
        shares_keys: Whether all rows of a draw are to get the same values.
    """

    def __init__(
        self,
        samples: int,
        folded_sizes: frozenset[int] = frozenset(),
        shares_keys: bool = False,
    ) -> None:
        self.samples = samples
        self.shares_keys = shares_keys
        self.draws: dict[Source, list[_Draw]] = defaultdict(list)
        self._folded_sizes = folded_sizes
        self._latest_sums: RowSums = {}
        self._clock = itertools.count()
        self._from_earlier_stages: set[Source] = set()

    def begin_stage(self) -> None:
        """Begins a pipeline stage. The draws that it repeats replace those of earlier stages."""
        self._from_earlier_stages = set(self.draws)

    @contextlib.contextmanager
    def record(self, scope: RngScope, model: nn.Module) -> Iterator[None]:
        """Records the draws within the block."""
        with contextlib.ExitStack() as undo:
            if self._folded_sizes:
                for module in model.modules():
                    if not isinstance(module, torch.jit.ScriptModule):
                        hook = module.register_forward_pre_hook(self._see_inputs, with_kwargs=True)
                        undo.enter_context(hook)
            scope.observer = self
            undo.callback(setattr, scope, "observer", None)
            yield

    def __call__(
        self, site: int, kind: DrawKind, shape: Sequence[int], values: Tensor | None
    ) -> None:
        if not compat.is_in_backward():
            self._see(values)
            if (site, kind) in self._from_earlier_stages:
                self._from_earlier_stages.remove((site, kind))
                self.draws[site, kind] = []
            self.draws[site, kind].append(
                _Draw(tuple(shape), dict(self._latest_sums), next(self._clock))
            )

    def _see_inputs(self, _: nn.Module, args: object, kwargs: object) -> None:
        for leaf in reversed(compat.tree_leaves((args, kwargs))):
            self._see(leaf)

    def _see(self, value: object) -> None:
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
            return
        for dim in reversed(range(value.ndim)):
            if value.shape[dim] in self._folded_sizes and value.numel():
                rows = value.detach().movedim(dim, 0).reshape(value.shape[dim], -1)
                # A plain sum would be the same for all rows after a softmax or a norm.
                weights = torch.arange(rows.shape[1], device=rows.device).cos()
                sums = (rows.real * weights).sum(1, dtype=torch.float64)
                # A pipeline stage that skips this part of the model gets the list, but no tensor.
                sums = torch.tensor(sums.tolist(), dtype=torch.float64, device="cpu")
                # Rows that differ only by rounding would seem to be in any order.
                if sums.isfinite().all() and sums.max() - sums.min() > 1e-5 * sums.abs().max():
                    self._latest_sums[value.shape[dim]] = sums


def learn_batch_dims(tables: list[BatchDimTable], first: DrawLog, second: DrawLog) -> None:
    """Enters in the tables what two passes of different sizes have shown.

    A draw whose size depends on the data, such as one for the tokens of an expert, is left out.
    """
    found = {
        source: _batch_dims_of(draws, first.samples, second.draws.get(source, []), second.samples)
        for source, draws in first.draws.items()
    }
    loops = [source for source, dims in found.items() if dims and dims[0].kind == "loop"]
    for log in (first, second):
        for source in _sources_within(loops, log):
            if all(batch_dim.kind != "rows" for batch_dim in found.get(source, ())):
                found[source] = [BatchDim("in loop")]
    for (site, kind), batch_dims in found.items():
        # What is known of the rows' order may not show in these samples.
        known = [old._replace(outer=1) for old in tables[site].get(kind, ())]
        if batch_dims and _compress(known) != _compress(batch_dims):
            _enter(tables[site], kind, batch_dims)


def _batch_dims_of(
    draws: list[_Draw], samples: int, others: list[_Draw], other_samples: int
) -> list[BatchDim]:
    """Returns the `BatchDim` of each call, or one for a loop, or none if they cannot be told."""
    if len(draws) != len(others):
        is_loop = _is_proportional(len(draws), samples, len(others), other_samples)
        return [BatchDim("loop", calls=len(draws) // samples)] if is_loop else []
    batch_dims = [
        _growing_dim(draw.shape, samples, other.shape, other_samples)
        for draw, other in zip(draws, others, strict=True)
    ]
    known = [batch_dim for batch_dim in batch_dims if batch_dim is not None]
    return known if len(known) == len(batch_dims) else []


def _sources_within(loops: list[Source], log: DrawLog) -> Iterator[Source]:
    """Yields what has first drawn between the first and the last draw of one of the loops."""
    spans = [(log.draws[loop][0].time, log.draws[loop][-1].time) for loop in loops]
    for source, draws in log.draws.items():
        if any(start < draws[0].time < end for start, end in spans):
            yield source


def _is_proportional(size: int, samples: int, other_size: int, other_samples: int) -> bool:
    return size > 0 and size % samples == 0 and size * other_samples == other_size * samples


def _growing_dim(
    shape: tuple[int, ...], samples: int, other_shape: tuple[int, ...], other_samples: int
) -> BatchDim | None:
    if shape == other_shape:
        return None if 0 in shape else NO_DIM
    for dim, (size, other_size) in enumerate(zip(shape, other_shape, strict=True)):
        if _is_proportional(size, samples, other_size, other_samples):
            return BatchDim("rows", dim)
    return None


def _compress(batch_dims: Sequence[BatchDim]) -> tuple[BatchDim, ...]:
    """Returns one entry if all are the same. It then also covers later calls in a pass."""
    return tuple(batch_dims[:1] if len(set(batch_dims)) == 1 else batch_dims)


def _enter(table: BatchDimTable, kind: DrawKind, batch_dims: Sequence[BatchDim]) -> None:
    table[kind] = _compress(batch_dims)
    # Compiled code may know only the inner lines, which will do if all their callers agree.
    complete = [(other, dims) for other, dims in table.items() if END_OF_LINES in other[2]]
    for partial in with_fewer_lines(kind):
        table[partial] = table[kind]
        if any(dims != table[kind] and partial in with_fewer_lines(k) for k, dims in complete):
            del table[partial]


def folded_sizes(tables: list[BatchDimTable], log: DrawLog, samples: int) -> frozenset[int]:
    """Returns the sizes, in a pass of `samples`, of batch dimensions with several rows a sample."""
    sizes = set()
    for _, _, draws, batch_dims in _draws_with_dims(tables, log):
        for draw, batch_dim in zip(draws, batch_dims, strict=True):
            if batch_dim.kind == "rows" and draw.shape[batch_dim.dim] > log.samples:
                sizes.add(draw.shape[batch_dim.dim] // log.samples * samples)
    return frozenset(sizes)


def learn_row_order(tables: list[BatchDimTable], log: DrawLog, swapped: DrawLog) -> bool:
    """Enters the `outer` of each folded dimension, from a pass and one with its halves swapped.

    Returns whether the passes have shown every order. They have not if all rows were alike.
    """
    has_shown_all = True
    for site, kind, draws, batch_dims in _draws_with_dims(tables, log):
        others = swapped.draws.get((site, kind), [])
        if len(others) == len(draws):
            found = list(map(_with_row_order(log.samples), batch_dims, draws, others))
            has_shown_all &= None not in found
            _enter(tables[site], kind, [n or old for n, old in zip(found, batch_dims, strict=True)])
    return has_shown_all


def _draws_with_dims(
    tables: list[BatchDimTable], log: DrawLog
) -> Iterator[tuple[int, DrawKind, list[_Draw], Sequence[BatchDim]]]:
    """Yields the draws of each site and kind that the tables cover, with a `BatchDim` for each."""
    for (site, kind), draws in log.draws.items():
        batch_dims = tables[site].get(kind, ())
        if len(batch_dims) == 1:
            batch_dims *= len(draws)
        if len(batch_dims) == len(draws):
            yield site, kind, draws, batch_dims


def _with_row_order(samples: int) -> Callable[[BatchDim, _Draw, _Draw], BatchDim | None]:
    def find(batch_dim: BatchDim, draw: _Draw, swapped: _Draw) -> BatchDim | None:
        size = draw.shape[batch_dim.dim] if batch_dim.kind == "rows" else 0
        if size <= samples:
            return batch_dim
        if size not in draw.row_sums or size not in swapped.row_sums:
            return None
        rows = size // samples
        errors = {}
        for outer in (outer for outer in range(1, rows + 1) if rows % outer == 0):
            expected = draw.row_sums[size].view(outer, 2, -1).flip(1).flatten()
            errors[outer] = float((expected - swapped.row_sums[size]).norm())
        outer, *rivals = (o for o, error in errors.items() if error <= 4 * min(errors.values()))
        return (
            None if rivals else batch_dim._replace(outer=SAMPLES_LAST if outer == rows else outer)
        )

    return find
