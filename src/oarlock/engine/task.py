"""Calls the user's task, and reads what it returns as totals with counts."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.errors import InputError, listing
from oarlock.metrics.objects import is_metric_object
from oarlock.metrics.values import Mean, Sum
from oarlock.random.context import Context
from oarlock.settings import Block
from oarlock.settings.arguments import Signature

RECORD_KEYS = ("step", "split", "samples", "grad_norm", "lr")


class Task:
    def __init__(
        self, block: Block, facts: Mapping[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.object: Any = block.build_function(2, facts)
        signature = Signature(getattr(self.object, "forward", self.object))
        self.wants_context = "context" in signature.parameters
        held = [self.object, *getattr(self.object, "__dict__", {}).values()]
        self.modules = [item for item in held if isinstance(item, nn.Module)]
        for method in ("sample", "finish"):
            needs = Signature(getattr(self.object, method, None) or object).required()
            if unknown := [name for name in needs if name not in ("model", "context")]:
                raise InputError(
                    f"task: {method} takes '{unknown[0]}', but can get model, context."
                )
        for module in self.modules:
            module.to(device)
            if dtype == torch.float64 and not is_metric_object(module):
                module.double()

    def untrained_parameters(self, model: nn.Module) -> list[str]:
        trained = set(model.parameters())
        found = (entry for module in self.modules for entry in module.named_parameters())
        return list({name: None for name, p in found if p.requires_grad and p not in trained})

    def __call__(
        self, output: Any, batch: Any, context: Context | None, samples: int
    ) -> dict[str, Any]:
        extra = {"context": context} if self.wants_context else {}
        result = self.object(output, batch, **extra)
        if not isinstance(result, Mapping):
            result = {"loss": result}
        if "loss" not in result:
            raise InputError(f"task: it returned {listing(result) or 'nothing'}, but no 'loss'.")
        metrics = {str(name): as_metric(name, value, samples) for name, value in result.items()}
        if not isinstance(metrics["loss"], Mean):
            raise InputError("task: the loss should be an oarlock.Mean or a scalar tensor.")
        return metrics

    def call_if_defined(self, method: str, **offered: Any) -> Mapping[str, Any]:
        """Passes the offered values that the method names. It may return things to log."""
        function = getattr(self.object, method, None)
        if function is None:
            return {}
        signature = Signature(function)
        result = function(**{n: value for n, value in offered.items() if n in signature.parameters})
        return result if isinstance(result, Mapping) else {} if result is None else {method: result}


def as_metric(name: str, value: Any, samples: int) -> Any:
    if name in RECORD_KEYS:
        raise InputError(f"task: records use the name '{name}' themselves. Choose another.")
    if isinstance(value, Mean):
        return Mean(_scalar(name, value.total), _scalar(name, value.count))
    if isinstance(value, Sum):
        return Sum(_scalar(name, value.total), value.rate)
    if is_metric_object(value):
        return value
    mean = _scalar(name, value)
    return Mean((mean.double() if isinstance(mean, Tensor) else mean) * samples, samples)


def _scalar(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(()) if value.ndim else value
    if isinstance(value, numbers.Real):
        return float(value)
    kind = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is {value!r:.80}"
    raise InputError(
        f"task: '{name}' {kind}, where one number is needed. "
        "Return a scalar tensor, or oarlock.Mean(total, count) of two."
    )
