"""The private PyTorch names that a tensor subclass needs in order to pass for a plain tensor."""

import contextlib
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

from oarlock.patching import Patch

Subclass = TypeVar("Subclass", bound=Tensor)

MARKS_FSDP_INPUTS = "RegisterPostBackwardFunction"
"""The `autograd.Function` through which FSDP passes a unit's inputs unchanged."""
SAVES_CHECKPOINT_INPUTS = "_NoopSaveInputs"
"""The one with which `checkpoint` keeps its inputs in torch 2.11. No gradient goes through it."""
INSPECTED_BY_COMPILER = frozenset(
    {
        *("requires_grad", "is_leaf", "grad_fn", "grad", "grad_dtype"),
        *("_base", "_is_view", "untyped_storage"),
    }
)
"""What Dynamo asks of the tensors that it traces with."""
backward_pass_number: Callable[[], int] = torch._C._current_graph_task_id
"""Returns a number for the backward pass that this thread is running, or -1."""
without_dispatch_modes = _disable_current_modes
"""A context in which no `TorchDispatchMode` is active."""


def make_wrapper(
    cls: type[Subclass],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    like: Tensor,
    device: torch.device,
) -> Subclass:
    """Returns an instance without memory, which has the dtype of `like` and needs what it needs."""
    return Tensor._make_wrapper_subclass(
        cls, shape, strides, dtype=like.dtype, device=device, requires_grad=like.requires_grad
    )


def make_view_wrapper(
    cls: type[Subclass], like: Tensor, dtype: torch.dtype, device: torch.device
) -> Subclass:
    """Returns an instance without memory, with the shape, the strides and the offset of `like`."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )


def change_view_in_place(operator: Any, wrapper: Tensor, args: Any, kwargs: Any) -> Tensor:
    """Runs an operator such as `squeeze_` on the shape of a wrapper itself."""
    with no_dispatch():
        return operator(wrapper, *args, **kwargs)


def alias_with_version(value: Any) -> Any:
    """Within `__torch_dispatch__`, returns an alias of a tensor that shares its version counter."""
    if not isinstance(value, Tensor):
        return value
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return value.detach()


def is_in_checkpoint() -> bool:
    """Returns whether `torch.utils.checkpoint` is running a function, or running it again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_made_from(tensor: Tensor, function: type) -> bool:
    """Returns whether only PyTorch's own operators lie between an `autograd.Function` and a tensor.

    It follows each operator's first argument.
    """
    node: Any = tensor.grad_fn
    while node is not None and not hasattr(node, "_forward_cls"):
        node = node.next_functions[0][0] if node.next_functions else None
    return node is not None and node._forward_cls is function


def set_requires_grad(wrapper: Tensor, requires_grad: bool) -> None:
    """Sets the flag of a wrapper itself, and not that of the tensor which it stands for."""
    with torch._C.DisableTorchFunction():
        wrapper.requires_grad_(requires_grad)


def mark_as_parameter(tensor: Tensor) -> None:
    """Makes an instance of a tensor subclass count as an `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors are the same, or are views of the same memory."""
    if first is second:
        return True
    return first.layout == torch.strided and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def is_compiling() -> bool:
    """Returns whether the compiler is at work, as opposed to code that it has compiled."""
    return CompileContext.try_get() is not None


def without_dispatch(function: Any) -> Any:
    """Returns a copy of a function of `F` that runs its own body for tensor subclasses too."""
    names = {**function.__globals__, "has_torch_function": lambda _: False}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_traced(tensor: Tensor) -> bool:
    """Returns whether a tensor has no values to read, as on the meta device or in the compiler."""
    return tensor.is_meta or isinstance(tensor, FakeTensor | FunctionalTensor)


def is_in_aot_autograd(tensor: Tensor) -> bool:
    """Returns whether a tensor is one with which a compiler's backend traces the backward pass."""
    return isinstance(tensor, FunctionalTensor)


def traceable_patches(cls: type, flatten: Callable[..., Any], unflatten: Any) -> list[Patch]:
    """Returns patches under which Dynamo takes instances of a wrapper class for tensors.

    It then calls the class's `__torch_function__` on fake tensors, and records the plain calls.
    """
    return [
        Patch(cls, "__tensor_flatten__", flatten),
        Patch(cls, "__tensor_unflatten__", staticmethod(unflatten)),
    ]


def graph_outputs(graph: Any) -> list[Any]:
    """Returns the fake values that a graph from Dynamo returns."""
    (outputs,) = graph.graph.output_node().args
    return [getattr(node, "meta", {}).get("example_value") for node in outputs]


def custom_function_calls(graph: Any) -> Iterator[tuple[Any, str]]:
    """Yields each node that applies an `autograd.Function`, and the file that makes the call."""
    for node in graph.graph.nodes:
        if node.target is torch.ops.higher_order.autograd_function_apply:
            files = re.findall(r'^ *File "(.*)", line', node.stack_trace or "", re.MULTILINE)
            yield node, files[-1] if files else ""


def with_constant_floats() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which Dynamo does not turn a changing float into a tensor."""
    from torch._dynamo import config

    return config.patch(specialize_float=True)


def wrap_gradient_hooks(tensor: Tensor, wrap: Callable[[Any], Any]) -> None:
    """Replaces each function that was given to the tensor's `register_hook`."""
    hooks = tensor._backward_hooks or {}
    hooks.update({key: wrap(hook) for key, hook in hooks.items()})


def leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors in which a backward pass from these would accumulate gradients."""
    seen: dict[Any, None] = {}
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if not node.next_functions and hasattr(node, "variable")]


SCRIPTED_CALLABLES = (torch._C.ScriptFunction, torch._C.ScriptMethod)
"""The classes of TorchScript's functions, which do not look at `__torch_function__`."""


def reinstall_gradient_hooks(tensor: Tensor) -> None:
    """Makes a tensor's hooks work again after `torch.utils.swap_tensors` has replaced its data."""
    if tensor._backward_hooks:
        tensor._backward_hooks = tensor._backward_hooks
