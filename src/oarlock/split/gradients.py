"""Gives the user's code the gradients of one process, wherever it looks at gradients.

Within a pass, a rank's gradient is only a share: the shares of the ranks that hold an element add
up to its gradient times the number of ranks. Backpropagation is linear, so it does not mind. A
hook, a custom backward pass or the caller of `torch.autograd.grad` may do anything, so for them the
shares are averaged first.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import interception, subclasses
from oarlock.distributed.collectives import all_reduce
from oarlock.patching import Patch, Patches, source_modules, with_imported_names
from oarlock.split.layouts import Axis, Layout
from oarlock.split.state import state
from oarlock.split.tensor import (
    SplitTensor,
    SplitWeight,
    all_whole,
    local_part,
    splits_of,
    whole,
    wrap,
)

Function = Callable[..., Any]

# The code in these packages knows that it works with shares.
_OWN_CODE = ("oarlock.", "torch._", "torch.distributed.")


class GradientPatches:
    """A context for a pass. `callers` are the model's modules and the task."""

    def __init__(self, callers: Iterable[object]) -> None:
        patches = [
            Patch(Tensor, "register_hook", _for_users(Tensor.register_hook, _register_hook)),
            Patch(torch.autograd, "grad", _for_users(torch.autograd.grad, _grad)),
        ]
        self._patches = Patches(with_imported_names(patches, source_modules(callers)))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies the patches for the length of a `with` block."""
        with self._patches, interception.wrap_custom_functions(_apply_function):
            yield


def _true_gradient(share: Tensor, splits: Layout, axes: Sequence[Axis]) -> Tensor:
    """Returns this rank's part of the gradient that one process would have."""
    for axis in axes:
        if all(split.axis != axis for split in splits):
            share = all_reduce(share, axis)
    return share / math.prod(axis.size for axis in axes)


def _average(axes: Sequence[Axis], share: Tensor | None) -> Tensor | None:
    return None if share is None else _true_gradient(share, (), axes)


@interception.run_uncompiled
def _apply_function(cls: type, apply: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an `autograd.Function`, which would lose the gradient of a split tensor."""
    if cls.__name__ == subclasses.SAVES_CHECKPOINT_INPUTS:
        return apply(*args, **kwargs)
    if cls.__name__ == subclasses.MARKS_FSDP_INPUTS:
        group, *inputs = args
        outputs = apply(group, *(local_part(x, splits_of(x)) for x in inputs))
        return tuple(map(wrap, outputs, map(splits_of, inputs)))
    if any(isinstance(arg, SplitTensor) for arg in (*args, *kwargs.values())):
        with state.replaced(operation=cls.__name__):
            args, kwargs = all_whole((args, kwargs))
    if not state.axes or subclasses.is_compiling() or cls.__module__.startswith(_OWN_CODE):
        return apply(*args, **kwargs)
    return apply_users_function(apply, *args, **kwargs)


def apply_users_function(apply: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a custom `autograd.Function` on whole tensors, and its backward on true gradients."""
    axes = state.axes
    args, kwargs = all_whole((args, kwargs))
    with state.without_axes():
        outputs = apply(*args, **kwargs)
    for output in outputs if isinstance(outputs, tuple) else (outputs,):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            output.register_hook(functools.partial(_average, axes))
    return outputs


def _for_users(original: Function, replacement: Function) -> Function:
    """Returns a stand-in that gives the user's calls to `replacement`, along with `original`."""
    # A `TorchFunctionMode` sends a call to the stand-in again, within the same backward pass.
    open_calls: list[int] = []

    @interception.run_uncompiled
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or subclasses.is_compiling() or not state.axes:
            return original(*args, **kwargs)
        backward_pass = subclasses.backward_pass_number()
        is_own = sys._getframe(1).f_globals.get("__name__", "").startswith(_OWN_CODE)
        is_repeated = backward_pass in open_calls
        open_calls.append(backward_pass)
        try:
            if is_own or is_repeated or interception.is_in_function_transform():
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)
        finally:
            open_calls.pop()

    stand_in.__name__ = original.__name__
    return stand_in


def _register_hook(original: Function, tensor: Tensor, hook: Function) -> Any:
    if tensor.is_leaf:
        return original(tensor, hook)
    axes = state.axes
    splits = splits_of(tensor)

    def call_with_whole(share: Tensor | None) -> Tensor | None:
        if share is None:
            return None
        gradient = whole(wrap(_true_gradient(share, splits, axes), splits))
        changed = hook(gradient)
        copies = math.prod(split.axis.size for split in splits)
        return local_part(gradient if changed is None else changed, splits) * copies

    return original(local_part(tensor, splits), call_with_whole)


def _grad(original: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    outputs, args, kwargs = all_whole((outputs, args, kwargs))
    shares = original(outputs, list(map(_in_graph, inputs)), *args, **kwargs)
    gradients = []
    for share, splits in zip(shares, map(splits_of, inputs), strict=True):
        if share is not None:
            share = whole(wrap(_true_gradient(compat.to_local(share), splits, state.axes), splits))
        gradients.append(share)
    return tuple(gradients)


def _in_graph(tensor: Any) -> Any:
    """Returns the tensor that autograd knows in place of a split one."""
    if isinstance(tensor, SplitWeight):
        return tensor.source()
    return tensor.local if isinstance(tensor, SplitTensor) else tensor
