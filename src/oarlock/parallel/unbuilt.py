"""Stands for the weight of a table that is too large to build whole, and refuses to be written."""

from typing import Any

from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import InputError

_HARMLESS = ("requires_grad_", "share_memory_")


def _refusal() -> InputError:
    return InputError(
        "the constructor writes to a table which is too large to be built whole, or is under "
        "meta_device. "
        "Give the table an init_std, or load it with init_from."
    )


class Unbuilt(nn.Parameter):
    """A meta tensor that does not say so, because some of `nn.init` would pass over it."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        if function == Tensor.is_meta.__get__:  # type: ignore[attr-defined]
            return False
        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
        is_written = is_in_place or name == "__setitem__" or "out" in kwargs
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            is_written = args[1].device.type != "meta"
        if is_written and isinstance(target, cls):
            raise _refusal()
        result = nn.Parameter.__torch_function__(function, types, args, kwargs)
        if (
            type(result) is Tensor
            and result.is_meta
            and (name in ("__get__", "detach") or compat.is_view(result))
        ):
            result.__class__ = cls
        return result
