"""Intercepts the calls of batch norm that take their statistics from their input.

It replaces PyTorch's functions and not the layers, so it also covers subclasses that have a
`forward` of their own, and code that has no layer at all.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.patching import Patch
from oarlock.split.tensor import SplitTensor, whole


class NormCall(NamedTuple):
    """The arguments of `F.batch_norm` with `training=True`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float


Handler = Callable[[NormCall], Tensor]


def _unsplit(x: Tensor) -> Tensor:
    """Gathers an input that the tensor or the context axis has split."""
    return whole(x) if isinstance(x, SplitTensor) else x


def functional_form(handler: Handler) -> Callable[..., Tensor]:
    """Returns a replacement for `F.batch_norm`, which leaves training calls to `handler`."""
    plain = F.batch_norm

    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return plain(input, running_mean, running_var, weight, bias, training, momentum, eps)
        return handler(
            NormCall(_unsplit(input), running_mean, running_var, weight, bias, momentum, eps)
        )

    return batch_norm


def _operator_form(handler: Handler) -> Callable[..., Tensor]:
    """Returns a replacement for `torch.batch_norm`, which leaves training calls to `handler`."""
    plain = torch.batch_norm

    def batch_norm(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        if not training:
            return plain(
                input, weight, bias, running_mean, running_var, False, momentum, eps, cudnn_enabled
            )
        if not torch.compiler.is_dynamo_compiling() and compat.is_fake(input):
            # The compiler is about to take PyTorch's own function into its graph, and would reuse
            # the code that it has cached for another layout. This error makes it break the graph.
            raise NotImplementedError("Batch norm has to be intercepted outside the graph.")
        return handler(
            NormCall(_unsplit(input), running_mean, running_var, weight, bias, momentum, eps)
        )

    return batch_norm


def intercepting_patches(handler: Handler) -> list[Patch]:
    """Returns patches that send every training call of batch norm to `handler`.

    `F.batch_norm` calls `torch.batch_norm`, so in eager code the patch of the latter catches every
    call. The compiler does not look inside `F.batch_norm`, so that is replaced too, in every
    module that has a name for it.
    """
    plain = F.batch_norm
    functional = functional_form(handler)
    patches = [
        Patch(module, name, functional)
        for module in list(sys.modules.values())
        if inspect.ismodule(module)
        for name, value in list(vars(module).items())
        if value is plain
    ]
    operator = Patch(torch, "batch_norm", _operator_form(handler))
    return [*patches, operator, compat.allow_single_value_in_norms()]


def adapt_sync_layers(layers: Iterable[compat.BatchNorm]) -> list[Patch]:
    """Makes each `nn.SyncBatchNorm` an ordinary layer.

    Its own `forward` needs a GPU, and knows nothing of the mesh's axes. A subclass that overrides
    `forward` has to keep it, so for that the result has a patch, to be applied during passes.
    """
    patches = []
    for layer in layers:
        if type(layer).forward is nn.SyncBatchNorm.forward:
            vars(layer).setdefault("forward", functools.partial(compat.BatchNorm.forward, layer))
        elif isinstance(layer, nn.SyncBatchNorm):
            patches = [Patch(nn.SyncBatchNorm, "forward", compat.BatchNorm.forward)]
    return patches


def find_caller(module_ids: Container[int]) -> int | None:
    """Returns the `id` of the innermost of these modules whose `forward` is running.

    Reading the stack costs nothing until it is needed, whereas hooks would run in every pass.
    """
    frame: Any = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and code.co_name in ("forward", "__call__"):
            caller = id(frame.f_locals.get("self"))
            if caller in module_ids:
                return caller
        frame = frame.f_back
    return None
