"""The private PyTorch names that it takes to stand in for PyTorch's own functions.

While a model runs, functions such as `F.dropout` and `torch.rand` are patched (see `patching`).
This module keeps the compiler and PyTorch's other machinery working in the meantime. Nothing here
imports the compiler.
"""

import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._guards import CompileContext, TracingContext
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from oarlock.patching import Patch, Patches, patch

Function = TypeVar("Function", bound=Callable[..., object])

recurrent_kernels: Any = torch._VF
"""The module in which `nn.LSTM`, `nn.GRU` and `nn.RNN` look up their kernels on every call."""

GAMMA_SAMPLER = "_standard_gamma"
DIRICHLET_SAMPLER = "_sample_dirichlet"
"""The functions of `torch` with which `torch.distributions` draws gamma and Dirichlet values."""

assert_on_device = torch._assert_async
"""Raises an error with a message unless a tensor is true, without waiting for the device."""

# A table that lacks one of these functions was built while that function was patched.
# They are in a tuple, because a global name for one of them would be patched too.
_ORIGINALS = (F.dropout, torch.rand, F.batch_norm)
_UNIFORM = random.uniform

# The place of `normal_x` in the state of the CPU's generator, a field that PyTorch no longer uses.
_SPARE_BYTES = slice(5016, 5024)


def multi_head_attention_patches() -> list[Patch]:
    """Returns the patches under which the compiler traces all of `nn.MultiheadAttention`.

    It then traces the stand-ins for `F.dropout` and `F.scaled_dot_product_attention` there too.
    """
    return [
        Patch(F, "multi_head_attention_forward", inlinable(F.multi_head_attention_forward)),
        Patch(F, "_check_key_padding_mask", _check_key_padding_mask),
    ]


def _check_key_padding_mask(mask: Tensor, length: int, batch: int) -> None:
    """Stands in for PyTorch's check, whose way of making its message the compiler cannot trace."""
    if mask.shape[0] != batch or mask.shape[1] != length:
        raise AssertionError(
            f"key_padding_mask must have the shape {[batch, length]}, but has {list(mask.shape)}."
        )


def inlinable(function: Function) -> Function:
    """Returns a copy of one of PyTorch's Python functions, which the compiler traces line by line.

    The compiler knows a function such as `F.multi_head_attention_forward` by its identity, and puts
    it in the graph whole. It then never sees the patched functions that this one calls. The copy
    shares the original's globals, so it calls whatever they hold at the time.
    """
    copy: Any = types.FunctionType(
        function.__code__.replace(),  # The compiler's guards tell functions apart by their code.
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def run_uncompiled(function: Function) -> Function:
    """Keeps the compiler from starting on a function, or on anything that this function calls.

    After a graph break, the compiler takes up each Python function that eager code calls. That
    includes the stand-in for a kernel, whose loops it would unroll. Unlike `torch.compiler.disable`
    this causes no graph break: compiled code that calls the function still inlines it.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def constant_in_graph(function: Function) -> Function:
    """Makes the compiler call a function while it traces, and take the result for a constant.

    `torch.compiler.assume_constant_result` does the same, but imports the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def caller_of(frame: Any) -> Any:
    """Returns the frame that has called a function, whose parts after graph breaks count as one."""
    while frame.f_code.co_name.startswith("torch_dynamo_resume_in"):
        frame = frame.f_back
    return frame.f_back


def _tracer() -> Any:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()


def traced_frames() -> Iterator[tuple[str, int]]:
    """Yields the file and the line of each call that is being traced, from the innermost on."""
    tracer = _tracer().output.current_tx
    while tracer is not None:
        yield tracer.f_code.co_filename, tracer.lineno
        tracer = tracer.parent


@constant_in_graph
def needs_full_graph() -> bool:
    """Returns whether the code that is being traced was compiled with `fullgraph=True`."""
    return bool(_tracer().one_graph)


class TracePatchedMethods(TorchFunctionMode):
    """Makes Dynamo trace patched methods of `Tensor`, which it would put in its graph by name."""

    def __init__(self, methods: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.methods = methods

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Dynamo cannot follow the closure of the function that it has passed here itself.
        function = self.methods.get(getattr(function, "__name__", ""), function)
        return function(*args, **(kwargs or {}))


def spare_word_of_rng_state(state: Tensor) -> Tensor:
    """Returns a view of an integer in the CPU generator's state, which the generator ignores."""
    return state[_SPARE_BYTES].view(torch.int64)


def prime_function_tables() -> None:
    """Builds the tables of PyTorch's functions that it would otherwise build on their first use.

    Call this each time before applying patches. A table that is built under them lists the
    stand-ins in place of the originals, so that the compiler would put a stand-in in the graph
    whole, and `with torch.device(...)` would no longer apply to `torch.rand`.
    """
    if (F.dropout, torch.rand, F.batch_norm) != _ORIGINALS:
        return
    _device_constructors()
    trace_rules = sys.modules.get("torch._dynamo.trace_rules")
    if trace_rules is None:
        return
    torch_variables = sys.modules["torch._dynamo.variables.torch"]
    rules = trace_rules.get_torch_obj_rule_map()
    if any(function not in rules for function in _ORIGINALS):
        # Importing the compiler builds its tables. A model may have done that under the patches,
        # as the first call of `torch.utils.checkpoint` does.
        trace_rules.clear_lru_cache()
        torch.overrides._get_overridable_functions.cache_clear()
        torch_variables.get_overridable_functions.cache_clear()
        trace_rules.get_torch_obj_rule_map()
    user_objects = sys.modules["torch._dynamo.variables.user_defined"].UserDefinedObjectVariable
    if _UNIFORM not in user_objects._supported_random_functions():
        user_objects._supported_random_functions.cache_clear()
        user_objects._supported_random_functions()
    trace_rules.get_tensor_method()
    torch_variables.get_overridable_functions()


def is_compiler_working() -> bool:
    """Returns whether the caller was called by the compiler's own machinery, and not by a model.

    It is False in eager code, and in code that Dynamo traces.
    """
    if torch.compiler.is_dynamo_compiling():
        return False
    return CompileContext.try_get() is not None or TracingContext.try_get() is not None


def current_function_mode() -> object:
    """Returns the innermost `TorchFunctionMode` that is active, or None."""
    return torch.overrides._get_current_function_mode()


def wrap_module_call(module: nn.Module, around: Callable[..., Any]) -> Callable[[], None]:
    """Has a call of a module become `around(call, *args, **kwargs)`, and returns what undoes that.

    `call` runs the module with all its hooks. A copy of the module is called as usual.
    """
    compiled = module._compiled_call_impl
    vars(module)["_compiled_call_impl"] = functools.partial(around, compiled or module._call_impl)
    return functools.partial(vars(module).update, _compiled_call_impl=compiled)


def wrap_custom_functions(around: Callable[..., Any]) -> Patches:
    """Returns a context in which `apply` of an `autograd.Function` is `around(cls, apply, ...)`.

    It patches a base class, so it also works for an `apply` that has been bound to a name. The
    `apply` that `around` is given includes any such context that is active now.
    """
    base = torch.autograd.function._SingleLevelFunction
    outer = vars(base).get("apply")

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        inner = super(base, cls).apply if outer is None else outer.__get__(None, cls)
        return around(cls, inner, *args, **kwargs)

    return patch(base, apply=classmethod(apply))


def is_in_function_transform() -> bool:
    """Returns whether a transform of `torch.func`, or forward-mode differentiation, is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@constant_in_graph
def is_in_vmap() -> bool:
    """Returns whether `torch.vmap` is active, also if another transform is active within it."""
    functorch = torch._C._functorch
    levels = functorch.get_interpreter_stack() or ()
    return any(level.key() == functorch.TransformType.Vmap for level in levels)


def packed_input_of_caller(batch_sizes: Tensor) -> PackedSequence | None:
    """Returns the input of the recurrent layer that has passed these sizes to its kernel.

    The kernel is not told how the sequences were sorted, so this reads it from the layer's frame.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if "orig_input" in frame.f_code.co_varnames:
            packed = frame.f_locals.get("orig_input")
            if isinstance(packed, PackedSequence) and packed.batch_sizes is batch_sizes:
                return packed
        frame = frame.f_back
    return None
