"""Decides how each part of an output or a batch is joined from several passes, if it can be."""

import functools
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from oarlock import compat
from oarlock.errors import InputError


def is_per_sample(value: Any, samples: int, is_output: bool = False) -> bool:
    """Whether it is a list with an item for each sample, as of texts, and not a list of fields."""
    if type(value) not in (list, tuple) or len(value) != samples:
        return False
    tensors = [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor)]
    if is_output and any(tensor.is_floating_point() for tensor in tensors):
        return False  # Such lists travel as plain data, which has no gradient.
    return not tensors or any(tensor.ndim and len(tensor) != samples for tensor in tensors)


def flattened(value: Any, samples: int, is_output: bool) -> tuple[list[Any], Any]:
    is_leaf = functools.partial(is_per_sample, samples=samples, is_output=is_output)
    return compat.tree_flatten(value, is_leaf)


class LeafSpec(NamedTuple):
    """What the other ranks need to know of one leaf in one pass."""

    rows: str | None
    """Its type and shape, if it has a row for each sample."""
    value: str | None
    """If it is a single one."""
    shown: str

    @classmethod
    def of(cls, leaf: Any, samples: int) -> "LeafSpec":
        if isinstance(leaf, Tensor):
            has_rows = leaf.ndim > 0 and len(leaf) == samples
            rows = f"{leaf.dtype}{list(leaf.shape[1:])}" if has_rows else None
            value = repr(leaf.tolist()) if leaf.numel() == 1 else None
            return cls(rows, value, value or f"shape {list(leaf.shape)} for {samples} samples")
        if type(leaf) in (list, tuple):
            return cls("list", None, "a list")
        if isinstance(leaf, str | int | float | None):
            return cls(None, repr(leaf), repr(leaf))
        return cls(None, None, f"a {type(leaf).__name__}")


def has_rows(forms: list[LeafSpec]) -> bool:
    return forms[0].rows is not None and all(form.rows == forms[0].rows for form in forms)


def is_shared(forms: list[LeafSpec]) -> bool:
    return forms[0].value is not None and all(form.value == forms[0].value for form in forms)


def refusal(what: str, shown: list[str]) -> str:
    found = " in one pass and ".join(list(dict.fromkeys(shown))[:2])
    return (
        f"task: coupled samples are joined from several passes, but {what} has {found}. Only "
        "tensors with a row for each sample and otherwise one shape can be joined, and single "
        "values that are the same in all passes. Pad to a fixed length, or reduce it in forward."
    )


class _UsedAnyway(InputError, AttributeError):
    pass


class UnjoinableValue:
    """Stands for what could not be joined. That does no harm until the task uses it."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *_: Any) -> NoReturn:
        raise _UsedAnyway(self._message)

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = compat.tree_leaves((args, kwargs))
        raise _UsedAnyway(next(leaf for leaf in given if isinstance(leaf, cls))._message)

    __getattr__ = __getitem__ = __len__ = __neg__ = __float__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
