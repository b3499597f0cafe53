"""Context parallelism (`mesh.context`): each rank runs the model on a part of every sequence.

Every context rank gets the whole batch, and computes masks and positions as one process would. The
hidden states are split where they enter a block. From there on they stay split, through the other
blocks, the output layer and the loss.
"""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import InputError, suggest
from oarlock.parallel import library_experts
from oarlock.patching import patch
from oarlock.split import layouts
from oarlock.split.layouts import Split
from oarlock.split.local import split_tokens
from oarlock.split.state import NO_CONTEXT_AXIS, state
from oarlock.split.tensor import local_part, splits_of, whole, wrap


class TokenEntry(NamedTuple):
    """The argument of a module that has hidden states, and the dimension of their tokens.

    Attributes:
        position: The argument's index, if it may be passed by position.
        name: Its name, if it may be passed as a keyword.
        length: The number of tokens that the trial had there.
    """

    position: int | None
    name: str | None
    ndim: int
    dim: int
    length: int = 0


def find_entry(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], samples: int
) -> TokenEntry | None:
    """Finds the hidden states in a call on this many samples, if it has any.

    They are the first tensor of floats with three dimensions or more. Their tokens are the longest
    dimension apart from the samples and the last one.
    """
    names = list(inspect.signature(module.forward).parameters)
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in given:
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim >= 3:
            dims = list(range(value.ndim - 1))
            dims.remove(next((dim for dim in dims if value.shape[dim] == samples), 0))
            dim = max(dims, key=value.size)
            shape = value.ndim, dim, value.shape[dim]
            if isinstance(key, int):
                return TokenEntry(key, names[key] if key < len(names) else None, *shape)
            return TokenEntry(names.index(key) if key in names else None, key, *shape)
    return None


class SplitTokens:
    """The hooks that split a module's hidden states. A copy of the model gets idle ones."""

    def __init__(self, entry: TokenEntry | None) -> None:
        self._entry = entry
        # The caller's tensor, its split copy and that one's version, while the module runs.
        self._copy: tuple[Tensor, Tensor, int] | None = None

    def before(self, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        entry = self._entry
        if entry is None or state.context.size == 1:
            return None
        is_positional = entry.position is not None and entry.position < len(args)
        given = args[entry.position] if is_positional else kwargs.get(entry.name)
        split = given
        if isinstance(given, Tensor) and given.ndim == entry.ndim:
            split = split_tokens(given, entry.dim)
        if not torch.compiler.is_compiling():
            self._copy = None if split is given else (given, split, compat.version_of(split))
        if split is given:
            return None
        if is_positional:
            return tuple(split if i == entry.position else x for i, x in enumerate(args)), kwargs
        return args, {**kwargs, entry.name: split}

    def after(self, *_: object) -> None:
        """Gives the caller what the module has written to its input."""
        if torch.compiler.is_compiling() or self._copy is None:
            return
        given, split, version = self._copy
        self._copy = None
        if compat.version_of(split) != version:
            given.copy_(split)

    def __reduce__(self) -> tuple[object, ...]:
        return SplitTokens, (None,)


@contextlib.contextmanager
def splitting_tokens(modules: Mapping[nn.Module, TokenEntry]) -> Iterator[None]:
    """Has these modules split their hidden states, whenever the context axis is active."""
    with contextlib.ExitStack() as undo:
        for module, entry in modules.items():
            hooks = SplitTokens(entry)
            undo.enter_context(module.register_forward_pre_hook(hooks.before, with_kwargs=True))
            undo.enter_context(module.register_forward_hook(hooks.after))
        yield


class _ExpertsOnOwnTokens:
    """Stands in for the `forward` of the experts of `transformers`, which treat each token alone.

    They sort their tokens, so they would otherwise be computed whole.
    """

    def __init__(self, module: nn.Module, divides_among_tensor_ranks: bool) -> None:
        self._module = module
        self._forward = module.forward
        self._divides_among_tensor_ranks = divides_among_tensor_ranks

    @compat.disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens, *routing = library_experts.routed_arguments(self._module, args, kwargs)
        splits = tuple(s for s in splits_of(tokens) if (s.axis, s.dim) == (state.context, 0))
        of_context = splits
        if self._divides_among_tensor_ranks and state.tensor.size > 1:
            outer = splits[0].owners if splits else bytes(len(tokens))
            splits = (Split(state.tensor, 0, layouts.within(outer, state.tensor.size)), *splits)
        if not layouts.is_shared_by_all(splits):
            splits = of_context
        with state.replaced(context=NO_CONTEXT_AXIS):
            output = whole(self._forward(*(local_part(x, splits) for x in (tokens, *routing))))
        return wrap(local_part(wrap(output, splits), of_context), of_context)


@contextlib.contextmanager
def experts_on_own_tokens(model: nn.Module, are_spread: bool) -> Iterator[None]:
    """Has the experts of `transformers` take only this rank's tokens.

    If they `are_spread` over the expert axis, the tensor ranks divide up the tokens too.
    """
    with contextlib.ExitStack() as undo:
        for module in filter(library_experts.is_library_experts, model.modules()):
            undo.enter_context(patch(module, forward=_ExpertsOnOwnTokens(module, are_spread)))
        yield


def check_sequence_fields(batch: Any, names: Sequence[str]) -> None:
    """Raises unless the batch has each field of `plan.sequence_fields`, with a length."""
    keys = _field_keys(batch)
    for name in () if isinstance(batch, Tensor) else names:
        if name not in keys:
            raise InputError(
                f"plan.sequence_fields: the batch has no '{name}'. {suggest(name, keys)}"
            )
        if getattr(batch[keys[name]], "ndim", 0) < 2:
            raise InputError(
                f"plan.sequence_fields: '{name}' is not shaped [samples, length, ...]."
            )


def split_fields(batch: Any, names: Sequence[str]) -> Any:
    """Splits the fields in `plan.sequence_fields`, or a batch that is a single tensor."""

    def split(field: Any) -> Any:
        return split_tokens(field, 1) if isinstance(field, Tensor) and field.ndim > 1 else field

    if not names or state.context.size == 1:
        return batch
    keys = _field_keys(batch)
    if not keys:
        return split(batch)
    result = dict(batch) if isinstance(batch, Mapping) else list(batch)
    for name in names:
        if name in keys:
            result[keys[name]] = split(batch[keys[name]])
    is_named_tuple = hasattr(batch, "_make")
    return batch._make(result) if is_named_tuple else result


def _field_keys(batch: object) -> dict[str, Any]:
    """Returns the key or index of each field of a batch, under the name that a plan gives it."""
    if isinstance(batch, Mapping):
        return {str(key): key for key in batch}
    if isinstance(batch, tuple | list):
        return {str(index): index for index in range(len(batch))}
    return {}
