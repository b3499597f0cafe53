"""Lets the balancing loss of a `transformers` mixture of experts be taken over the whole batch.

That loss is `experts * sum(load * probability)`, where both vectors are means over the tokens, so
it is no mean itself. But the load has no gradient. Once the whole batch's load is known, the loss
is an ordinary mean of the probabilities, and `mean_weights` can treat it like any other.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from oarlock import compat
from oarlock.engine.whole_batch.mean_tracking import MeanTracker
from oarlock.patching import Patch, Patches, with_imported_names

_FUNCTION = "load_balancing_loss_func"
_PARAMETERS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def balancing_loss_patches(source_modules: Iterable[ModuleType], tracker: MeanTracker) -> Patches:
    """Returns a context in which these Python modules' balancing losses report to the tracker."""
    source_modules = list(source_modules)
    patches = []
    for module in source_modules:
        function = vars(module).get(_FUNCTION)
        if callable(function) and list(inspect.signature(function).parameters) == _PARAMETERS:
            patches.append(Patch(module, _FUNCTION, _TrackedBalancingLoss(function, tracker)))
    return Patches(with_imported_names(patches, source_modules))


class _TrackedBalancingLoss:
    """Calls the library's function, and notes its result as a mean.

    On the first call it checks that the library's formula is the one above. If it is not, nothing
    is noted, and the trial of the layout finds that the loss depends on the cut.
    """

    def __init__(self, function: Callable[..., Tensor], tracker: MeanTracker) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        self._tracker = tracker
        self._is_standard: bool | None = None

    @compat.disable_dynamo
    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        loss = self._function(*args, **kwargs)
        if not isinstance(loss, Tensor):  # The model has returned no router logits.
            return loss
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        logits, _, top_k, mask = bound.args
        # It is computed after the forward pass, so that a recomputation saves the same tensors.
        routing = functools.cache(functools.partial(_routing, logits, top_k, mask))
        tokens = logits[0].shape[:-1].numel() if mask is None else mask.sum()
        if self._is_standard is None:
            with torch.no_grad():
                probabilities, load = _routing(logits, top_k, mask)
            ours = probabilities.dot(load) / tokens
            self._is_standard = bool(torch.isclose(ours, loss.double(), rtol=0.02))
        return self._tracker.add_mean(loss, tokens, routing) if self._is_standard else loss


def _routing(logits: Sequence[Tensor], top_k: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns a pass's `Routing`. Both vectors are averaged over the layers, and are in fp64."""
    experts = logits[0].shape[-1]
    tokens = logits[0].shape[:-1].numel()
    weights = logits[0].new_ones(tokens) if mask is None else mask.flatten()
    weights = weights.to(torch.promote_types(logits[0].dtype, torch.float32))
    totals = weights.new_zeros(experts, dtype=torch.float64)
    load = torch.zeros_like(totals)
    for layer in logits:
        probabilities = layer.reshape(tokens, experts).softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        totals = totals + (probabilities * weights[:, None]).sum(0, dtype=torch.float64)
        load = load + (chosen * weights[:, None]).sum(0, dtype=torch.float64)
    rows = weights.sum(dtype=torch.float64).clamp(min=1) * len(logits)
    return totals / rows * experts, load / len(logits)
