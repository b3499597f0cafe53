"""Decodes the messages that `wire.encoder` makes."""

import collections
import enum
import functools
import json
import types
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.wire.classes import (
    COLLECTIONS,
    COMPRESSED_LAYOUTS,
    DEFAULT_FACTORIES,
    DTYPES,
    JSON_SCALARS,
    LENGTH_BYTES,
    TEXT_PARSERS,
    find_class,
    is_data_holder,
    is_labelled_tensor,
    is_plain_class,
    memory_of,
)

Instance = TypeVar("Instance")

_TEXT_PARSERS_BY_NAME = {cls.__name__: parse for cls, parse in TEXT_PARSERS.items()}
_MIN_BYTES_TO_RELEASE_GIL = 1 << 16


class WireDecoder:
    """Decodes a stream of messages, into values that share no memory with the stream.

    Args:
        pieces: The bytes of the stream, which may be cut anywhere.
        pinned: Whether to put tensors in pinned memory.
        between_ranks: Whether the sender is another rank, and so may send instances of the classes
            that `is_plain_class` accepts.
        held: The tensors that the sender kept out of the message.
    """

    def __init__(
        self,
        pieces: Iterable[memoryview],
        pinned: bool = False,
        between_ranks: bool = False,
        held: list[Tensor] | None = None,
    ) -> None:
        self._pieces = (piece.cast("B") for piece in pieces if piece.nbytes)
        self._unread = memoryview(b"")
        self._pinned = pinned
        self._between_ranks = between_ranks
        self._held = held or []

    def decode_next(self) -> Any:
        """Reads the next message from the stream, and returns its value."""
        length = int.from_bytes(self._read_bytes(LENGTH_BYTES), "little")
        return self._from_json(json.loads(self._read_bytes(length)))

    def _read_into(self, target: memoryview) -> None:
        """Fills the target with the next bytes of the stream."""
        while target.nbytes:
            if not self._unread.nbytes:
                self._unread = next(self._pieces)
            count = min(target.nbytes, self._unread.nbytes)
            if count < _MIN_BYTES_TO_RELEASE_GIL:
                target[:count] = self._unread[:count]
            else:  # NumPy releases the GIL, which lets the training thread run meanwhile.
                np.copyto(np.asarray(target[:count]), np.asarray(self._unread[:count]))
            target = target[count:]
            self._unread = self._unread[count:]

    def _read_bytes(self, count: int) -> bytearray:
        content = bytearray(count)
        self._read_into(memoryview(content))
        return content

    def _from_json(self, node: Any) -> Any:
        """Rebuilds a value from its JSON data, and reads any memory that it has from the stream."""
        if type(node) is list:
            if JSON_SCALARS.issuperset(map(type, node)):
                return node
            return list(map(self._from_json, node))
        if type(node) is not dict:
            return node
        ((tag, parts),) = node.items()
        tagged = [tag, *parts]
        match tagged:
            case ["tensor", dtype, shape, order, requires_grad]:
                tensor = torch.empty(
                    shape, dtype=DTYPES[dtype], device="cpu", pin_memory=self._pinned
                )
                self._read_into(memory_of(tensor))
                if order:
                    tensor = tensor.permute(np.argsort(order).tolist())
                return tensor.requires_grad_() if requires_grad else tensor
            case ["held", index]:
                return self._held[index]
            case ["dtype", name]:
                return DTYPES[name]
            case ["dict", pairs]:
                return dict(self._pairs(pairs))
            case ["collection", name, items]:
                return COLLECTIONS[name](self._from_json(items))
            case ["array", description, shape, order]:
                array = np.empty(shape, descr_to_dtype(self._from_json(description)))
                if array.dtype.hasobject:
                    raise ValueError("An array of objects cannot be filled with bytes.")
                self._read_into(memory_of(array))
                return array.transpose(np.argsort(order)) if order else array
            case ["objects", "O" | "T" as dtype, shape, items]:
                flat = np.fromiter(self._from_json(items), "O", len(items))
                return flat.astype(dtype).reshape(shape)
            case ["scalar", array]:
                return self._from_json(array)[()]
            case ["bytes", count]:
                return bytes(self._read_bytes(count))
            case ["bytearray", count]:
                return self._read_bytes(count)
            case ["text", name, text]:
                return _TEXT_PARSERS_BY_NAME[name](text)
            case ["range", bounds]:
                return range(*self._from_json(bounds))
            case ["slice", bounds]:
                return slice(*self._from_json(bounds))
            case ["defaultdict", factory, pairs]:
                return collections.defaultdict(DEFAULT_FACTORIES.get(factory), self._pairs(pairs))
            case ["sparse", "torch.sparse_coo", tensors, shape]:
                indices, values = self._from_json(tensors)
                return torch.sparse_coo_tensor(
                    indices, values, shape, check_invariants=True, is_coalesced=True
                )
            case ["sparse", layout, tensors, shape]:
                starts, indices, values = self._from_json(tensors)
                return torch.sparse_compressed_tensor(
                    starts,
                    indices,
                    values,
                    shape,
                    layout=COMPRESSED_LAYOUTS[layout],
                    check_invariants=True,
                )
        return self._instance(tagged)

    def _instance(self, tagged: list[Any]) -> object:
        """Rebuilds an instance of a named class, without calling its constructor.

        The name comes from another process, so the class has to be of the kind that the tag says.
        """
        match tagged:
            case ["record", name, fields, items]:
                cls = find_class(name) if name else _anonymous_namedtuple(tuple(fields))
                return tuple.__new__(cls, self._from_json(items))
            case ["returned", name, items]:
                cls = getattr(torch.return_types, name, object)
                if isinstance(cls, type) and issubclass(cls, tuple):
                    return cls(self._from_json(items))
            case ["error", name, message, attributes]:
                cls = find_class(name)
                if issubclass(cls, OarlockError):
                    return self._set_attributes(Exception.__new__(cls, message), attributes)
            case ["member", name, value]:
                cls = find_class(name)
                if issubclass(cls, enum.Enum):
                    return cls(self._from_json(value))
            case ["labelled", name, tensor, attributes]:
                cls = find_class(name)
                if is_labelled_tensor(cls):
                    labelled = self._from_json(tensor).as_subclass(cls)
                    return self._set_attributes(labelled, attributes)
            case ["object", name, pairs, attributes]:
                cls = find_class(name)
                if is_data_holder(cls) or (self._between_ranks and is_plain_class(cls)):
                    builtins = (collections.OrderedDict, dict, types.SimpleNamespace, object)
                    builtin: Any = next(base for base in builtins if issubclass(cls, base))
                    instance = builtin.__new__(cls)
                    for key, item in self._pairs(pairs):
                        builtin.__setitem__(instance, key, item)
                    return self._set_attributes(instance, attributes)
        raise ValueError(f"Oarlock sends no such {tagged[0]!r}.")

    def _pairs(self, pairs: list[list[object]]) -> list[tuple[Any, Any]]:
        return [(self._from_json(key), self._from_json(item)) for key, item in pairs]

    def _set_attributes(self, instance: Instance, attributes: Mapping[str, object]) -> Instance:
        """Sets the attributes and returns the instance. This works on a frozen dataclass too."""
        for name, node in attributes.items():
            object.__setattr__(instance, name, self._from_json(node))
        return instance


@functools.cache
def _anonymous_namedtuple(fields: tuple[str, ...]) -> type:
    """Returns a stand-in for a named tuple whose class the sender could not name."""
    return collections.namedtuple("Record", fields, rename=True)
