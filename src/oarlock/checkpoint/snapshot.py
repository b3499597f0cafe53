"""Nested state as JSON and tensors, so that nothing is ever pickled.

What a rank has to save.
"""

import base64
import collections
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock import compat
from oarlock.distributed.shards import LocalShard, local_shard
from oarlock.errors import InputError

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode_tree(value: Any, key: str, store: Callable[[str, Tensor], None]) -> Any:
    """What JSON has no form for becomes `{"$kind": ...}`. Tensors go to `store`, by their path."""

    def each(items: Any) -> list[Any]:
        return [encode_tree(item, f"{key}/{number}", store) for number, item in enumerate(items)]

    if isinstance(value, Tensor) and not value.is_sparse:
        store(key, value)
        return {"$tensor": key, "on_host": value.is_cpu}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        store(key, torch.from_numpy(np.array(value, order="C")))
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": key}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if all(type(name) is str and "/" not in name and name[:1] != "$" for name in value):
            return {name: encode_tree(item, f"{key}/{name}", store) for name, item in value.items()}
        return {"$dict": each(map(list, value.items()))}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, collections.deque):
        return {"$deque": each(value), "maxlen": value.maxlen}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {f"${name}": each(value)}
    raise InputError(
        f"{key} is a {type(value).__name__}, which cannot be saved without a pickle. A state_dict "
        "may hold dense tensors, arrays, numbers, text, bytes and containers of those."
    )


def decode_tree(tree: Any, load: Callable[[str], Tensor], device: torch.device) -> Any:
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
        case {"$deque": items, "maxlen": most}:
            return collections.deque(decode_tree(items, load, device), most)
        case dict():
            for name, kind in _COLLECTIONS.items():
                if f"${name}" in tree:
                    return kind(decode_tree(tree[f"${name}"], load, device))
            return {name: decode_tree(item, load, device) for name, item in tree.items()}
    return tree


@dataclass
class Snapshot:
    """It refers to live tensors. Nothing is copied until it is staged."""

    metadata: Mapping[str, object]
    shared: dict[str, LocalShard] = field(default_factory=dict)
    """Tensors of which all ranks that hold a piece hold the same. One of them writes it."""
    own: dict[str, Tensor] = field(default_factory=dict)
    """Whole tensors that may differ between ranks. Those that do are written for each."""
    trees: dict[str, Any] = field(default_factory=dict)

    def add_tensor(self, key: str, tensor: Tensor) -> None:
        if compat.local_tensor(tensor) is tensor:
            self.own[key] = tensor.detach()
        else:
            self.shared[key] = local_shard(tensor)

    def add_tree(self, key: str, state: Any) -> None:
        self.trees[key] = encode_tree(state, key, self.add_tensor)
