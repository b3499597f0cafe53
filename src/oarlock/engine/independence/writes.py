"""Notices a write to a weight or a buffer just before it happens, however it is spelled.

A trial cannot copy a large model in case a forward pass changes it, as a momentum encoder's does.
Nor do version counters help, because a write through `.data` leaves them as they are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock import compat
from oarlock.compat import interception

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}


class WriteWatcher(TorchFunctionMode):
    """While it is active, calls `before_write` with each of the tensors that is written to."""

    def __init__(self, tensors: Iterable[Tensor], before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            self._by_storage[_storage_address(tensor)].append(tensor)
        self._by_storage.pop(0, None)

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            target = _written_argument(function, args, kwargs)
            if target is not None and not interception.is_in_function_transform():
                for written in compat.tree_leaves(target):
                    self._see(written)
        return function(*args, **kwargs)

    def _see(self, written: object) -> None:
        if isinstance(written, Tensor):
            for tensor in self._by_storage.get(_storage_address(written), ()):
                if _overlap(tensor, written):
                    self._before_write(tensor)


def _written_argument(function: Any, args: Any, kwargs: Any) -> Any:
    """Returns the tensor, or the list of them, that a call writes to, or None."""
    name = getattr(function, "__name__", "")
    if name == "__set__":
        return args[0] if function.__self__.__name__ == "data" else None
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_in_place or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return next(iter((*args, *kwargs.values())), None)
    if kwargs.get("max_norm") is not None and name.startswith("embedding"):
        return args[1]
    return kwargs.get("out")


def _storage_address(tensor: Tensor) -> int:
    """Returns where a tensor's storage begins, or 0 if it has no plain memory."""
    local = compat.local_tensor(tensor)
    is_plain = type(local) in (Tensor, nn.Parameter) and local.layout == torch.strided
    return local.untyped_storage().data_ptr() if is_plain else 0


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Tells apart tensors that lie side by side in one storage, as a recurrent layer's weights."""
    earlier, later = sorted(map(compat.local_tensor, (first, second)), key=Tensor.data_ptr)
    return not earlier.is_contiguous() or later.data_ptr() < earlier.data_ptr() + earlier.nbytes
