"""Wraps the private parts of FSDP. Its classes are not named here, because importing them is slow.

A *unit* is a module that `fully_shard` was applied to. FSDP keeps a *state* for each unit, which
has the unit's hooks, and a *group*, which gathers and reduces the unit's parameters.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad


def lazy_init(root: Any) -> None:
    """Runs FSDP's lazy set-up now. It may move each shard to new memory, padded or pinned."""
    root._get_fsdp_state()._lazy_init()


def abandon_pass(root: Any) -> None:
    """Makes FSDP forget the passes that it is in the middle of.

    Unlike `reset_iter_state` of torch 2.13, it keeps the gradients of earlier micro-batches.
    """
    root_state = root._get_fsdp_state()
    idle = type(root_state._training_state).IDLE
    for state in root_state._state_ctx.all_states:
        state._training_state = idle
        if group := state._fsdp_param_group:
            group._training_state = idle
            group.wait_for_unshard()
            group.finalize_backward()
    root_state._comm_ctx.post_forward_order.clear()
    root_state._state_ctx.iter_forward_root = None
    root_state._state_ctx.post_backward_final_callback_queued = False


def drop_gradients(unit: Any) -> None:
    """Discards the unit's gradients that FSDP has not yet added to those of the shards."""
    if group := unit._get_fsdp_state()._fsdp_param_group:
        group._partial_reduce_output = None
        for fsdp_param in group.fsdp_params:
            fsdp_param.unsharded_accumulated_grad = None
            if hasattr(fsdp_param, "_unsharded_param"):
                fsdp_param._unsharded_param.grad = None


def finish_backward(root: Any) -> None:
    """Does what FSDP does at the end of a backward pass that has reached the output of a unit."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def reduce_again(unit: Any) -> None:
    """Has the end of this backward pass reduce a unit, even if the pass has already done so."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group and group._training_state.name == "POST_BACKWARD":
        group._training_state = type(group._training_state).IDLE


def reduce_unused_parameters(unit: Any) -> None:
    """Makes a unit reduce zeros for the parameters that got no gradient on this rank."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    else:
        fill_unused_gradients(unit)


def fill_unused_gradients(unit: Any) -> None:
    """Does what `set_reduce_scatter_unused_params` does, for versions of torch before 2.13."""
    group = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    post_backward = group.post_backward

    def fill_then_reduce(*args: object) -> None:
        for fsdp_param in group.fsdp_params:
            unsharded = getattr(fsdp_param, "_unsharded_param", None)
            if unsharded is None or not group.reduce_grads:
                continue
            if unsharded.requires_grad and unsharded.grad is None:
                unsharded.grad = torch.zeros_like(unsharded)
        post_backward(*args)

    group.post_backward = fill_then_reduce


class UnitControl(Protocol):
    """Decides whether and when FSDP takes each of its steps for a unit."""

    def begin_backward(self, proceed: Callable[[], object]) -> None:
        """Is called when a backward pass reaches an output. `proceed` gathers and prefetches."""

    def end_backward(self, proceed: Callable[[], object]) -> None:
        """Is called when a backward pass is done with the unit. `proceed` reshards and reduces."""

    def may_reshard(self) -> bool:
        """Returns whether the gathered weights may be freed now."""

    def hook_inputs(
        self, values: list[Any], proceed: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        """Returns a call's arguments. `proceed` adds the hook that leads to `end_backward`."""


def control_unit(
    unit: Any, control: UnitControl, finish: Callable[[Callable[[], object]], None]
) -> None:
    """Puts `control` in charge of a unit, and `finish` in charge of the end of a backward pass.

    FSDP also adds no hooks to the autograd graph within a transform, where older versions fail.
    """
    state = unit._get_fsdp_state()
    pre_backward = state._pre_backward
    final_callback = state._root_post_backward_final_callback
    hook_outputs = state._register_pre_backward_hook

    def begin_backward(gradient: Tensor) -> Tensor:
        control.begin_backward(lambda: pre_backward(gradient))
        return gradient

    state._pre_backward = begin_backward
    state._root_post_backward_final_callback = lambda: finish(final_callback)
    state._register_pre_backward_hook = lambda out: out if is_in_transform() else hook_outputs(out)
    if group := state._fsdp_param_group:
        post_backward = group.post_backward
        to_sharded = group._to_sharded
        hook_inputs = group._register_post_backward_hook

        def hook_values(values: list[Any]) -> list[Any]:
            return list(hook_inputs(tuple(values), {})[0])

        def hook_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            if is_in_transform():
                return args, kwargs
            values = control.hook_inputs([*args, *kwargs.values()], hook_values)
            return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

        group.post_backward = lambda *_: control.end_backward(post_backward)
        group._to_sharded = lambda: to_sharded() if control.may_reshard() else None
        group._register_post_backward_hook = hook_arguments


def begin_backward_at(unit: Any, tensors: list[Tensor]) -> None:
    """Has FSDP treat tensors that a unit has made as it treats the unit's outputs."""
    unit._get_fsdp_state()._register_pre_backward_hook(tensors)


def end_backward_at(unit: Any, tensor: Tensor) -> None:
    """Has FSDP take the gradient of a tensor for the sign that a unit's gradients are complete."""
    group = unit._get_fsdp_state()._fsdp_param_group
    tensor.register_hook(lambda _: group.post_backward())


class ManagedParameter:
    """FSDP's record of one parameter.

    Attributes:
        slots: Each module that has the parameter, with the name that it has there.
    """

    def __init__(self, fsdp_param: Any) -> None:
        self._fsdp_param = fsdp_param
        info = fsdp_param._module_info
        tied = zip(info.shared_modules, info.shared_param_names, strict=True)
        self.slots: list[tuple[nn.Module, str]] = [(info.module, info.param_name), *tied]

    @property
    def shard(self) -> nn.Parameter:
        """The sharded parameter, which is a DTensor."""
        return self._fsdp_param.sharded_param

    def redirect_swaps(self, function: Callable[[nn.Parameter], None]) -> None:
        """Has FSDP call `function` where it would put the shard or the whole into the slots."""
        self._fsdp_param._setattr_on_modules = function


def managed_parameters(unit: Any) -> list[ManagedParameter]:
    """Returns the parameters that FSDP gathers with this unit."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return [ManagedParameter(fsdp_param) for fsdp_param in group.fsdp_params] if group else []


# Autograd and tensors, as far as only sharding needs them.

next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
"""Returns the `node_sequence_number` that this thread's next autograd node will get."""
without_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
"""A context in which the `__torch_function__` of tensor subclasses is not called."""


def is_in_transform() -> bool:
    """Returns whether a `torch.func` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Runs a `with` block as if no `torch.func` transform were active."""
    with temporarily_clear_interpreter_stack(), torch._C._DisableFuncTorch():
        yield


def view_base(tensor: Tensor) -> Tensor | None:
    """Returns the tensor that this one is a view of, if any."""
    return tensor._base


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Returns the functions that were given to the tensor's `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def make_placeholder(cls: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """Returns an instance of a tensor subclass that has the shape of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(
        cls, like.shape, dtype=like.dtype, device=device, requires_grad=like.requires_grad
    )


def take_over(target: Tensor, source: Tensor) -> None:
    """Gives the object `target` the class and the contents of `source`, which must not be reused.

    Unlike `torch.utils.swap_tensors`, it keeps the attributes, and allows references to `target`.
    """
    torch._C._swap_tensor_impl(target, source)
    target.__class__, source.__class__ = type(source), type(target)


def collect_aliases(tensor: Tensor, aliases: list[Tensor]) -> None:
    """Has `data_of` append to a list each alias that it makes of this tensor."""
    vars(tensor)["oarlock_aliases"] = aliases


def data_of(tensor: Tensor) -> Tensor:
    """Returns `tensor.data`, which has a version counter of its own. See `collect_aliases`."""
    alias = Tensor.data.__get__(tensor)  # type: ignore[attr-defined]
    aliases = vars(tensor).get("oarlock_aliases")
    if aliases is not None:
        aliases.append(alias)
    return alias
