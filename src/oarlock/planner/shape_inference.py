"""Works out the shapes of an operator's results without running it, once for each kind of call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import tracing

PLAIN = {Tensor, nn.Parameter}
_LISTS = {list, tuple}


class Form(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    offset: int = 0
    within: int | None = None
    """The number of the input whose memory it shares."""
    is_input: bool = False


class Outcome(NamedTuple):
    results: list[Any]
    """With a `Form` for each tensor."""
    structure: Any
    """None for a single tensor."""
    flops: float

    def filled(self, make: Callable[[Form], Tensor]) -> Any:
        made = [make(form) if type(form) is Form else form for form in self.results]
        return made[0] if self.structure is None else compat.tree_unflatten(made, self.structure)


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in _LISTS:
            found += tensors_in(value)
        elif type(value) in PLAIN:
            found.append(value)
    return found


def mapped(change: Any, value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return [mapped(change, item) for item in value] if isinstance(value, list | tuple) else value


def _key(values: Any) -> tuple[Any, ...]:
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if (kind := type(value)) in PLAIN
        else _key(value)
        if kind in _LISTS
        else (kind, None if kind is torch.Generator else value)
        for value in values
    )


class Operator:
    """What is worked out once for each of PyTorch's."""

    def __init__(self, call: Any) -> None:
        self.call = call
        self.name = (name := tracing.name_of(call))
        self.namespace = name.partition("::")[0]
        self._written = tracing.written_places(call)
        self.returns_nothing = tracing.returns_nothing(call)
        in_place = torch.Tag.inplace_view in call.tags and "resize" not in name
        self.only_relabels = call.is_view or in_place or self.namespace in ("profiler", "prim")
        """It reads and writes no values, and takes no memory."""
        self.is_blind = name.endswith("_like") or name.startswith("aten::new_")
        """It looks only at its input's shape."""
        self._outcomes: dict[Any, Outcome | Exception] = {}

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in(args[n] if n < len(args) else kwargs.get(key) for n, key in self._written)

    def outcome(self, args: Any, kwargs: dict[str, Any]) -> Outcome | Exception:
        """An exception where shapes depend on values, or where the call is wrong."""
        key = _key(args), _key(kwargs.items())
        if (found := self._outcomes.get(key)) is None:
            try:
                found = _on_meta(self.call, args, kwargs)
            except Exception as error:
                found = error.with_traceback(None)
                error.__context__ = error.__cause__ = None  # Their frames would keep tensors alive.
            self._outcomes[key] = found
        return found


operator_for = functools.cache(Operator)


def _on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Outcome:
    def outline(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args = mapped(outline, args)
    kwargs = {n: mapped(outline, v) for n, v in kwargs.items()}
    inputs = tensors_in([args, *kwargs.values()])
    kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
    kwargs |= {name: None for name in ("generator", "pin_memory") if name in kwargs}
    result = tracing.call_on_meta(operator, args, kwargs)

    def form(x: Tensor) -> Form:
        storage = x.untyped_storage()
        within = next((n for n, i in enumerate(inputs) if i.untyped_storage() is storage), None)
        is_input = within is not None and x is inputs[within]
        offset = int(x.storage_offset())
        return Form(x.shape, x.stride(), x.dtype, storage.nbytes(), offset, within, is_input)

    leaves, structure = compat.tree_flatten(result)
    results = [form(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    flops = tracing.flops_of(operator, args, kwargs, result)
    return Outcome(results, None if isinstance(result, Tensor) else structure, flops)
