"""Encodes a value in the format that `oarlock.wire` describes."""

import collections
import dataclasses
import enum
import json
import types
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from numpy.lib.format import dtype_to_descr
from numpy.typing import NDArray
from torch import Tensor

from oarlock.errors import InputError, OarlockError
from oarlock.wire.classes import (
    COLLECTIONS,
    JSON_SCALARS,
    LENGTH_BYTES,
    TEXT_PARSERS,
    class_name,
    is_data_holder,
    is_labelled_tensor,
    is_plain_class,
    memory_of,
)

_Tagged = tuple[str, *tuple[object, ...]]
"""A tag, followed by the parts from which the decoder rebuilds the value."""


class UnsendableError(InputError):
    """A part of a value cannot be encoded.

    Attributes:
        what: Describes that part, as in "a meta tensor".
        path: Leads to that part from the whole value, as in `["images"][0]`.
    """

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what
        self.path = ""


def encode(
    value: object,
    name: str = "batch",
    between_ranks: bool = False,
    held: list[Any] | None = None,
    also_held: Callable[[object], bool] | None = None,
) -> list[memoryview]:
    """Returns a message as pieces to send one after another, which share the tensors' memory.

    Args:
        value: The value to send.
        name: What an error calls the value, if it cannot be sent.
        between_ranks: Whether the receiver is another rank. Ranks run the same program, so they may
            also send Oarlock's errors, and instances of the classes that `is_plain_class` accepts.
        held: If it is given, the value's tensors are appended to this list, and the message only
            refers to them.
        also_held: Picks further objects for `held`. Any part that cannot be sent then goes there
            too.
    """
    encoder = _WireEncoder(between_ranks, held, also_held)
    sender = "a rank" if between_ranks else "a reader"
    try:
        structure = json.dumps(encoder.to_json(value), separators=(",", ":")).encode()
    except UnsendableError as error:
        raise InputError(
            f"{name}{error.path} is {error.what}, which {sender} cannot send. Make it tensors, "
            "arrays, numbers or text, in mappings, lists, tuples or dataclasses."
        ) from None
    except RecursionError:
        raise InputError(f"{name} holds itself, so {sender} cannot send it.") from None
    header = len(structure).to_bytes(LENGTH_BYTES, "little") + structure
    return [memoryview(header), *encoder.buffers]


class _WireEncoder:
    """Converts a value to JSON data, and collects in `buffers` the memory that follows the JSON."""

    def __init__(
        self,
        between_ranks: bool,
        held: list[Any] | None,
        also_held: Callable[[object], bool] | None,
    ) -> None:
        self.buffers: list[memoryview] = []
        self._between_ranks = between_ranks
        self._held = held
        self._also_held = also_held
        self._held_index_by_id: dict[int, int] = {}

    def to_json(self, value: object) -> object:
        """Returns the JSON data for a value, and appends its memory to `buffers`."""
        if type(value) in JSON_SCALARS:
            return value
        if self._also_held is not None and self._also_held(value):
            return {"held": [self._hold(value)]}
        if type(value) is list:
            return self._items(value)
        try:
            tag, *parts = self._tagged(value)
        except UnsendableError:
            if self._also_held is None:
                raise
            return {"held": [self._hold(value)]}
        return {tag: parts}

    def _hold(self, value: object) -> int:
        """Leaves an object out of the message, and returns its index among those that are."""
        assert self._held is not None
        if id(value) not in self._held_index_by_id:
            self._held_index_by_id[id(value)] = len(self._held)
            self._held.append(value)
        return self._held_index_by_id[id(value)]

    def _child(self, path_format: str, key: object, value: object) -> object:
        """Encodes an item or an attribute, and adds its key to the path of any error."""
        try:
            return self.to_json(value)
        except UnsendableError as error:
            error.path = path_format.format(key) + error.path
            raise

    def _items(self, values: Iterable[object]) -> list[object]:
        items = list(values)
        if JSON_SCALARS.issuperset(map(type, items)):
            return items
        return [self._child("[{}]", index, item) for index, item in enumerate(items)]

    def _pairs(self, mapping: Mapping[object, object]) -> list[object]:
        return [
            [self.to_json(key), self._child("[{!r}]", key, item)] for key, item in mapping.items()
        ]

    def _tagged(self, value: Any) -> _Tagged:
        """Encodes a value that JSON has no form for. The decoder has a case for each tag."""
        cls = type(value)
        if self._held is not None and isinstance(value, Tensor):
            return "held", self._hold(value)
        if cls in (Tensor, torch.nn.Parameter) or (isinstance(value, Tensor) and value.is_nested):
            return self._tensor(value)
        if cls is dict or (isinstance(value, Mapping) and not isinstance(value, MutableMapping)):
            return "dict", self._pairs(value)
        if cls in COLLECTIONS.values():
            return "collection", cls.__name__, self._items(value)
        if cls in (np.ndarray, np.memmap):
            return self._array(value)
        if isinstance(value, np.generic):
            return "scalar", self.to_json(np.asarray(value))
        if cls in (bytes, bytearray):
            self.buffers.append(memoryview(value))
            return cls.__name__, len(value)
        if cls in TEXT_PARSERS:
            return "text", cls.__name__, str(value)
        if cls is torch.dtype:
            return "dtype", str(value)
        if cls in (range, slice):
            return cls.__name__, self._items([value.start, value.stop, value.step])
        if cls is collections.defaultdict:
            factory = getattr(value.default_factory, "__name__", None)
            return "defaultdict", factory, self._pairs(value)
        return self._instance(value)

    def _instance(self, value: object) -> _Tagged:
        """Encodes an instance of a class that the receiver has to find by its name."""
        cls = type(value)
        name = class_name(cls)
        if isinstance(value, tuple) and cls.__module__ == "torch.return_types":
            return "returned", cls.__name__, self._items(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "record", name, value._fields, self._items(value)
        if self._between_ranks and isinstance(value, OarlockError):
            return "error", name, str(value), self._attributes(value)
        is_object = is_data_holder(cls) or (self._between_ranks and is_plain_class(cls))
        if not (isinstance(value, enum.Enum) or is_object or is_labelled_tensor(cls)):
            raise UnsendableError(f"a {cls.__module__}.{cls.__qualname__}")
        if name is None:
            raise UnsendableError(
                f"a {cls.__qualname__}, whose class is not at the top of a module"
            )
        if isinstance(value, enum.Enum):
            return "member", name, self.to_json(value.value)
        if isinstance(value, Tensor):
            plain = self.to_json(value.as_subclass(Tensor))
            return "labelled", name, plain, self._attributes(value)
        pairs = self._pairs(value) if isinstance(value, dict) else []
        return "object", name, pairs, self._attributes(value)

    def _attributes(self, value: object) -> dict[str, object]:
        attributes: dict[str, object] = {}
        for name in _attribute_names(value):
            buffer_count = len(self.buffers)
            try:
                attributes[name] = self._child(".{}", name, getattr(value, name))
            except UnsendableError:
                # A tokenizer's output is a mapping that keeps its library's own objects in private
                # attributes. Those are sent as None.
                if not (isinstance(value, Mapping) and name.startswith("_")):
                    raise
                attributes[name] = None
                del self.buffers[buffer_count:]
        return attributes

    def _tensor(self, tensor: Tensor) -> _Tagged:
        if tensor.is_nested:
            raise UnsendableError("a nested tensor")
        if tensor.is_quantized:
            raise UnsendableError("a quantized tensor")
        if tensor.is_meta:
            raise UnsendableError("a meta tensor")
        requires_grad = tensor.requires_grad
        shape = list(tensor.shape)
        tensor = tensor.detach().cpu()
        if tensor.layout == torch.strided:
            order = [] if tensor.is_contiguous() else _memory_order(tensor.stride())
            dense = tensor.permute(order) if order else tensor
            self.buffers.append(memory_of(dense.resolve_conj().resolve_neg().contiguous()))
            return "tensor", str(tensor.dtype), list(dense.shape), order, requires_grad
        if tensor.layout == torch.sparse_coo:
            tensor = tensor.coalesce()
            indices = [tensor.indices()]
        elif tensor.layout == torch.sparse_csr:
            indices = [tensor.crow_indices(), tensor.col_indices()]
        elif tensor.layout == torch.sparse_csc:
            indices = [tensor.ccol_indices(), tensor.row_indices()]
        else:
            raise UnsendableError(f"a tensor in the layout {tensor.layout}")
        return "sparse", str(tensor.layout), self._items([*indices, tensor.values()]), shape

    def _array(self, array: NDArray[Any]) -> _Tagged:
        if array.dtype.kind in "OT":  # Objects and variable-length strings go item by item.
            return "objects", array.dtype.kind, array.shape, self._items(array.flat)
        is_from_another_library = array.dtype.isbuiltin == 2
        if array.dtype.hasobject or is_from_another_library:
            raise UnsendableError(f"an array of {array.dtype}")
        order = [] if array.flags.c_contiguous else _memory_order(array.strides)
        dense = np.asarray(array.transpose(order) if order else array, order="C")
        self.buffers.append(memory_of(dense))
        return "array", self.to_json(dtype_to_descr(array.dtype)), dense.shape, order


def _attribute_names(value: object) -> list[str]:
    """Returns the names of the dataclass fields, `__dict__` entries and slots that are set."""
    names = []
    if dataclasses.is_dataclass(value):
        names += [field.name for field in dataclasses.fields(value)]
    names += getattr(value, "__dict__", ())
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if type(member) is types.MemberDescriptorType and not name.startswith("__"):
                names.append(name)
    return [name for name in dict.fromkeys(names) if hasattr(value, name)]


def _memory_order(strides: Iterable[int]) -> list[int]:
    """Returns the axes from the outermost in memory to the innermost, or `[]` if a stride is 0.

    The receiver restores that order, such as channels-last, because PyTorch chooses kernels by a
    tensor's memory layout, and different kernels round differently.
    """
    steps = [abs(stride) for stride in strides]
    if not all(steps):
        return []
    return sorted(range(len(steps)), key=lambda axis: -steps[axis])
