"""Gives one random draw its keys, according to where the samples lie in it.

A draw is made row by row along its batch dimension. Each row has a key, from its sample and from
its place among that sample's rows, and `random.stateless` hashes the key with the coordinates of
the row's elements. A draw without a batch dimension is a single row.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat.interception import is_compiler_working
from oarlock.random import stateless
from oarlock.random.batch_dims import SAMPLES_LAST, BatchDim, fits, guess_batch_dim
from oarlock.random.keys import RngScope

Params = ParamSpec("Params")
Result = TypeVar("Result")


class DrawKeys(NamedTuple):
    """The keys of one draw.

    Attributes:
        keys: The key of each row.
        dim: The dimension along which the rows lie, or None if the whole draw is one row.
        row_shape: The shape of the draw without that dimension.
        coordinates: For each dimension of a row that is split over ranks, this rank's indices.
    """

    keys: Tensor
    dim: int | None
    row_shape: tuple[int, ...]
    coordinates: dict[int, Tensor]

    def place(self, rows: Tensor) -> Tensor:
        """Turns values of the shape `[rows, *row_shape]` into the shape of the draw."""
        if self.dim is None:
            return rows[0]
        return rows.movedim(0, self.dim) if self.dim else rows


def is_in_pass(scope: RngScope) -> bool:
    """Returns whether a draw that is made now is one of the model's or the task's."""
    return scope.frame is not None and not is_compiler_working()


def key_draw(
    scope: RngScope,
    name: str,
    shape: Sequence[int],
    on_host: bool = False,
    values: Tensor | None = None,
    may_be_split: bool = True,
) -> DrawKeys:
    """Returns the keys of a new draw by the running module. Call it only if `is_in_pass`.

    Args:
        scope: Knows the samples and the running module.
        name: The name of the function that draws.
        shape: The shape of the draw.
        on_host: Whether the keys are needed on the CPU, in a run on another device.
        values: The activations that the draw is for, if there are any. A trial tells from them in
            which order the samples lie.
        may_be_split: Whether the draw has the shape of activations, which the tensor and context
            axes may have split.
    """
    frame = scope.frame
    assert frame is not None
    shape = tuple(shape)
    samples = frame.sample_keys.shape[0]
    kind = (name, len(shape))
    batch_dim = frame.count_call(kind)
    if batch_dim is None or not fits(batch_dim, shape, samples):
        frame.counts.unknown.append((frame.site_stack[-1], kind))
        batch_dim = guess_batch_dim(shape, samples)

    if scope.observer is not None:
        scope.observer(frame.site_stack[-1], kind, shape, values)
        if scope.observer.shares_keys:
            return _shared_keys(frame.next_batch_key(on_host), batch_dim, shape)
    if batch_dim.kind == "rows":
        return _row_keys(scope, frame.next_keys(on_host), batch_dim, shape, may_be_split)
    if batch_dim.kind == "loop":
        key = frame.next_loop_key(kind, batch_dim.calls, on_host)
    else:
        key = frame.next_batch_key(on_host)
    if shape[:1] == (1,):  # These may be activations that are broadcast over the batch.
        return _row_keys(scope, key, BatchDim("rows"), shape, may_be_split)
    return DrawKeys(key, None, shape, {})


def _row_keys(
    scope: RngScope, keys: Tensor, batch_dim: BatchDim, shape: tuple[int, ...], may_be_split: bool
) -> DrawKeys:
    """Derives the key of each row from the keys of the samples."""
    dim = batch_dim.dim
    row_shape = shape[:dim] + shape[dim + 1 :]
    rows_per_sample = shape[dim] // keys.shape[0]
    outer = rows_per_sample if batch_dim.outer == SAMPLES_LAST else batch_dim.outer
    inner = rows_per_sample // outer if outer else 0

    sample_shape = row_shape if inner == 1 else (inner, *row_shape)
    coordinates = {}
    if may_be_split:
        indices = scope.sharding.coordinates(sample_shape, keys.device)
        # A dimension of size 1 is broadcast, as in a mask of `[batch, 1, 1]`, and so is not split.
        coordinates = {d: index for d, index in indices.items() if sample_shape[d] != 1}

    if outer != 1:
        keys = stateless.derive_keys(keys, outer).t()
    if inner != 1:
        keys = stateless.derive_keys(keys, inner, coordinates.get(0))
        coordinates = {d - 1: index for d, index in coordinates.items() if d}
    return DrawKeys(keys.flatten(), dim, row_shape, coordinates)


def _shared_keys(key: Tensor, batch_dim: BatchDim, shape: tuple[int, ...]) -> DrawKeys:
    """Gives all rows one key, so that reordering the samples only reorders the activations."""
    if batch_dim.kind != "rows":
        return DrawKeys(key, None, shape, {})
    dim = batch_dim.dim
    return DrawKeys(key.repeat(shape[dim]), dim, shape[:dim] + shape[dim + 1 :], {})


def run_eagerly(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Keeps a function out of compiled graphs, without importing the compiler in an eager run."""
    untraced = compat.disable_dynamo(function)

    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return untraced(*args, **kwargs)
        return function(*args, **kwargs)

    return call
