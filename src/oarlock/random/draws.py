"""Gives one random draw its keys, according to where the samples lie in it.

A draw is made row by row along its batch dimension. Each row has a key, from its sample and from
its place among that sample's rows, and `random.stateless` hashes the key with the coordinates of
the row's elements. A draw without a batch dimension is a single row.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oarlock import compat
from oarlock.compat import interception
from oarlock.random import stateless
from oarlock.random.batch_dims import (
    SAMPLES_LAST,
    BatchDim,
    DrawKind,
    Library,
    fits,
    guess_batch_dim,
    with_fewer_lines,
)
from oarlock.random.calling_lines import calling_lines
from oarlock.random.frames import MAIN_STREAM, SEEDED_STREAM
from oarlock.random.keys import RngScope

Params = ParamSpec("Params")
Result = TypeVar("Result")


class _Active:
    """The run whose patches are applied.

    Stand-ins look it up here, because a file that is imported during a pass may keep one for good.

    Attributes:
        scope: The run's `RngScope`, or None.
        keys_every_draw: If it is false, only dropout on a tensor with the batch first is keyed.
    """

    def __init__(self) -> None:
        self.scope: Any = None
        self.keys_every_draw = False


active = _Active()


class DrawKeys(NamedTuple):
    """The keys of one draw.

    Attributes:
        keys: The key of each row.
        dim: The dimension along which the rows lie, or None if the whole draw is one row.
        row_shape: The shape of the draw without that dimension.
    """

    keys: Tensor
    dim: int | None
    row_shape: tuple[int, ...]

    def place(self, rows: Tensor) -> Tensor:
        """Turns values of the shape `[rows, *row_shape]` into the shape of the draw."""
        if self.dim is None:
            return rows[0]
        return rows.movedim(0, self.dim).contiguous() if self.dim else rows


class DrawSeeds(NamedTuple):
    """The seeds of a draw that a library's own generator makes, in one part for each sample.

    Attributes:
        seeds: The seed of each part.
        dim: The dimension along which the draw is divided, or None if it has only one part.
        rows: For each part, its indices along that dimension.
    """

    seeds: list[int]
    dim: int | None
    rows: NDArray[np.int64]

    @property
    def order(self) -> NDArray[np.int64]:
        """The indices that put the rows in their places, once the parts have been concatenated."""
        return self.rows.flatten().argsort()


def is_run_calling() -> bool:
    """Returns whether the caller is part of a pass, and not a compiler or another thread."""
    scope = active.scope
    if scope is None or interception.is_compiler_working():
        return False
    if torch.compiler.is_dynamo_compiling() or not active.keys_every_draw:
        return True
    return threading.get_ident() == scope.thread or compat.is_in_backward()


def is_in_pass() -> bool:
    """Returns whether a draw that is made now is one of the model's or the task's."""
    return is_run_calling() and active.scope.frame is not None


def is_keyed() -> bool:
    """Returns whether a draw other than plain dropout may be keyed now.

    Under `vmap` none is, because a draw's shape does not show the dimension that is mapped over.
    """
    return active.keys_every_draw and is_in_pass() and not interception.is_in_vmap()


def is_seeded(library: Library) -> bool:
    """Returns whether the caller has seeded this library's global generator in this pass."""
    scope = active.scope
    if library in scope.seeded:
        return True
    if library != "torch" or torch.compiler.is_dynamo_compiling():
        return False
    return bool(torch.default_generator.initial_seed() != scope.pass_seed)


def key_draw(
    name: str,
    shape: Sequence[int],
    on_host: bool = False,
    values: Tensor | None = None,
) -> DrawKeys:
    """Returns the keys of a new draw by the running module. Call it only if `is_in_pass`.

    Args:
        name: The name of the function that draws.
        shape: The shape of the draw.
        on_host: Whether the keys are needed on the CPU, in a run on another device.
        values: The activations that the draw is for, if there are any. A trial tells from them in
            which order the samples lie.
    """
    shape = tuple(shape)
    follows_seed = active.keys_every_draw and is_seeded("torch")
    keys, batch_dim = _take_keys(name, shape, on_host, values, follows_seed)
    if batch_dim.kind == "rows":
        return _row_keys(keys, batch_dim, shape)
    if shape[:1] == (1,):  # These may be activations that are broadcast over the batch.
        return _row_keys(keys, BatchDim("rows"), shape)
    return DrawKeys(keys, None, shape)


def seed_draw(name: str, shape: Sequence[int], values: Tensor | None = None) -> DrawSeeds:
    """Does what `key_draw` does, for a draw that a library's own generator is to make."""
    keys, batch_dim = _take_keys(name, tuple(shape), True, values, follows_seed=False)
    seeds = [key % 2**32 for key in keys.tolist()]
    if batch_dim.kind != "rows" or not shape[batch_dim.dim]:
        return DrawSeeds(seeds[:1] or [0], None, np.zeros((1, 0), np.int64))
    outer, inner = _rows_of_sample(batch_dim, shape, len(seeds))
    rows = np.arange(shape[batch_dim.dim]).reshape(outer, len(seeds), inner)
    return DrawSeeds(seeds, batch_dim.dim, rows.swapaxes(0, 1).reshape(len(seeds), -1))


def _take_keys(
    name: str, shape: tuple[int, ...], on_host: bool, values: Tensor | None, follows_seed: bool
) -> tuple[Tensor, BatchDim]:
    """Returns a draw's key for each sample, or its one key, and where the samples lie in it."""
    scope: RngScope = active.scope
    frame = scope.frame
    assert frame is not None
    samples = frame.sample_keys.shape[0]
    kind = _kind_of(name, len(shape))
    batch_dim = frame.count_call(kind)
    if batch_dim is None or not fits(batch_dim, shape, samples):
        frame.counts.unknown.append((frame.site_stack[-1], kind))
        batch_dim = guess_batch_dim(shape, samples)

    # Each kind has its own count, so that a branch that some passes skip shifts no other kind.
    stream = MAIN_STREAM if name == "dropout" else f"{name} {len(shape)} {batch_dim.kind}"
    if follows_seed:
        stream = SEEDED_STREAM
    if scope.observer is not None:
        scope.observer(frame.site_stack[-1], kind, shape, values)
        if scope.observer.shares_keys:
            # All rows get one key, so that reordering the samples only reorders the activations.
            rows = shape[batch_dim.dim] if batch_dim.kind == "rows" else 1
            return frame.next_batch_key(on_host, stream).repeat(rows), batch_dim._replace(outer=1)
    if batch_dim.kind == "rows":
        return frame.next_keys(on_host, stream), batch_dim
    if batch_dim.kind == "loop":
        return frame.next_loop_key(kind, batch_dim.calls, on_host, stream), batch_dim
    if batch_dim.kind == "in loop":
        return frame.next_key_in_loop(on_host, stream), batch_dim
    return frame.next_batch_key(on_host, stream), batch_dim


def _kind_of(name: str, ndim: int) -> DrawKind:
    """Returns the kind under which a draw is looked up in the running module's table."""
    if not active.keys_every_draw:
        return name, ndim, ()
    kind = (name, ndim, calling_lines())
    scope = active.scope
    if torch.compiler.is_dynamo_compiling() or kind in scope.forward_kinds:
        return kind
    if not compat.is_in_backward():
        scope.forward_kinds.add(kind)
        return kind
    # A custom backward may repeat a draw of the forward pass, and reach it by other lines.
    table = scope.frame.keys.tables[scope.frame.site_stack[-1]]
    return next((known for known in (kind, *with_fewer_lines(kind)) if known in table), kind)


def _rows_of_sample(batch_dim: BatchDim, shape: Sequence[int], samples: int) -> tuple[int, int]:
    """Returns `outer` and `inner` of a batch dimension that is `[outer, samples, inner]`."""
    rows = shape[batch_dim.dim] // samples if samples else 0
    outer = rows if batch_dim.outer == SAMPLES_LAST else batch_dim.outer
    return outer, rows // outer if outer else 0


def _row_keys(keys: Tensor, batch_dim: BatchDim, shape: tuple[int, ...]) -> DrawKeys:
    """Derives the key of each row from the keys of the samples."""
    dim = batch_dim.dim
    outer, inner = _rows_of_sample(batch_dim, shape, keys.shape[0])
    if outer != 1:
        keys = stateless.derive_keys(keys, outer).t()
    if inner != 1:
        keys = stateless.derive_keys(keys, inner)
    return DrawKeys(keys.flatten(), dim, shape[:dim] + shape[dim + 1 :])


def eager_stand_in(
    original: Callable[Params, Result], keyed: Callable[..., Result], applies: Callable[[], bool]
) -> Callable[Params, Result]:
    """Returns a stand-in that calls `keyed` if it `applies`, and does so outside compiled graphs.

    Where the user has forbidden graph breaks, it leaves the call to `original`.
    """
    untraced = compat.disable_dynamo(keyed)

    @interception.run_uncompiled
    def stand_in(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if not applies():
            return original(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            return keyed(*args, **kwargs)
        if interception.needs_full_graph():
            return original(*args, **kwargs)
        return untraced(*args, **kwargs)

    return stand_in
