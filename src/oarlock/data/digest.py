"""A digest of any amount of data, which tolerates rounding differences in floats and no more.

Another machine, or another number of threads, may compute the same floats a little differently, so
an ordinary hash would call the data changed. Here floats go into sums with pseudo-random weights,
which are compared with a tolerance. Everything else is hashed exactly.
"""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CHUNK_SIZE = 1 << 16
# The chunks of each field are spread over this many sums. The tolerance grows with the amount of
# data in a sum, so a single sum could miss a small change.
_SUMS_PER_FIELD = 16
# If a sample has more fields than this, the extra fields are added to the last field's sums.
_MAX_FIELDS = 8
_MAX_TABLE_COLUMNS = 1024
# How far a sum may move, as a fraction of the norm of the values in it.
_TOLERANCE = 2e-6

Fingerprint = dict[str, Any]
"""JSON data that identifies a dataset. Only `oarlock.data.fingerprint` looks inside it."""


class DigestSummary(TypedDict):
    """The result of a `Digest`, as JSON data that a checkpoint can hold."""

    exact: str
    """The SHA-256 of everything but the floats."""
    floats: list[list[float]]
    """A pair for each sum that the digest keeps: the weighted sum of its floats, and their norm."""


class Digest:
    """Accumulates a digest of the samples, arrays or other values that are added to it."""

    def __init__(self) -> None:
        self._exact = hashlib.sha256()
        # Maps (field number, sum number) to [weighted sum, sum of squares].
        self._sums: dict[tuple[int, int], list[float]] = {}
        self._chunk_counts = [0] * _MAX_FIELDS

    def add(self, value: object) -> None:
        """Adds a sample, or any nesting of arrays and scalars.

        Floats go into weighted sums, which are compared with a tolerance, and everything else is
        hashed exactly. Each of the first `_MAX_FIELDS` arrays or scalars has sums of its own, so
        that large values in one cannot hide a change in another.
        """
        for number, leaf in enumerate(_iter_leaves(value)):
            if isinstance(leaf, float):
                leaf = np.array([leaf])
            if isinstance(leaf, Tensor | np.ndarray):
                self._exact.update(repr(tuple(leaf.shape)).encode())
                self._add_array(leaf, min(number, _MAX_FIELDS - 1))
            else:
                self._exact.update(leaf if isinstance(leaf, bytes) else ascii(leaf).encode())

    def summary(self) -> DigestSummary:
        """Returns the digest so far, for `summaries_differ`. More may be added afterwards."""
        floats = [[total, math.sqrt(squares)] for total, squares in self._sums.values()]
        return {"exact": self._exact.hexdigest(), "floats": floats}

    def _add_array(self, array: Tensor | NDArray[Any], field: int) -> None:
        columns = array.shape[-1] if array.shape else 1
        is_table = array.ndim < 3 and columns <= _MAX_TABLE_COLUMNS
        for chunk in _iter_chunks(array):
            if chunk.dtype.kind == "O":
                self.add(chunk.tolist())
            elif chunk.dtype.kind == "f":
                self._add_floats(chunk.astype(np.float64), field, is_table)
            else:
                self._exact.update(chunk.tobytes())

    def _add_floats(self, values: NDArray[np.float64], field: int, is_table: bool) -> None:
        if is_table:  # A table's columns may differ in scale, so large values are compressed.
            values = np.arcsinh(values)
        with np.errstate(all="ignore"):
            squares = float(np.einsum("i,i", values, values))
        if not math.isfinite(squares):
            # NaN, infinite and huge values count only by where they are.
            is_extreme = ~(np.abs(values) < 1e100)
            self._exact.update(np.packbits(is_extreme).tobytes())
            values = np.where(is_extreme, 0, values)
            squares = float(np.einsum("i,i", values, values))
        weights = _weights()
        chunk_number = self._chunk_counts[field]
        self._chunk_counts[field] += 1
        chunk_weight = weights[-1 - chunk_number % _CHUNK_SIZE]  # So that the order matters.
        sums = self._sums.setdefault((field, chunk_number % _SUMS_PER_FIELD), [0.0, 0.0])
        sums[0] += float(chunk_weight * np.einsum("i,i", values, weights[: len(values)]))
        sums[1] += squares


def summaries_differ(
    one: Mapping[str, Any], other: Mapping[str, Any], tolerance: float = _TOLERANCE
) -> bool:
    """Returns whether two mappings with the keys of a `DigestSummary` are of different data."""
    for (before, norm), (after, _) in zip(one["floats"], other["floats"], strict=False):
        if abs(before - after) > tolerance * norm:
            return True
    return one["exact"] != other["exact"]


@functools.cache
def _weights() -> NDArray[np.float64]:
    """Returns pseudo-random weights of either sign, from 0.5 to 1 in magnitude.

    They come from a hash function, so that no new version of a library changes them.
    """
    bits = np.frombuffer(hashlib.shake_128(b"oarlock").digest(2 * _CHUNK_SIZE), "<i2") / 2**16
    return bits + np.copysign(0.5, bits)


def _iter_chunks(array: Tensor | NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yields an array's values in order, as small flat arrays, without copying all at once."""
    size = math.prod(array.shape)
    if size > _CHUNK_SIZE:
        rows = max(1, _CHUNK_SIZE * len(array) // size)
        for start in range(0, len(array), rows):
            yield from _iter_chunks(array[start : start + rows] if rows > 1 else array[start])
    elif isinstance(array, Tensor):
        tensor = array.detach().cpu().resolve_conj()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor).flatten()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16.
            tensor = tensor.float()
        yield from _iter_chunks(tensor.numpy())
    else:
        yield array.reshape(-1)


def _iter_leaves(value: object) -> Iterator[object]:
    """Yields the arrays and scalars inside a value, and skips objects of any other kind."""
    if isinstance(value, Tensor):
        if value.layout == torch.sparse_coo:
            yield from (value.coalesce().indices(), value.coalesce().values())
        elif value.layout == torch.strided and not (value.is_meta or value.is_quantized):
            yield from value.unbind() if value.is_nested else [value]
    elif isinstance(value, str):
        # Only the last part of a path counts, since the rest changes when the data is moved.
        is_path = value.startswith("/") and os.path.lexists(value)
        yield os.path.basename(value) if is_path else value  # noqa: PTH119
    elif isinstance(value, int | float | bytes):
        yield value
    elif isinstance(value, list | tuple):
        item_types = set(map(type, value))
        if item_types == {float}:
            yield np.array(value)
        elif item_types == {int}:
            yield list(value)
        else:
            for item in value:
                yield from _iter_leaves(item)
    elif isinstance(value, Mapping):
        yield from _iter_leaves([value[name] for name in sorted(value, key=str)])
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _iter_leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "__array_interface__"):
        yield np.asarray(value)
