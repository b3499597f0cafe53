"""Compiles code that meets split tensors, in two stages.

Dynamo first records the user's code as one process would run it, and guards on how the inputs are
split. The backend then runs that graph through the rules, on local tensors, under a second
`torch.compile`. So Inductor sees only this rank's arithmetic and its collectives, and none of the
rules' Python code is left at run time.
"""

import functools
import itertools
import os
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock.compat import subclasses
from oarlock.errors import OarlockError
from oarlock.patching import Patches
from oarlock.split import local
from oarlock.split.gradients import apply_users_function
from oarlock.split.layouts import Layout
from oarlock.split.state import state
from oarlock.split.tensor import SplitTensor, local_part, make_split_tensor, splits_of, whole, wrap

Function = Callable[..., Any]

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_graph_numbers = itertools.count()


def compile_split(
    function: Function, options: dict[str, Any] | None, dynamic: bool | None = None
) -> Function:
    """Does what `torch.compile` does, for a function that may meet split tensors."""
    # These act on the layout of their arguments, which only the second stage may bake in.
    for opaque in (local.to_local, local.from_local, local.split_like, local.split_tokens, whole):
        torch.compiler.allow_in_graph(opaque)
    backend = _backend if options is None else _with_options(options)
    compiled = torch.compile(function, dynamic=dynamic, backend=backend)

    def run(*args: Any) -> Any:
        # Dynamo's guards tell tensors apart by their addresses, and a weight makes a new local
        # tensor each time. If one were freed during the check, another could get its address.
        with _TRACEABLE, subclasses.with_constant_floats(), state.replaced(guarded=[]):
            return compiled(*args)

    return run


_backends: dict[int, Function] = {}


def _with_options(options: dict[str, Any]) -> Function:
    """Returns one backend for each set of options, because Dynamo's cache goes by the backend."""
    return _backends.setdefault(id(options), functools.partial(_backend, inductor_options=options))


def _flatten(tensor: SplitTensor) -> tuple[list[str], Layout]:
    return ["local"], tensor.splits


def _unflatten(parts: dict[str, Tensor], splits: Layout, shape: Any, strides: Any) -> Tensor:
    if subclasses.is_in_aot_autograd(parts["local"]):
        raise OarlockError(
            "A tensor that mesh.tensor or mesh.context has split was given to another "
            "torch.compile within a compiled block. Remove that call, or set compile=false."
        )
    return make_split_tensor(parts["local"], splits, shape, strides)


# Any other backend would compile the wrapper, and lose the gradient of the local tensor. Without
# these patches, Dynamo leaves a call with a split tensor to eager code.
_TRACEABLE = Patches(subclasses.traceable_patches(SplitTensor, _flatten, _unflatten))


def _backend(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    inductor_options: dict[str, Any] | None = None,
) -> Function:
    _guard_users_functions(graph)
    outputs = subclasses.graph_outputs(graph)
    if not all(isinstance(output, Tensor) for output in outputs):
        return graph.forward
    input_splits = list(map(splits_of, inputs))
    output_splits = list(map(splits_of, outputs))

    def on_local_tensors(*parts: Any) -> tuple[Tensor, ...]:
        results = graph.forward(*map(wrap, parts, input_splits))
        return tuple(map(local_part, results, output_splits))

    compiled = torch.compile(_caller_of(on_local_tensors), options=inductor_options)

    def run(*args: Any) -> tuple[Tensor, ...]:
        parts = [
            local_part(arg, splits) if isinstance(arg, SplitTensor) else arg
            for arg, splits in zip(args, input_splits, strict=True)
        ]
        results = compiled(*parts)
        for arg in args:
            if isinstance(arg, SplitTensor) and arg.mirror is not None:
                arg.mirror.write_back()
        return tuple(map(wrap, results, output_splits))

    return run


def _guard_users_functions(graph: torch.fx.GraphModule) -> None:
    """Has the graph run each `autograd.Function` that is not Oarlock's as eager code would."""
    for node, caller in subclasses.custom_function_calls(graph):
        if not caller.startswith(_PACKAGE):
            node.args = (node.target, *node.args)
            node.target = apply_users_function
    graph.recompile()


def _caller_of(function: Function) -> Function:
    """Returns a function that Dynamo compiles as one call of `function`, with its own cache."""
    opaque = torch.compiler.allow_in_graph(function)

    def call(*args: Any) -> Any:
        return opaque(*args)

    code = call.__code__.replace(co_name=f"split_graph_{next(_graph_numbers)}")
    return types.FunctionType(code, call.__globals__, None, None, call.__closure__)
