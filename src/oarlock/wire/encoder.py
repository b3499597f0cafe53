"""Turns a value into bytes."""

import collections
import dataclasses
import enum
import json
import types
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from numpy.lib.format import dtype_to_descr
from torch import Tensor

from oarlock.errors import InputError, OarlockError
from oarlock.wire import classes
from oarlock.wire.classes import (
    AS_TEXT,
    COLLECTIONS,
    LENGTH_BYTES,
    SCALARS,
    is_holder,
    is_labelled_tensor,
    is_plain_class,
    memory_of,
)


class UnsendableError(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.place = ""


def encode(
    value: Any, name: str = "batch", between_ranks: bool = False, held: list[Tensor] | None = None
) -> list[memoryview]:
    """Pieces to send one after another. They share the tensors' memory.

    Ranks run one program, so they may also send objects of its plain classes.
    """
    writer = _Writer(between_ranks, held)
    sender = "a rank" if between_ranks else "a reader"
    try:
        tree = json.dumps(writer.node(value), separators=(",", ":")).encode()
    except UnsendableError as error:
        raise InputError(
            f"{name}{error.place} is {error.what}, which {sender} cannot send. Make it tensors, "
            "arrays, numbers or text, in mappings, lists, tuples or dataclasses."
        ) from None
    except RecursionError:
        raise InputError(f"{name} holds itself, so {sender} cannot send it.") from None
    return [memoryview(len(tree).to_bytes(LENGTH_BYTES, "little") + tree), *writer.memory]


def _outermost_first(strides: Iterable[int]) -> list[int]:
    """The order of the axes in memory. Kernels choose by it, and round differently."""
    steps = [abs(stride) for stride in strides]
    return sorted(range(len(steps)), key=lambda axis: -steps[axis]) if all(steps) else []


class _Writer:
    def __init__(self, between_ranks: bool, held: list[Tensor] | None) -> None:
        self.memory: list[memoryview] = []
        self._between_ranks = between_ranks
        self._held = held
        self._places: dict[int, int] = {}

    def node(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if type(value) is list:
            return self._items(value)
        form, *parts = self._form(value)
        return {form: parts}

    def _at(self, place: str, key: object, value: Any) -> Any:
        try:
            return self.node(value)
        except UnsendableError as error:
            error.place = place.format(key) + error.place
            raise

    def _items(self, values: Iterable[Any]) -> list[Any]:
        items = list(values)
        if SCALARS.issuperset(map(type, items)):
            return items
        return [self._at("[{}]", number, item) for number, item in enumerate(items)]

    def _pairs(self, value: Mapping[Any, Any]) -> list[Any]:
        return [[self.node(key), self._at("[{!r}]", key, item)] for key, item in value.items()]

    def _form(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if self._held is not None and isinstance(value, Tensor):
            place = self._places.setdefault(id(value), len(self._held))
            self._held[place : place + 1] = [value]
            return "held", place
        if kind in (Tensor, torch.nn.Parameter) or (isinstance(value, Tensor) and value.is_nested):
            return self._tensor(value)
        if kind is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
            return "dict", self._pairs(value)
        if kind in COLLECTIONS.values():
            return "collection", kind.__name__, self._items(value)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if isinstance(value, np.generic):
            return "scalar", self.node(np.asarray(value))
        if kind in (bytes, bytearray):
            self.memory.append(memoryview(value))
            return kind.__name__, len(value)
        if kind in AS_TEXT:
            return "text", kind.__name__, str(value)
        if kind is torch.dtype:
            return "dtype", str(value)
        if kind in (range, slice):
            return kind.__name__, self._items([value.start, value.stop, value.step])
        if kind is collections.defaultdict:
            factory = getattr(value.default_factory, "__name__", None)
            return "defaultdict", factory, self._pairs(value)
        name = classes.class_name(kind)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "record", name, value._fields, self._items(value)
        if self._between_ranks and isinstance(value, OarlockError):
            return "error", name, str(value), self._attributes(value)
        is_object = is_holder(kind) or (self._between_ranks and is_plain_class(kind))
        if not (isinstance(value, enum.Enum) or is_object or is_labelled_tensor(kind)):
            raise UnsendableError(f"a {kind.__module__}.{kind.__qualname__}")
        if name is None:
            raise UnsendableError(
                f"a {kind.__qualname__}, whose class is not at the top of a module"
            )
        if isinstance(value, enum.Enum):
            return "member", name, self.node(value.value)
        if isinstance(value, Tensor):
            return "labelled", name, self.node(value.as_subclass(Tensor)), self._attributes(value)
        pairs = self._pairs(value) if isinstance(value, dict) else []
        return "object", name, pairs, self._attributes(value)

    def _attributes(self, value: Any) -> dict[str, Any]:
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        members = (item for base in type(value).__mro__ for item in vars(base).items())
        slots = (n for n, m in members if type(m) is types.MemberDescriptorType and n[:2] != "__")
        names = [*(field.name for field in fields), *getattr(value, "__dict__", ()), *slots]
        nodes = {}
        for name in dict.fromkeys(name for name in names if hasattr(value, name)):
            mark = len(self.memory)
            try:
                nodes[name] = self._at(".{}", name, getattr(value, name))
            except UnsendableError:
                # A tokenizer's output keeps its library's own objects beside its items.
                if not (isinstance(value, Mapping) and name.startswith("_")):
                    raise
                nodes[name] = None
                self.memory[mark:] = []
        return nodes

    def _tensor(self, value: Tensor) -> tuple[Any, ...]:
        if value.is_nested:
            raise UnsendableError("a nested tensor")
        if value.is_quantized or value.is_meta:
            raise UnsendableError("a quantized tensor" if value.is_quantized else "a meta tensor")
        needs_grad = value.requires_grad
        shape = list(value.shape)
        value = value.detach().cpu()
        if value.layout == torch.strided:
            order = [] if value.is_contiguous() else _outermost_first(value.stride())
            dense = value.permute(order) if order else value
            self.memory.append(memory_of(dense.resolve_conj().resolve_neg().contiguous()))
            return "tensor", str(value.dtype), list(dense.shape), order, needs_grad
        if value.layout == torch.sparse_coo:
            value = value.coalesce()
            parts = [value.indices()]
        elif value.layout == torch.sparse_csr:
            parts = [value.crow_indices(), value.col_indices()]
        elif value.layout == torch.sparse_csc:
            parts = [value.ccol_indices(), value.row_indices()]
        else:
            raise UnsendableError(f"a tensor in the layout {value.layout}")
        return "sparse", str(value.layout), self._items([*parts, value.values()]), shape

    def _array(self, value: np.ndarray[Any, Any]) -> tuple[Any, ...]:
        if value.dtype.kind in "OT":
            return "objects", value.dtype.kind, value.shape, self._items(value.flat)
        if value.dtype.hasobject or value.dtype.isbuiltin == 2:  # Defined by another library.
            raise UnsendableError(f"an array of {value.dtype}")
        order = [] if value.flags.c_contiguous else _outermost_first(value.strides)
        dense = np.asarray(value.transpose(order) if order else value, order="C")
        self.memory.append(memory_of(dense))
        return "array", self.node(dtype_to_descr(value.dtype)), dense.shape, order
