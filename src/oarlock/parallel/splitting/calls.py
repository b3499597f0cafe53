"""Makes the tensor and context axes active while a model runs.

Within a pass, or within any call of the model or of one of its modules, each split parameter is
replaced with a `SplitWeight`. In between, the modules have their DTensors, which the optimizer and
the checkpoints work on.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import subclasses
from oarlock.parallel.splitting.weights import StoredWeight
from oarlock.split.gradients import GradientPatches, average_gradient
from oarlock.split.layouts import Axis
from oarlock.split.state import NO_CONTEXT_AXIS, state
from oarlock.split.tensor import all_whole


class SplitCalls:
    """Prepares the calls of one model. Its hooks stay for as long as the weights are split.

    Args:
        weights: This rank's split parameters.
        sequence_parallel: Whether the tensor ranks divide up the tokens between the stretches.
    """

    def __init__(
        self,
        model: nn.Module,
        tensor: Axis,
        context: Axis,
        weights: Iterable[StoredWeight],
        sequence_parallel: bool,
    ) -> None:
        self._tensor = tensor
        self._context = context
        self._sequence_parallel = sequence_parallel
        self._weights = list(weights)
        self._patches = GradientPatches(model.modules())
        self._depth = 0
        # The module that is being called from outside a pass, and its number of open calls.
        self._outermost: nn.Module | None = None
        self._open_calls = 0
        holders = {module for _, slots in self._weights for module, _ in slots}
        for module in model.modules():
            if not holders.isdisjoint(module.modules()):
                module.register_forward_pre_hook(_EnterHook(self), prepend=True)

    def patch_for(self, callers: Iterable[object]) -> None:
        """Covers the names that the code of these modules, or of the task, has imported."""
        self._patches = GradientPatches(callers)

    @contextlib.contextmanager
    def active(self, splits_tokens: bool) -> Iterator[None]:
        """Wraps a pass, with its task and its backward pass."""
        self._depth += 1
        try:
            with (
                self._showing_weights() if self._depth == 1 else contextlib.nullcontext(),
                contextlib.nullcontext() if state.axes else self._patches.applied(),
                state.replaced(
                    tensor=self._tensor,
                    context=self._context if splits_tokens else NO_CONTEXT_AXIS,
                    sequence_parallel=self._sequence_parallel and splits_tokens,
                ),
            ):
                yield
        finally:
            self._depth -= 1

    @contextlib.contextmanager
    def _showing_weights(self) -> Iterator[None]:
        shown = []
        for weight, slots in self._weights:
            parameter = weight.source()
            subclasses.set_requires_grad(weight, parameter.requires_grad)
            for module, name in slots:
                parameters, _ = compat.parameter_and_buffer_dicts(module)
                # `torch.func.functional_call` may have put another tensor there.
                if parameters.get(name) is parameter:
                    parameters[name] = weight
                    shown.append((parameters, name, weight))
        try:
            yield
        finally:
            for parameters, name, weight in shown:
                if parameters.get(name) is weight:
                    parameters[name] = weight.source()

    def enter(self, module: nn.Module) -> None:
        """Begins a call from outside a pass, or a companion's call within another model's pass."""
        if module is self._outermost:
            self._open_calls += 1
        if self._depth:
            return
        self._outermost = module
        self._open_calls = 1
        call = contextlib.ExitStack()
        call.enter_context(self.active(splits_tokens=state.context.size > 1))
        # A lasting hook of this kind would have the compiler compile each block anew.
        leave = functools.partial(self._leave, call)
        call.enter_context(module.register_forward_hook(leave, with_kwargs=True, always_call=True))

    def _leave(self, call: contextlib.ExitStack, _module: object, *inputs_and_output: Any) -> Any:
        """Ends such a call. Outside a pass, the caller gets plain tensors."""
        self._open_calls -= 1
        if self._open_calls:
            return None
        self._outermost = None
        call.close()
        if state.axes:
            return None
        *inputs, output = inputs_and_output
        if torch.is_grad_enabled():  # The caller may differentiate the output, as for saliency.
            for tensor in compat.tree_leaves(inputs):
                if isinstance(tensor, Tensor) and tensor.requires_grad:
                    _average_next_gradient(tensor, self._tensor)
        return all_whole(output)


def _average_next_gradient(tensor: Tensor, axis: Axis) -> None:
    """Averages the ranks' shares once, because the tensor may outlive the run."""
    hooks = contextlib.ExitStack()
    hooks.enter_context(average_gradient(tensor, [axis]))
    hooks.enter_context(tensor.register_hook(lambda _: hooks.close()))


class _EnterHook:
    """Tells `SplitCalls` of a module's calls. A copy of the model gets an idle hook."""

    def __init__(self, calls: SplitCalls | None) -> None:
        self._calls = calls

    def __call__(self, module: nn.Module, _args: object) -> None:
        if not torch.compiler.is_compiling() and self._calls is not None:
            self._calls.enter(module)

    def __reduce__(self) -> tuple[object, ...]:
        return _EnterHook, (None,)
