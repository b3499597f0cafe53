"""Gives the user's code the gradients of one process, wherever it looks at gradients.

Within a pass, a rank's gradient is only a share: the shares of the ranks that hold an element add
up to its gradient times the number of ranks. Backpropagation is linear, so it does not mind. A
hook, a custom backward pass or the caller of `backward` or `torch.autograd.grad` may do
anything, so for them the shares are averaged first.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from oarlock import compat
from oarlock.compat import interception, subclasses
from oarlock.distributed.collectives import all_reduce
from oarlock.patching import Patch, Patches, source_modules, with_imported_names
from oarlock.split.dispatch import compute_whole
from oarlock.split.layouts import Axis, Layout
from oarlock.split.state import state
from oarlock.split.tensor import (
    SplitTensor,
    SplitWeight,
    all_whole,
    local_part,
    noted_splits,
    splits_of,
    weight_behind,
    whole,
    wrap,
)

Function = Callable[..., Any]

# The code in these packages knows that it works with shares.
_OWN_CODE = ("oarlock.", "torch._", "torch.distributed.")


class GradientPatches:
    """A context for a pass. `callers` are the model's modules and the task."""

    def __init__(self, callers: Iterable[object]) -> None:
        stand_ins: list[tuple[object, str, Function]] = [
            (Tensor, "register_hook", _register_hook),
            (Tensor, "retain_grad", _retain_grad),
            (Tensor, "backward", _tensor_backward),
            (torch.autograd, "backward", _backward),
            (torch.autograd, "grad", _grad),
        ]
        patches = [
            Patch(owner, name, _for_users(getattr(owner, name), replacement))
            for owner, name, replacement in stand_ins
        ]
        for cls in subclasses.SCRIPTED_CALLABLES:
            patches.append(Patch(cls, "__call__", _on_whole_tensors(cls.__call__)))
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


def _average(axes: Sequence[Axis], splits: Layout, share: Tensor | None) -> Tensor | None:
    """Returns a share that is the same on all the ranks that hold this part."""
    if share is None:
        return None
    return _true_gradient(share, splits, axes) * math.prod(split.axis.size for split in splits)


def average_gradient(tensor: Tensor, axes: Sequence[Axis]) -> RemovableHandle:
    """Has the ranks average their shares of a tensor's gradient, in the backward pass."""
    splits = splits_of(tensor)
    return local_part(tensor, splits).register_hook(functools.partial(_average, axes, splits))


def with_true_gradient(hook: Function, splits: Layout = ()) -> Function:
    """Returns a hook for a tensor with these splits, which shows `hook` the whole gradient."""

    def call(share: Tensor | None) -> Tensor | None:
        if share is None or not state.axes:
            return None if splits or share is None else hook(share)
        local = _true_gradient(compat.local_tensor(share), splits, state.axes)
        gradient = whole(wrap(local, splits))
        changed = hook(gradient)
        copies = math.prod(split.axis.size for split in splits)
        local = local_part(gradient if changed is None else changed, splits) * copies
        is_dtensor = compat.local_tensor(share) is not share
        return compat.dtensor_like(share, local) if is_dtensor else local

    return call


def _on_whole_tensors(original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return compute_whole(original, args, kwargs)

    return call


@interception.run_uncompiled
def _apply_function(cls: type, apply: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an `autograd.Function`, which would lose the gradient of a split tensor."""
    if cls.__name__ == subclasses.SAVES_CHECKPOINT_INPUTS:
        return apply(*args, **kwargs)
    if cls.__name__ == subclasses.MARKS_FSDP_INPUTS:
        group, *inputs = args
        outputs = apply(group, *(local_part(x, splits_of(x)) for x in inputs))
        return tuple(map(wrap, outputs, map(splits_of, inputs)))
    is_own = not state.axes or subclasses.is_compiling() or cls.__module__.startswith(_OWN_CODE)
    if is_own and not any(isinstance(arg, SplitTensor) for arg in (*args, *kwargs.values())):
        return apply(*args, **kwargs)
    with state.replaced(operation=cls.__name__):
        if not is_own:
            return apply_users_function(apply, *args, **kwargs)
        args, kwargs = all_whole((args, kwargs))
    return apply(*args, **kwargs)


def apply_users_function(apply: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a custom `autograd.Function` on whole tensors, and its backward on true gradients."""
    axes = state.axes
    with state.without_axes():
        outputs = compute_whole(apply, args, kwargs)
    for output in outputs if isinstance(outputs, tuple) else (outputs,):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            average_gradient(output, axes)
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
    return original(_in_graph(tensor), with_true_gradient(hook, splits_of(tensor)))


def _retain_grad(original: Function, tensor: Tensor) -> None:
    if not tensor.is_leaf:
        average_gradient(tensor, state.axes)
    original(_in_graph(tensor))


def _tensor_backward(
    _original: Function,
    tensor: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    _backward(torch.autograd.backward, tensor, gradient, retain_graph, create_graph, inputs=inputs)


def _backward(
    original: Function, tensors: Any, *args: Any, inputs: Any = None, **kwargs: Any
) -> None:
    """Leaves true gradients in the tensors that are no parameters. The engine sums the others."""
    roots = all_whole([tensors] if isinstance(tensors, Tensor) else list(tensors))
    args, kwargs = all_whole((args, kwargs))
    if inputs is not None:
        inputs = list(map(_in_graph, [inputs] if isinstance(inputs, Tensor) else inputs))
    with contextlib.ExitStack() as hooks:
        # Within a backward pass, as in a reentrant checkpoint, shares are passed on as they are.
        for leaf in [] if compat.is_in_backward() else subclasses.leaves_behind(roots):
            if not isinstance(leaf, nn.Parameter):
                hook = functools.partial(_true_gradient, splits=noted_splits(leaf), axes=state.axes)
                hooks.enter_context(leaf.register_hook(hook))
        original(roots, *args, inputs=inputs, **kwargs)


def _grad(original: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    # A custom checkpoint asks for the weights that it was given, and recomputes with the model's.
    inputs = list(map(weight_behind, [inputs] if isinstance(inputs, Tensor) else inputs))
    outputs, args, kwargs = all_whole((outputs, args, kwargs))
    shares = original(outputs, list(map(_in_graph, inputs)), *args, **kwargs)
    gradients = []
    for share, tensor in zip(shares, inputs, strict=True):
        if share is not None:
            added = share.ndim - tensor.ndim  # `is_grads_batched` adds a dimension.
            splits = tuple(split.moved(split.dim + added) for split in splits_of(tensor))
            share = whole(wrap(_true_gradient(compat.to_local(share), splits, state.axes), splits))
        gradients.append(share)
    return tuple(gradients)


def _in_graph(tensor: Any) -> Any:
    """Returns the tensor that autograd knows in place of a split one."""
    if isinstance(tensor, SplitWeight):
        return tensor.source()
    return tensor.local if isinstance(tensor, SplitTensor) else tensor
