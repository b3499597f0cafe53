"""The private PyTorch names for standing in for a CPU kernel.

The private PyTorch names for calling fused Adam's kernel directly.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch

from oarlock.compat import disable_dynamo, without_dynamo_wrappers

COLLECTIVES = {
    "sum_in_place": "c10d::allreduce_",
    "gather_to_list": "c10d::allgather_",
    "gather_into": "c10d::_allgather_base_",
    "scatter_into": "c10d::_reduce_scatter_base_",
    "summed": "_c10d_functional::all_reduce",
    "summed_in_place": "_c10d_functional::all_reduce_",
    "gathered": "_c10d_functional::all_gather_into_tensor",
    "scattered": "_c10d_functional::reduce_scatter_tensor",
    "exchanged": "_c10d_functional::all_to_all_single",
}


@contextlib.contextmanager
def _registered(kernels: Mapping[str, Callable[..., Any]], key: str) -> Iterator[None]:
    """Over whatever is there, which may be another run's."""
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered")
            for operator, kernel in kernels.items():
                space, name = operator.split("::")
                library = stack.enter_context(torch.library._scoped_library(space, "IMPL"))
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)
        yield


def replace_cpu_kernels(
    makers: Mapping[str, Callable[[Any], Any]],
) -> AbstractContextManager[None]:
    """For each `namespace::operator`, a function of its kernel that makes the one to use."""
    made = {name: make(torch.library.get_kernel(name, "CPU")) for name, make in makers.items()}
    return _registered(made, "CPU")


def intercept_cpu_operators(
    routes: Mapping[str, Callable[..., Any]],
) -> AbstractContextManager[None]:
    """Each `namespace::operator` first offers a call to its function, which may return None.

    It stands before the CPU's kernel and not in its place, because a replaced kernel can be called
    only with Python's lock held, and gloo then deadlocks with its own threads.
    """
    keys = torch._C.DispatchKey
    below = torch._C._dispatch_keyset_full_after(keys.BackendSelect)

    def kernel(route: Any, operator: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        left = given & below
        result = route(*args, **kwargs) if left.highestPriorityTypeId() == keys.CPU else None
        return operator.redispatch(left, *args, **kwargs) if result is None else result

    hidden = disable_dynamo(kernel)

    def entry(*args: Any, **kwargs: Any) -> Any:
        # After a graph break the compiler would trace it. Hiding it imports the compiler.
        return (hidden if "torch._dynamo" in sys.modules else kernel)(*args, **kwargs)

    def made(name: str) -> Callable[..., Any]:
        operator = functools.reduce(getattr, name.split("::"), torch.ops)
        return functools.partial(entry, routes[name], cast(Any, operator).default)

    return _registered({name: made(name) for name in routes}, "BackendSelect")


def group_of(given: Any) -> Any:
    """The process group that an operator was given, boxed or by name."""
    if isinstance(given, str):
        return torch.distributed.distributed_c10d._resolve_process_group(given)  # type: ignore[arg-type]
    is_boxed = isinstance(given, torch.ScriptObject)
    return torch.distributed.ProcessGroup.unbox(given) if is_boxed else given


def number_of_reduction(boxed: Any) -> int:
    """That of a `ReduceOp`, or -1 if this version of PyTorch does not tell."""
    try:
        return boxed.op()
    except AttributeError:
        return -1


def finished_work() -> Any:
    return torch._C._distributed_c10d.FakeWork().boxed()


_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def make_direct_adam_step(optimizer: torch.optim.Optimizer) -> Callable[[], bool] | None:
    """Calls fused Adam's CPU kernel without the Python around it, which a small model notices.

    It says whether it could. A parameter's first step, which makes its state, is the optimizer's.
    """
    kinds = torch.optim.Adam, torch.optim.AdamW
    if type(optimizer) not in (*kinds, *map(without_dynamo_wrappers, kinds)) or not all(
        group["fused"]
        and not group["amsgrad"]
        and all(p.is_cpu and p.dtype == group["params"][0].dtype for p in group["params"])
        for group in optimizer.param_groups
    ):
        return None
    common = vars(sys.modules["torch.optim.optimizer"])
    hooks = [common[f"_global_optimizer_{when}_hooks"] for when in ("pre", "post")]
    hooks += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    one = torch.ones((), dtype=torch.float32, device="cpu")

    def step() -> bool:
        if any(hooks):
            return False
        groups = optimizer.param_groups
        used = [[p for p in group["params"] if p.grad is not None] for group in groups]
        states = [[optimizer.state.get(p, {}) for p in tensors] for tensors in used]
        if not all(map(all, states)):
            return False
        for group, tensors, theirs in zip(groups, used, states, strict=True):
            if not tensors:
                continue
            means, squares, steps = ([s[n] for s in theirs] for n in _ADAM_STATE)
            torch._foreach_add_(steps, [one] * len(steps))  # Thrice as fast as a number.
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                *(tensors, [p.grad for p in tensors], means, squares, [], steps),
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        return True

    return step
