"""The state that one rank has to save, and the encoding of nested state without pickles.

A `Snapshot` holds tensors and trees. A tree is nested state, such as a `state_dict`, that is
encoded as JSON in which each tensor is replaced by the key under which it is stored.

`oarlock.wire` also encodes values without pickles, but cannot serve here. It stores the names of
the user's classes, whereas a tree has to stay readable after the user's code has changed. It also
puts whole tensors in the message, whereas a tree's tensors may be sharded.
"""

import base64
import collections
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import compat
from oarlock.distributed.shards import LocalShard, local_shard
from oarlock.errors import InputError

_COLLECTION_TYPES: dict[str, type[Any]] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
# NumPy's codes for booleans, signed and unsigned integers, floats and complex numbers.
_NUMERIC_KINDS = "biufc"


@dataclass
class Snapshot:
    """Everything that one rank contributes to a checkpoint.

    It refers to the run's live tensors. Nothing is copied until `staging` takes it.

    Attributes:
        metadata: JSON data about the run. Only rank 0's metadata is stored. It is a `RunMetadata`
            for a run's checkpoint, and has at least the `step` for a temporary checkpoint.
        shared: This rank's shards of tensors that are sharded or replicated, such as parameters.
            All ranks that hold the same shard have the same values in it, so only one of them
            writes it.
        own: Unsharded tensors whose values may differ between ranks, such as batch norm statistics.
            A tensor that does differ is stored under `manifest.per_rank_key` too.
        trees: Nested state, as `encode_tree` returns it. It too may differ between ranks.
    """

    metadata: Mapping[str, object]
    shared: dict[str, LocalShard] = field(default_factory=dict)
    own: dict[str, Tensor] = field(default_factory=dict)
    trees: dict[str, object] = field(default_factory=dict)

    def add_tensor(self, key: str, tensor: Tensor) -> None:
        """Adds a plain tensor to `own`, or this rank's part of a DTensor to `shared`."""
        if compat.local_tensor(tensor) is tensor:
            self.own[key] = tensor.detach()
        else:
            self.shared[key] = local_shard(tensor)

    def add_tree(self, key: str, state: object) -> None:
        """Adds nested state, such as a `state_dict`, and all the tensors in it."""
        self.trees[key] = encode_tree(state, key, self.add_tensor)


def encode_tree(value: object, key: str, store: Callable[[str, Tensor], None]) -> Any:
    """Returns nested state as JSON values, and hands the tensors and arrays in it to `store`.

    A value that JSON cannot express becomes a dictionary with a key that starts with `$`. With the
    key `"task"`, the state `{"range": (0, 1), "mean": tensor}` becomes:

        {"range": {"$tuple": [0, 1]}, "mean": {"$tensor": "task/mean", "on_host": True}}

    Args:
        value: The state. An `InputError` is raised if any of it could be saved only as a pickle.
        key: The path of the state. Each item's path adds its name or its index.
        store: Receives the path of each tensor, and the tensor.
    """

    def encode_items(items: Iterable[object]) -> list[object]:
        return [encode_tree(item, f"{key}/{index}", store) for index, item in enumerate(items)]

    if isinstance(value, Tensor) and not value.is_sparse:
        store(key, value)
        return {"$tensor": key, "on_host": value.is_cpu}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC_KINDS:
        store(key, torch.from_numpy(np.array(value, order="C")))
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: key}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if all(map(_is_plain_name, value)):
            return {name: encode_tree(item, f"{key}/{name}", store) for name, item in value.items()}
        return {"$dict": encode_items(map(list, value.items()))}
    if isinstance(value, list):
        return encode_items(value)
    if isinstance(value, collections.deque):
        return {"$deque": encode_items(value), "maxlen": value.maxlen}
    for tag, collection_type in _COLLECTION_TYPES.items():
        if isinstance(value, collection_type):
            return {tag: encode_items(value)}
    raise InputError(
        f"{key} is a {type(value).__name__}, which cannot be saved without a pickle. A state_dict "
        "may hold dense tensors, arrays, numbers, text, bytes and containers of those."
    )


def _is_plain_name(name: object) -> bool:
    """Returns whether a mapping's key is text that cannot be mistaken for a path or a `$` tag."""
    return type(name) is str and "/" not in name and not name.startswith("$")


def decode_tree(tree: object, load: Callable[[str], Tensor], device: torch.device) -> Any:
    """Returns the state that `encode_tree` has encoded.

    Args:
        tree: The JSON values.
        load: Returns the tensor that was stored under a path.
        device: Where to put the tensors that were not on the CPU when they were saved.
    """
    if isinstance(tree, list):
        return [decode_tree(item, load, device) for item in tree]
    match tree:
        case {"$tensor": key, "on_host": on_host}:
            return load(key) if on_host else load(key).to(device)
        case {"$array": key}:
            return load(key).numpy()
        case {"$scalar": key}:
            return load(key).numpy()[()]
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$dict": pairs}:
            return dict(decode_tree(pairs, load, device))
        case {"$deque": items, "maxlen": maxlen}:
            return collections.deque(decode_tree(items, load, device), maxlen)
        case dict():
            for tag, collection_type in _COLLECTION_TYPES.items():
                if tag in tree:
                    return collection_type(decode_tree(tree[tag], load, device))
            return {name: decode_tree(item, load, device) for name, item in tree.items()}
    return tree
