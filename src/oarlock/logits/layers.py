"""Finds a model's output layers, and has them return `LazyLogits` while a pass is running."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.compat import interception, subclasses
from oarlock.logits import lazy, losses

_MIN_CLASSES = 512
_MIN_CLASSES_FOR_EACH_INPUT = 2
_OWN_FUNCTIONS = (losses.__name__, "torch.distributed.", "torch.utils.checkpoint")


class OutputLayers:
    """The linear layers of a model that may be output layers: wide ones, outside the blocks.

    Args:
        model: The model, whose layers get another `forward` until `close`.
        blocks: The modules whose layers are left alone.
        kinds: The classes whose `forward` is `F.linear` when it is given only an input.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Collection[nn.Module],
        kinds: Collection[type[nn.Linear]] = (nn.Linear,),
    ) -> None:
        forwards = [kind.forward for kind in kinds]
        in_blocks = {module for block in blocks for module in block.modules()}
        self._layers = [
            m for m in model.modules() if m not in in_blocks and _is_candidate(m, forwards)
        ]
        self._is_active = False
        for layer in self._layers:
            vars(layer)["forward"] = _Forward(layer, self._linear)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Wraps a pass, with its backward pass, in which a recomputation may call the layers."""
        if not self._layers or self._is_active:
            yield
            return
        self._is_active = True
        try:
            with interception.wrap_custom_functions(_on_plain_tensors):
                yield
        finally:
            self._is_active = False

    def finish_batch(self) -> None:
        """Keeps logits that the user's code still has from holding on to copies of weights."""
        for call in list(lazy.open_calls):
            call.release_if_smaller()
        lazy.open_calls.clear()

    def close(self) -> None:
        """Gives the layers their own `forward` back."""
        for layer in self._layers:
            vars(layer).pop("forward", None)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or not self._is_active:
            return F.linear(input, weight, bias)
        is_transformed = interception.is_in_function_transform()
        if is_transformed or torch.is_inference_mode_enabled():
            return F.linear(input, weight, bias)
        if not all(map(_is_known, (input, weight, bias))):
            return F.linear(input, weight, bias)
        return lazy.linear(input, weight, bias)


def _is_candidate(module: nn.Module, forwards: Collection[object]) -> bool:
    if not isinstance(module, nn.Linear) or type(module).forward not in forwards:
        return False
    least = max(_MIN_CLASSES, _MIN_CLASSES_FOR_EACH_INPUT * module.in_features)
    return module.out_features >= least and "forward" not in vars(module)


def _is_known(tensor: Tensor | None) -> bool:
    """Returns False for another library's tensor, as a quantised one, which needs `F.linear`."""
    kind = type(tensor)
    return (
        tensor is None or kind in (Tensor, nn.Parameter) or kind.__module__.startswith("oarlock.")
    )


def _on_plain_tensors(cls: type, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs an `autograd.Function`, which may hand its arguments' memory to an extension."""
    if not cls.__module__.startswith(_OWN_FUNCTIONS) and not subclasses.is_compiling():
        args = tuple(map(lazy.computed, args))
    return apply(*args, **kwargs)


class _Forward:
    """Stands in for a layer's `forward`. A copy or a pickle of the layer gets the plain method."""

    def __init__(self, layer: nn.Module, linear: Callable[..., Tensor]) -> None:
        self._layer = layer
        self._linear = linear

    def __call__(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        layer = self._layer
        if labels is not None:  # A `LinearCrossEntropy` computes its own loss.
            return type(layer).forward(layer, input, labels)
        return self._linear(input, layer.weight, layer.bias)

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (type(self._layer).forward, self._layer)
