"""The private PyTorch names for standing in for a CPU kernel."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch

from oarlock.compat import never_compiled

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


def replaced_cpu_kernels(
    makers: Mapping[str, Callable[[Any], Any]],
) -> AbstractContextManager[None]:
    """For each `namespace::operator`, a function of its kernel that makes the one to use."""
    made = {name: make(torch.library.get_kernel(name, "CPU")) for name, make in makers.items()}
    return _registered(made, "CPU")


def intercepted_on_cpu(routes: Mapping[str, Callable[..., Any]]) -> AbstractContextManager[None]:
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

    hidden = never_compiled(kernel)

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
