"""Spreads the experts of an unedited `transformers` model over the ranks of the expert axis.

The library gives the experts of most families one interface, `ALL_EXPERTS_FUNCTIONS`. Such a module
has `num_experts` networks, whose weights are stacked along the first dimension. It is called with
the tokens, the indices of each token's experts, and their weights.

A rank's part of such a module is again such a module, with fewer experts. So the library's own
`forward` runs on the tokens that a rank receives, as if each had chosen one expert with a weight of
1. Routers, shared experts and balancing losses lie outside the module, and stay as they are.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from oarlock import compat
from oarlock.nn.token_dispatch import ExpertGroup, count_tokens, mix_experts
from oarlock.patching import patch


def is_library_experts(module: nn.Module) -> bool:
    """Returns whether the module's `forward` is the one that uses `ALL_EXPERTS_FUNCTIONS`.

    If `transformers` has not been imported, no such module can exist, so it is not imported here.
    """
    library = sys.modules.get("transformers.integrations.moe")
    if library is None or not hasattr(module, "num_experts"):
        return False
    return getattr(type(module).forward, "__globals__", None) is vars(library)


def stacked_weights(module: Any) -> list[str]:
    """Returns the names of the parameters that have a part for each expert.

    Any other parameter, such as that of a norm after the experts, is shared by all of them.
    """
    parameters = module.named_parameters(remove_duplicate=False)
    return [name for name, p in parameters if p.ndim > 1 and len(p) == module.num_experts]


def why_unsplittable(module: Any, parent: nn.Module) -> str | None:
    """Returns why a rank could not run the module on its part of the `stacked_weights`."""
    # `peft` adds its adapter to a stacked weight only for the length of each call.
    is_adapted = getattr(parent, "base_layer", None) is module
    if is_adapted or any(map(parametrize.is_parametrized, module.modules())):
        return "its weights are computed, as by an adapter. Adapt the other layers only"
    stacked = stacked_weights(module)
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name not in stacked and tensor.shape[:1] == (module.num_experts,):
            return (
                f"{name} has as many entries as there are experts, and Oarlock cannot tell whether "
                "the experts share it. Use mesh.shard"
            )
    return None if stacked else "its weights are not stacked by expert. Use mesh.shard"


def routed_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the tokens, the indices and the weights of a call, whose names vary by family."""
    if not kwargs:
        return list(args)
    bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    return list(bound.args[1:])


class SpreadForward:
    """Stands in for the `forward` of a module whose `stacked_weights` are split over a group."""

    def __init__(self, module: Any, group: ExpertGroup) -> None:
        self._module = module
        self._group = group
        self._forward = module.forward
        self._count = module.num_experts
        self._weights = stacked_weights(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens, chosen, weights = routed_arguments(self._module, args, kwargs)
        # To the library, the index after the last expert means no expert.
        weights = weights.masked_fill(chosen >= self._count, 0)
        chosen = chosen.long().clamp(max=self._count - 1)
        counts = count_tokens(chosen, self._count)
        return mix_experts(self._run_own_experts, tokens, chosen, weights, counts, self._group)

    def _run_own_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Passes the first `counts[0]` rows through this rank's first expert, and so on."""
        received = len(rows)
        indices = torch.arange(len(counts), device=rows.device)
        chosen = indices.repeat_interleave(counts, output_size=received)
        if not received:
            # The library would return a constant, and this rank would miss the backward exchange.
            rows = torch.cat([rows, rows.new_ones(1, rows.shape[1])])
            chosen = indices[:1]
        with self._local_weights(), patch(self._module, num_experts=len(counts)):
            outputs = self._forward(rows, chosen[:, None], rows.new_ones(len(rows), 1))
        return outputs[:received]

    @contextlib.contextmanager
    def _local_weights(self) -> Iterator[None]:
        """Gives the module this rank's parts of its stacked weights, as plain tensors."""
        with contextlib.ExitStack() as undo:
            for name in self._weights:
                path, _, key = name.rpartition(".")
                parameters, _ = compat.parameter_and_buffer_dicts(self._module.get_submodule(path))
                undo.callback(parameters.update, {key: parameters[key]})
                parameters[key] = compat.to_local(parameters[key])
            yield
