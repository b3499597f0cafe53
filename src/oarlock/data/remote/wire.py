"""A batch as bytes: its structure as JSON, and then the memory of its tensors and arrays.

Lists and scalars are JSON's own. Anything else is `{form: [what it is made from]}`. No constructor
of the user's runs at the receiving end, and nothing is unpickled.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import types
import uuid
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor

from oarlock.data.remote import classes
from oarlock.errors import InputError

LENGTH_BYTES = 8
_SCALARS = {type(None), bool, int, float, str}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_AS_TEXT: dict[type, Callable[[str], Any]] = {
    complex: complex,
    type(Path()): Path,
    decimal.Decimal: decimal.Decimal,
    uuid.UUID: uuid.UUID,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
}
_DTYPES = {str(item): item for item in vars(torch).values() if isinstance(item, torch.dtype)}
_COMPRESSED = {str(layout): layout for layout in (torch.sparse_csr, torch.sparse_csc)}


class Unsendable(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what, self.place = what, ""


def dump(value: Any, name: str = "batch") -> list[memoryview]:
    """Pieces to send one after another. They share the tensors' memory."""
    writer = _Writer()
    try:
        tree = json.dumps(writer.node(value), separators=(",", ":")).encode()
    except Unsendable as error:
        raise InputError(
            f"{name}{error.place} is {error.what}, which a reader cannot send. Make it tensors, "
            "arrays, numbers or text, in mappings, lists, tuples or dataclasses."
        ) from None
    except RecursionError:
        raise InputError(f"{name} holds itself, so a reader cannot send it.") from None
    return [memoryview(len(tree).to_bytes(LENGTH_BYTES, "little") + tree), *writer.memory]


def _is_holder(kind: type) -> bool:
    holders = (dict, collections.UserDict, types.SimpleNamespace)
    return issubclass(kind, holders) or dataclasses.is_dataclass(kind)


def _is_labelled_tensor(kind: type) -> bool:
    """One that only adds attributes to its values, as torchvision's boxes do."""
    return issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _memory_of(values: Tensor | np.ndarray[Any, Any]) -> memoryview:
    """Of what is contiguous."""
    if isinstance(values, Tensor):
        return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
    return values.reshape(-1).view(np.uint8).data if values.nbytes else memoryview(b"")


def _outermost_first(strides: Iterable[int]) -> list[int]:
    """The order of the axes in memory. Kernels choose by it, and round differently."""
    steps = [abs(stride) for stride in strides]
    return sorted(range(len(steps)), key=lambda axis: -steps[axis]) if all(steps) else []


class _Writer:
    def __init__(self) -> None:
        self.memory: list[memoryview] = []

    def node(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if type(value) is list:
            return self._items(value)
        form, *parts = self._form(value)
        return {form: parts}

    def _at(self, place: str, key: object, value: Any) -> Any:
        try:
            return self.node(value)
        except Unsendable as error:
            error.place = place.format(key) + error.place
            raise

    def _items(self, values: Iterable[Any]) -> list[Any]:
        items = list(values)
        if _SCALARS.issuperset(map(type, items)):
            return items
        return [self._at("[{}]", number, item) for number, item in enumerate(items)]

    def _pairs(self, value: Mapping[Any, Any]) -> list[Any]:
        return [[self.node(key), self._at("[{!r}]", key, item)] for key, item in value.items()]

    def _form(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in (Tensor, torch.nn.Parameter) or (isinstance(value, Tensor) and value.is_nested):
            return self._tensor(value)
        if kind is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
            return "dict", self._pairs(value)
        if kind in _COLLECTIONS.values():
            return "collection", kind.__name__, self._items(value)
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if isinstance(value, np.generic):
            return "scalar", self.node(np.asarray(value))
        if kind in (bytes, bytearray):
            self.memory.append(memoryview(value))
            return kind.__name__, len(value)
        if kind in _AS_TEXT:
            return "text", kind.__name__, str(value)
        if kind in (range, slice):
            return kind.__name__, self._items([value.start, value.stop, value.step])
        if kind is collections.defaultdict:
            factory = getattr(value.default_factory, "__name__", None)
            return "defaultdict", factory, self._pairs(value)
        name = classes.name_of(kind)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "record", name, value._fields, self._items(value)
        if not (isinstance(value, enum.Enum) or _is_holder(kind) or _is_labelled_tensor(kind)):
            raise Unsendable(f"a {kind.__module__}.{kind.__qualname__}")
        if name is None:
            raise Unsendable(f"a {kind.__qualname__}, whose class is not at the top of a module")
        if isinstance(value, enum.Enum):
            return "member", name, self.node(value.value)
        if isinstance(value, Tensor):
            return "labelled", name, self.node(value.as_subclass(Tensor)), self._attributes(value)
        pairs = self._pairs(value) if isinstance(value, dict) else []
        return "object", name, pairs, self._attributes(value)

    def _attributes(self, value: Any) -> dict[str, Any]:
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = [*(field.name for field in fields), *getattr(value, "__dict__", ())]
        nodes = {}
        for name in dict.fromkeys(name for name in names if hasattr(value, name)):
            mark = len(self.memory)
            try:
                nodes[name] = self._at(".{}", name, getattr(value, name))
            except Unsendable:
                # A tokenizer's output keeps its library's own objects beside its items.
                if not (isinstance(value, Mapping) and name.startswith("_")):
                    raise
                nodes[name], self.memory[mark:] = None, []
        return nodes

    def _tensor(self, value: Tensor) -> tuple[Any, ...]:
        if value.is_nested:
            raise Unsendable("a nested tensor")
        if value.is_quantized or value.is_meta:
            raise Unsendable("a quantized tensor" if value.is_quantized else "a meta tensor")
        needs_grad, shape, value = value.requires_grad, list(value.shape), value.detach().cpu()
        if value.layout == torch.strided:
            order = [] if value.is_contiguous() else _outermost_first(value.stride())
            dense = value.permute(order) if order else value
            self.memory.append(_memory_of(dense.resolve_conj().resolve_neg().contiguous()))
            return "tensor", str(value.dtype), list(dense.shape), order, needs_grad
        if value.layout == torch.sparse_coo:
            value = value.coalesce()
            parts = [value.indices()]
        elif value.layout == torch.sparse_csr:
            parts = [value.crow_indices(), value.col_indices()]
        elif value.layout == torch.sparse_csc:
            parts = [value.ccol_indices(), value.row_indices()]
        else:
            raise Unsendable(f"a tensor in the layout {value.layout}")
        return "sparse", str(value.layout), self._items([*parts, value.values()]), shape

    def _array(self, value: np.ndarray[Any, Any]) -> tuple[Any, ...]:
        if value.dtype.kind in "OT":
            return "objects", value.dtype.kind, value.shape, self._items(value.flat)
        if value.dtype.hasobject or value.dtype.isbuiltin == 2:  # Defined by another library.
            raise Unsendable(f"an array of {value.dtype}")
        order = [] if value.flags.c_contiguous else _outermost_first(value.strides)
        dense = np.asarray(value.transpose(order) if order else value, order="C")
        self.memory.append(_memory_of(dense))
        return "array", self.node(dtype_to_descr(value.dtype)), dense.shape, order


@functools.cache
def _nameless_record(fields: tuple[str, ...]) -> type:
    return collections.namedtuple("Record", fields, rename=True)


class Loading:
    """Gives what was dumped, in memory of its own. The pieces may be cut anywhere."""

    def __init__(self, pieces: Iterable[memoryview], pinned: bool = False) -> None:
        self._pieces = (piece.cast("B") for piece in pieces if piece.nbytes)
        self._rest, self._pinned = memoryview(b""), pinned

    def next(self) -> Any:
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
            memory, self._rest = memory[count:], self._rest[count:]

    def _bytes(self, count: int) -> bytearray:
        self._fill(memoryview(found := bytearray(count)))
        return found

    def _pairs(self, pairs: list[Any]) -> list[tuple[Any, Any]]:
        return [(self._value(key), self._value(item)) for key, item in pairs]

    def _value(self, node: Any) -> Any:
        if type(node) is list:
            return node if _SCALARS.issuperset(map(type, node)) else list(map(self._value, node))
        if type(node) is not dict:
            return node
        ((form, parts),) = node.items()
        match [form, *parts]:
            case ["tensor", dtype, shape, order, needs_grad]:
                tensor = torch.empty(
                    shape, dtype=_DTYPES[dtype], device="cpu", pin_memory=self._pinned
                )
                self._fill(_memory_of(tensor))
                tensor = tensor.permute(np.argsort(order).tolist()) if order else tensor
                return tensor.requires_grad_() if needs_grad else tensor
            case ["dict", pairs]:
                return dict(self._pairs(pairs))
            case ["collection", name, items]:
                return _COLLECTIONS[name](self._value(items))
            case ["array", description, shape, order]:
                array = np.empty(shape, descr_to_dtype(self._value(description)))
                if array.dtype.hasobject:
                    raise ValueError("An array of objects cannot be filled with bytes.")
                self._fill(_memory_of(array))
                return array.transpose(np.argsort(order)) if order else array
            case ["objects", "O" | "T" as code, shape, items]:
                return np.fromiter(self._value(items), "O", len(items)).astype(code).reshape(shape)
            case ["scalar", array]:
                return self._value(array)[()]
            case ["bytes" | "bytearray", count]:
                return bytes(self._bytes(count)) if form == "bytes" else self._bytes(count)
            case ["text", name, text]:
                return {kind.__name__: parse for kind, parse in _AS_TEXT.items()}[name](text)
            case ["range" | "slice", bounds]:
                return (range if form == "range" else slice)(*self._value(bounds))
            case ["defaultdict", factory, pairs]:
                return collections.defaultdict(_FACTORIES.get(factory), self._pairs(pairs))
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
                    layout=_COMPRESSED[layout],
                    check_invariants=True,
                )
            case ["record", name, fields, items]:
                kind = classes.find(name) if name else _nameless_record(tuple(fields))
                return tuple.__new__(kind, self._value(items))
            case ["member", name, inner] if issubclass(kind := classes.find(name), enum.Enum):
                return kind(self._value(inner))
            case ["labelled", name, tensor, own] if _is_labelled_tensor(kind := classes.find(name)):
                return self._with(self._value(tensor).as_subclass(kind), own)
            case ["object", name, pairs, own] if _is_holder(kind := classes.find(name)):
                natives = (collections.OrderedDict, dict, types.SimpleNamespace, object)
                native: Any = next(base for base in natives if issubclass(kind, base))
                made = native.__new__(kind)
                for key, item in self._pairs(pairs):
                    native.__setitem__(made, key, item)
                return self._with(made, own)
        raise ValueError(f"No reader sends such a {form!r}.")

    def _with(self, made: Any, attributes: Mapping[str, Any]) -> Any:
        for name, node in attributes.items():
            object.__setattr__(made, name, self._value(node))
        return made
