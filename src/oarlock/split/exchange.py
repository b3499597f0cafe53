"""Cuts, gathers and reduce-scatters plain tensors along one dimension, given its owners.

The parts may be uneven, and interleaved in any way. `gather` and `scatter_sum` are each other's
backward pass.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat
from oarlock.compat import subclasses
from oarlock.distributed import collectives
from oarlock.split import layouts
from oarlock.split.layouts import Axis

# Up to this many slices are concatenated. More are selected by index.
_MAX_SLICES = 16
# Not every backend can send these.
_WIDER_DTYPES = {torch.bool: torch.uint8, torch.int16: torch.int32}


def take(whole: Tensor, dim: int, owners: bytes, rank: int) -> Tensor:
    """Returns a rank's part of a tensor, which is a view if that part is one run."""
    return _select(whole, dim, _held_by(owners, rank))


def gather(local: Tensor, dim: int, owners: bytes, axis: Axis) -> Tensor:
    """Returns the tensor that the ranks' parts make up, in new and contiguous memory."""
    return _Gather.apply(local, dim, owners, axis)


def scatter_sum(summand: Tensor, dim: int, owners: bytes, axis: Axis) -> Tensor:
    """Sums all ranks' tensors, and returns this rank's part of the sum."""
    return _ScatterSum.apply(summand, dim, owners, axis)


class _Selection:
    """Indices along a dimension, as slices if there are few of those, and else as a tensor."""

    def __init__(self, indices: np.ndarray) -> None:
        self._indices = indices
        self._tensors: dict[torch.device, Tensor] = {}
        starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
        self.slices: list[tuple[int, int]] | None = None
        if len(starts) <= _MAX_SLICES:
            lengths = np.diff(starts, append=len(indices))
            self.slices = list(zip(indices[starts].tolist(), lengths.tolist(), strict=True))

    def index_for(self, tensor: Tensor) -> Tensor:
        if subclasses.is_traced(tensor):
            return torch.tensor(self._indices.tolist(), device=tensor.device)
        if tensor.device not in self._tensors:
            with torch.inference_mode(False):
                index = torch.from_numpy(self._indices).to(tensor.device, non_blocking=True)
            self._tensors[tensor.device] = index
        return self._tensors[tensor.device]


def _select(tensor: Tensor, dim: int, selection: _Selection) -> Tensor:
    if selection.slices is None:
        return tensor.index_select(dim, selection.index_for(tensor))
    if len(selection.slices) > 1:
        return torch.cat([tensor.narrow(dim, *part) for part in selection.slices], dim)
    start, length = selection.slices[0] if selection.slices else (0, 0)
    return tensor.narrow(dim, start, length)


@functools.lru_cache(maxsize=1024)
def _held_by(owners: bytes, rank: int) -> _Selection:
    return _Selection(layouts.indices_of(owners, rank))


@functools.lru_cache(maxsize=1024)
def _in_order(owners: bytes, ranks: int) -> _Selection:
    """Selects the indices in their order, from the ranks' parts padded to one length."""
    longest = max(layouts.counts_of(owners, ranks))
    places = np.empty(len(owners), np.int64)
    for rank in range(ranks):
        indices = layouts.indices_of(owners, rank)
        places[indices] = rank * longest + np.arange(len(indices))
    return _Selection(places)


def _padded(part: Tensor, dim: int, length: int) -> Tensor:
    padding = length - part.shape[dim]
    return F.pad(part, [0, 0] * (part.ndim - 1 - dim) + [0, padding]) if padding else part


class _Gather(torch.autograd.Function):
    """It saves no tensor, so a recomputation may repeat it or reuse its result."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, dim: int, owners: bytes, axis: Axis) -> Tensor:
        ctx.arguments = dim, owners, axis
        part = _padded(local, dim, max(layouts.counts_of(owners, axis.size)))
        if part.is_complex():
            part = torch.view_as_real(part.resolve_conj())
        elif part.dtype in _WIDER_DTYPES:
            part = part.to(_WIDER_DTYPES[part.dtype])
        parts = collectives.all_gather(part, dim, axis)
        whole = _select(parts, dim, _in_order(owners, axis.size))
        if local.is_complex():
            return torch.view_as_complex(whole).clone(memory_format=torch.contiguous_format)
        if whole.shape == parts.shape and compat.is_view(whole):
            whole = parts
        # Autograd would not let the model change a view that a function has returned.
        return whole.to(local.dtype, copy=compat.is_view(whole)).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return scatter_sum(gradient, *ctx.arguments), None, None, None


class _ScatterSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summand: Tensor, dim: int, owners: bytes, axis: Axis) -> Tensor:
        ctx.arguments = dim, owners, axis
        counts = layouts.counts_of(owners, axis.size)
        values = torch.view_as_real(summand.resolve_conj()) if summand.is_complex() else summand
        parts = [take(values, dim, owners, rank) for rank in range(axis.size)]
        stacked = torch.cat([_padded(part, dim, max(counts)) for part in parts])
        local = collectives.reduce_scatter(stacked, 0, axis)
        if counts[axis.rank] < max(counts):
            local = local.narrow(dim, 0, counts[axis.rank]).clone()
        return torch.view_as_complex(local).clone() if summand.is_complex() else local

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gather(gradient, *ctx.arguments), None, None, None
