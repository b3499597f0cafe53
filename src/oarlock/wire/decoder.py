"""Turns bytes back into a value."""

import collections
import enum
import functools
import json
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.wire import classes
from oarlock.wire.classes import (
    AS_TEXT,
    COLLECTIONS,
    COMPRESSED,
    DTYPES,
    FACTORIES,
    LENGTH_BYTES,
    SCALARS,
    is_holder,
    is_labelled_tensor,
    is_plain_class,
    memory_of,
)


@functools.cache
def _nameless_record(fields: tuple[str, ...]) -> type:
    return collections.namedtuple("Record", fields, rename=True)


class WireDecoder:
    """Gives what was dumped, in memory of its own. The pieces may be cut anywhere."""

    def __init__(
        self,
        pieces: Iterable[memoryview],
        pinned: bool = False,
        between_ranks: bool = False,
        held: list[Tensor] | None = None,
    ) -> None:
        self._pieces = (piece.cast("B") for piece in pieces if piece.nbytes)
        self._rest = memoryview(b"")
        self._pinned = pinned
        self._between_ranks = between_ranks
        self._held = held or []

    def _can_make(self, kind: type) -> bool:
        return is_holder(kind) or (self._between_ranks and is_plain_class(kind))

    def decode_next(self) -> Any:
        length = int.from_bytes(self._bytes(LENGTH_BYTES), "little")
        return self._value(json.loads(self._bytes(length)))

    def _fill(self, memory: memoryview) -> None:
        while memory.nbytes:
            if not self._rest.nbytes:
                self._rest = next(self._pieces)
            count = min(memory.nbytes, self._rest.nbytes)
            if count < 1 << 16:
                memory[:count] = self._rest[:count]
            else:  # NumPy lets the training thread run meanwhile.
                np.copyto(np.asarray(memory[:count]), np.asarray(self._rest[:count]))
            memory = memory[count:]
            self._rest = self._rest[count:]

    def _bytes(self, count: int) -> bytearray:
        self._fill(memoryview(found := bytearray(count)))
        return found

    def _pairs(self, pairs: list[Any]) -> list[tuple[Any, Any]]:
        return [(self._value(key), self._value(item)) for key, item in pairs]

    def _value(self, node: Any) -> Any:
        if type(node) is list:
            return node if SCALARS.issuperset(map(type, node)) else list(map(self._value, node))
        if type(node) is not dict:
            return node
        ((form, parts),) = node.items()
        match [form, *parts]:
            case ["tensor", dtype, shape, order, needs_grad]:
                tensor = torch.empty(
                    shape, dtype=DTYPES[dtype], device="cpu", pin_memory=self._pinned
                )
                self._fill(memory_of(tensor))
                tensor = tensor.permute(np.argsort(order).tolist()) if order else tensor
                return tensor.requires_grad_() if needs_grad else tensor
            case ["held", number]:
                return self._held[number]
            case ["dtype", name]:
                return DTYPES[name]
            case ["error", name, text, own] if issubclass(
                kind := classes.find_class(name), OarlockError
            ):
                return self._with(Exception.__new__(kind, text), own)
            case ["dict", pairs]:
                return dict(self._pairs(pairs))
            case ["collection", name, items]:
                return COLLECTIONS[name](self._value(items))
            case ["array", description, shape, order]:
                array = np.empty(shape, descr_to_dtype(self._value(description)))
                if array.dtype.hasobject:
                    raise ValueError("An array of objects cannot be filled with bytes.")
                self._fill(memory_of(array))
                return array.transpose(np.argsort(order)) if order else array
            case ["objects", "O" | "T" as code, shape, items]:
                return np.fromiter(self._value(items), "O", len(items)).astype(code).reshape(shape)
            case ["scalar", array]:
                return self._value(array)[()]
            case ["bytes" | "bytearray", count]:
                return bytes(self._bytes(count)) if form == "bytes" else self._bytes(count)
            case ["text", name, text]:
                return {kind.__name__: parse for kind, parse in AS_TEXT.items()}[name](text)
            case ["range" | "slice", bounds]:
                return (range if form == "range" else slice)(*self._value(bounds))
            case ["defaultdict", factory, pairs]:
                return collections.defaultdict(FACTORIES.get(factory), self._pairs(pairs))
            case ["sparse", "torch.sparse_coo", tensors, shape]:
                indices, values = self._value(tensors)
                return torch.sparse_coo_tensor(
                    indices, values, shape, check_invariants=True, is_coalesced=True
                )
            case ["sparse", layout, tensors, shape]:
                starts, indices, values = self._value(tensors)
                return torch.sparse_compressed_tensor(
                    starts,
                    indices,
                    values,
                    shape,
                    layout=COMPRESSED[layout],
                    check_invariants=True,
                )
            case ["record", name, fields, items]:
                kind = classes.find_class(name) if name else _nameless_record(tuple(fields))
                return tuple.__new__(kind, self._value(items))
            case ["member", name, inner] if issubclass(kind := classes.find_class(name), enum.Enum):
                return kind(self._value(inner))
            case ["labelled", name, tensor, own] if is_labelled_tensor(
                kind := classes.find_class(name)
            ):
                return self._with(self._value(tensor).as_subclass(kind), own)
            case ["object", name, pairs, own] if self._can_make(kind := classes.find_class(name)):
                natives = (collections.OrderedDict, dict, types.SimpleNamespace, object)
                native: Any = next(base for base in natives if issubclass(kind, base))
                made = native.__new__(kind)
                for key, item in self._pairs(pairs):
                    native.__setitem__(made, key, item)
                return self._with(made, own)
        raise ValueError(f"Oarlock sends no such {form!r}.")

    def _with(self, made: Any, attributes: Mapping[str, Any]) -> Any:
        for name, node in attributes.items():
            object.__setattr__(made, name, self._value(node))
        return made
