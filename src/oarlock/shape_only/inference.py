"""Works out the shapes of an operator's results, by running it on the meta device.

Many of PyTorch's shape rules are written in Python, and are slow. A model makes the same calls in
every layer and every pass, so the answer for each combination of input shapes is cached.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import tracing
from oarlock.compat.flops import operator_flops

# The tensor classes that have memory of their own, unlike a wrapper such as `DTensor`.
PLAIN_TENSOR_TYPES = {Tensor, nn.Parameter}
_SEQUENCE_TYPES = {list, tuple}


class TensorSpec(NamedTuple):
    """Everything about a tensor except its values."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    """The size of its whole storage."""
    offset: int = 0
    aliased_input: int | None = None
    """The index, among the operator's tensor inputs, of the one whose storage it shares."""
    is_input: bool = False
    """Whether it is that input itself, as the result of an in-place operator is."""


class InferredResult(NamedTuple):
    """What one call of an operator returns, and the FLOPs that it takes."""

    leaves: list[Any]
    """The flattened results, with a `TensorSpec` in place of each tensor."""
    structure: Any
    """The pytree structure of the results, or None if they are a single tensor."""
    flops: float

    @property
    def specs(self) -> list[TensorSpec]:
        """The specs of the tensors among the results."""
        return [leaf for leaf in self.leaves if type(leaf) is TensorSpec]

    def build(self, make_tensor: Callable[[TensorSpec], Tensor]) -> Any:
        """Returns the operator's result, with `make_tensor(spec)` for each tensor."""
        leaves = [make_tensor(leaf) if type(leaf) is TensorSpec else leaf for leaf in self.leaves]
        if self.structure is None:
            return leaves[0]
        return compat.tree_unflatten(leaves, self.structure)


class OperatorInfo:
    """What is known about one of PyTorch's operator overloads. Get one from `operator_info`.

    Attributes:
        call: The overload itself.
        name: Its name, such as `aten::mm`.
        is_metadata_only: Whether it reads and writes no values and takes no memory, as a view does.
        ignores_values: Whether it looks only at its input's shape, as `zeros_like` does.
    """

    def __init__(self, call: Any) -> None:
        name = tracing.operator_name(call)
        self.call = call
        self.name = name
        self.namespace = name.partition("::")[0]
        self.returns_nothing = tracing.returns_nothing(call)
        is_in_place_view = torch.Tag.inplace_view in call.tags and "resize" not in name
        self.is_metadata_only = (
            call.is_view or is_in_place_view or self.namespace in ("profiler", "prim")
        )
        self.ignores_values = name.endswith("_like") or name.startswith("aten::new_")
        self._mutated_positions = tracing.mutated_positions(call)
        self._results: dict[Hashable, InferredResult | Exception] = {}

    def mutated_tensors(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        """Returns the tensors among the arguments that the operator writes to."""
        return tensors_in(
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in self._mutated_positions
        )

    def infer(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> InferredResult | Exception:
        """Returns the shapes of a call's results, or else the error that working them out gave.

        There is an error where the shapes depend on values, and where the call is wrong.
        """
        key = (_cache_key(args), _cache_key(kwargs.items()))
        result = self._results.get(key)
        if result is None:
            try:
                result = _infer_on_meta(self.call, args, kwargs)
            except Exception as error:
                # The frames in the tracebacks would keep tensors alive.
                result = error.with_traceback(None)
                error.__context__ = None
                error.__cause__ = None
            self._results[key] = result
        return result


operator_info = functools.cache(OperatorInfo)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the plain tensors among an operator's arguments, looking into lists and tuples."""
    tensors = []
    for value in values:
        if type(value) in _SEQUENCE_TYPES:
            tensors += tensors_in(value)
        elif type(value) in PLAIN_TENSOR_TYPES:
            tensors.append(value)
    return tensors


def map_arguments(
    function: Callable[[Tensor], Tensor], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[object], dict[str, object]]:
    """Returns an operator's arguments with `function` applied to each tensor in them."""
    new_args = [_map_value(function, value) for value in args]
    new_kwargs = {name: _map_value(function, value) for name, value in kwargs.items()}
    return new_args, new_kwargs


def _map_value(function: Callable[[Tensor], Tensor], value: object) -> object:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [_map_value(function, item) for item in value]
    return value


def _cache_key(values: Iterable[Any]) -> tuple[object, ...]:
    """Returns a key that is equal for any two lists of arguments that give the same shapes."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSOR_TYPES:
            parts.append((value.shape, value.stride(), value.dtype))
        elif kind in _SEQUENCE_TYPES:
            parts.append(_cache_key(value))
        elif kind is torch.Generator:
            parts.append((kind, None))
        else:
            parts.append((kind, value))  # With its type, because 1, 1.0 and True are equal.
    return tuple(parts)


def _to_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _infer_on_meta(
    operator: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> InferredResult:
    meta_args, meta_kwargs = map_arguments(_to_meta, args, kwargs)
    inputs = tensors_in([meta_args, *meta_kwargs.values()])
    if "device" in meta_kwargs:
        meta_kwargs["device"] = torch.device("meta")
    for name in ("generator", "pin_memory"):
        if name in meta_kwargs:
            meta_kwargs[name] = None
    result = tracing.call_on_meta(operator, meta_args, meta_kwargs)
    leaves, structure = compat.tree_flatten(result)
    return InferredResult(
        [_spec_of(leaf, inputs) if isinstance(leaf, Tensor) else leaf for leaf in leaves],
        None if isinstance(result, Tensor) else structure,
        operator_flops(operator, meta_args, meta_kwargs, result),
    )


def _spec_of(result: Tensor, inputs: list[Tensor]) -> TensorSpec:
    storage = result.untyped_storage()
    aliases = (index for index, tensor in enumerate(inputs) if tensor.untyped_storage() is storage)
    aliased_input = next(aliases, None)
    return TensorSpec(
        result.shape,
        result.stride(),
        result.dtype,
        storage.nbytes(),
        int(result.storage_offset()),
        aliased_input,
        is_input=aliased_input is not None and result is inputs[aliased_input],
    )
