"""A digest of any amount of data, in which floats may differ by their rounding and no more."""

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PIECE = 1 << 16
_BUCKETS = 16
_MOST_FIELDS = 8
_MOST_COLUMNS = 1024
# Of a bucket's norm. Another machine, or another number of threads, may round differently.
_TOLERANCE = 2e-6


@functools.cache
def _weights() -> NDArray[np.float64]:
    """Returns numbers of either sign, from 0.5 to 1 in size. No library's version changes them."""
    bits = np.frombuffer(hashlib.shake_128(b"oarlock").digest(2 * _PIECE), "<i2") / 2**16
    return bits + np.copysign(0.5, bits)


class Digest:
    """Floats go into randomly weighted sums. All else is hashed."""

    def __init__(self) -> None:
        self._exact = hashlib.sha256()
        self._sums: dict[tuple[int, int], list[float]] = {}
        self._pieces = [0] * _MOST_FIELDS

    def add(self, value: Any) -> None:
        """Takes a sample. Its fields are summed apart, or a large one would hide a small one."""
        for number, leaf in enumerate(_leaves(value)):
            if isinstance(leaf, float):
                leaf = np.array([leaf])
            if isinstance(leaf, Tensor | np.ndarray):
                self._exact.update(repr(tuple(leaf.shape)).encode())
                self._add_array(leaf, min(number, _MOST_FIELDS - 1))
            else:
                self._exact.update(leaf if isinstance(leaf, bytes) else ascii(leaf).encode())

    def _add_array(self, array: Tensor | NDArray[Any], field: int) -> None:
        # The columns of a table may differ in scale too.
        is_table = array.ndim < 3 and (array.shape or (1,))[-1] <= _MOST_COLUMNS
        for piece in _pieces(array):
            if piece.dtype.kind == "O":
                self.add(piece.tolist())
            elif piece.dtype.kind != "f":
                self._exact.update(piece.tobytes())
            else:
                self._add_floats(piece.astype(np.float64), field, is_table)

    def _add_floats(self, values: NDArray[np.float64], field: int, is_table: bool) -> None:
        values = np.arcsinh(values) if is_table else values
        with np.errstate(all="ignore"):
            squares = float(np.einsum("i,i", values, values))
        if not math.isfinite(squares):
            is_odd = ~(np.abs(values) < 1e100)
            self._exact.update(np.packbits(is_odd).tobytes())
            values = np.where(is_odd, 0, values)
            squares = float(np.einsum("i,i", values, values))
        weights = _weights()
        count = self._pieces[field]
        self._pieces[field] += 1
        sums = self._sums.setdefault((field, count % _BUCKETS), [0.0, 0.0])
        sums[0] += float(
            weights[-1 - count % _PIECE] * np.einsum("i,i", values, weights[: len(values)])
        )
        sums[1] += squares

    def summary(self) -> dict[str, Any]:
        """Returns plain data, for `differ`. More may be added afterwards."""
        floats = [[total, math.sqrt(squares)] for total, squares in self._sums.values()]
        return {"exact": self._exact.hexdigest(), "floats": floats}


def summaries_differ(
    one: Mapping[str, Any], other: Mapping[str, Any], tolerance: float = _TOLERANCE
) -> bool:
    sums = zip(one["floats"], other["floats"], strict=False)
    has_moved = any(abs(before - after) > tolerance * norm for (before, norm), (after, _) in sums)
    return has_moved or one["exact"] != other["exact"]


def _pieces(array: Tensor | NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yields the values in order, without ever a copy of them all."""
    size = math.prod(array.shape)
    if size > _PIECE:
        rows = max(1, _PIECE * len(array) // size)
        for start in range(0, len(array), rows):
            yield from _pieces(array[start : start + rows] if rows > 1 else array[start])
    elif isinstance(array, Tensor):
        array = array.detach().cpu().resolve_conj()
        array = torch.view_as_real(array).flatten() if array.is_complex() else array
        is_narrow = array.is_floating_point() and array.element_size() < 4
        yield from _pieces((array.float() if is_narrow else array).numpy())
    else:
        yield array.reshape(-1)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        if value.layout == torch.sparse_coo:
            yield from (value.coalesce().indices(), value.coalesce().values())
        elif value.layout == torch.strided and not (value.is_meta or value.is_quantized):
            yield from value.unbind() if value.is_nested else [value]
    elif isinstance(value, str):
        # A path changes when the data is only moved.
        yield os.path.basename(value) if value[:1] == "/" and os.path.lexists(value) else value  # noqa: PTH119
    elif isinstance(value, int | float | bytes):
        yield value
    elif isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if kinds == {float}:
            yield np.array(value)
        elif kinds == {int}:
            yield list(value)
        else:
            for item in value:
                yield from _leaves(item)
    elif isinstance(value, Mapping):
        yield from _leaves([value[name] for name in sorted(value, key=str)])
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "__array_interface__"):
        yield np.asarray(value)
