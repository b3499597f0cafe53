"""What the axes need in order to try a model before the run: arguments, and a copy."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_META = torch.device("meta")


class ForwardArguments(NamedTuple):
    """The arguments of one call of the model's `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# Given a device, returns a context manager that yields the arguments for a trial on that device.
ArgumentsFactory = Callable[[torch.device], contextlib.AbstractContextManager[ForwardArguments]]


def try_meta_copy(model: nn.Module) -> nn.Module | None:
    """Returns a copy of the model on the meta device, or None if it cannot be copied."""
    try:
        return _meta_copy(model)
    except Exception:
        return None


def _meta_copy(model: nn.Module) -> nn.Module:
    """Copies the model to the meta device."""
    # `deepcopy` uses `memo[id(x)]` as the copy of `x`, and so does not copy that tensor's data.
    memo: dict[int, Tensor] = {
        id(p): nn.Parameter(p.detach().to(_META), p.requires_grad) for p in model.parameters()
    }
    memo |= {id(buffer): buffer.to(_META) for buffer in model.buffers()}
    # A computed attribute, such as the weight under the older weight_norm, refuses to be copied.
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().to(_META)
    return copy.deepcopy(model, memo)
