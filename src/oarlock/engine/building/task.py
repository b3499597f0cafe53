"""Calls the user's task, and reads what it returns as totals with counts."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.errors import InputError, join_names
from oarlock.metrics.metric_objects import is_metric_object, was_updated
from oarlock.metrics.values import LossTerm, Mean, Sum
from oarlock.random.context import Context
from oarlock.settings import TypeBlock
from oarlock.settings.blocks import Signature

PHASES = ("data", "compute", "save", "evaluate", "body")
RECORD_KEYS = (
    *("step", "split", "samples", "weights", "grad_norm", "lr", "peak_memory", "peak_flops_share"),
    *(f"seconds/{phase}" for phase in PHASES),
)


class Task:
    def __init__(
        self, block: TypeBlock, facts: Mapping[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.user_task: Any = block.build_function(2, facts)
        signature = Signature(getattr(self.user_task, "forward", self.user_task))
        self._takes_context = "context" in signature.parameters
        # A function may have these attributes too, and may have been given arguments.
        declared = (
            self.user_task.func if isinstance(self.user_task, functools.partial) else self.user_task
        )
        self._declared = declared
        self._counts: Any = getattr(declared, "counts", ())
        self.has_terms = callable(self._counts)
        self._counts_take_context = (
            self.has_terms and "context" in Signature(self._counts).parameters
        )
        self.wants_context = self._takes_context or self._counts_take_context
        held = [self.user_task, *getattr(self.user_task, "__dict__", {}).values()]
        self.modules = [item for item in held if isinstance(item, nn.Module)]
        for method in ("sample", "finish"):
            needs = Signature(getattr(self.user_task, method, None) or object).required()
            if unknown := [name for name in needs if name not in ("model", "context")]:
                raise InputError(
                    f"task: {method} takes '{unknown[0]}', but can get model, context."
                )
        for module in self.modules:
            module.to(device)
            if dtype == torch.float64 and not is_metric_object(module):
                module.double()

    @property
    def coupled(self) -> Any:
        return getattr(self._declared, "coupled", None)

    def check_no_own_parameters(self, model: nn.Module) -> None:
        trained = set(model.parameters())
        found = (entry for module in self.modules for entry in module.named_parameters())
        if names := {name: None for name, p in found if p.requires_grad and p not in trained}:
            raise InputError(
                f"task: it has parameters ({join_names(names)}), but only the model's are trained. "
                "Move them into the model, or freeze them with requires_grad_(False)."
            )

    def unreturned(self) -> list[str]:
        """After a step, its torchmetrics objects whose state the run has not taken over."""
        held = getattr(self.user_task, "__dict__", {})
        held = held | dict(
            self.user_task.named_children() if isinstance(self.user_task, nn.Module) else ()
        )
        return [name for name, item in held.items() if is_metric_object(item) and was_updated(item)]

    def group_size(self, batch_size: int) -> int:
        """How many consecutive samples it needs together."""
        group = 1 if self.coupled is None else batch_size if self.coupled == "all" else self.coupled
        if type(group) is not int or group < 1:
            raise InputError(
                f"task: coupled is {self.coupled!r:.80}. Give a number of samples, or 'all'."
            )
        if batch_size % group:
            below = batch_size // group * group
            sizes = " or ".join(str(size) for size in (below, below + group) if size)
            raise InputError(
                f"batch.size: the task couples groups of {group} samples, which do not make "
                f"{batch_size}. Use {sizes}."
            )
        return group

    def counts(self, batch: Any, context: Context | None) -> dict[str, Tensor | float]:
        found = self._counts(batch, **({"context": context} if self._counts_take_context else {}))
        if not isinstance(found, Mapping) or not found:
            raise InputError("task: counts should return a dict, with a number for each loss term.")
        return {name: _scalar(f"the count of {name}", count) for name, count in found.items()}

    def __call__(
        self,
        output: Any,
        batch: Any,
        context: Context | None,
        samples: int,
        counts: Mapping[str, Tensor | float] | None,
    ) -> dict[str, Any]:
        """With `counts`, the result has the loss's terms in place of the loss."""
        extra = {"context": context} if self._takes_context else {}
        try:
            result = self.user_task(output, batch, **extra)
        except (TypeError, AttributeError, LookupError) as error:
            error.add_note(
                "A task gets the model's output and the whole batch. "
                f"Here the output is {_outline(output)}, and the batch is {_outline(batch)}."
            )
            raise
        if type(result) is tuple:
            raise InputError("task: it returned a tuple. Return {'loss': loss, 'a metric': value}.")
        if not isinstance(result, Mapping):
            result = {"loss": result}
        if "loss" not in result:
            raise InputError(f"task: it returned {join_names(result) or 'nothing'}, but no 'loss'.")
        if counts is not None or isinstance(result["loss"], Mapping):
            others = {str(n): as_metric(n, v, samples) for n, v in result.items() if n != "loss"}
            return others | _terms(result["loss"], counts)
        metrics = {str(name): as_metric(name, value, samples) for name, value in result.items()}
        if not isinstance(metrics["loss"], Mean):
            raise InputError("task: the loss should be an oarlock.Mean or a scalar tensor.")
        return metrics

    def call_if_defined(self, method: str, **offered: Any) -> Mapping[str, Any]:
        """Passes the offered values that the method names. It may return things to log."""
        function = getattr(self.user_task, method, None)
        if function is None:
            return {}
        signature = Signature(function)
        result = function(**{n: value for n, value in offered.items() if n in signature.parameters})
        return result if isinstance(result, Mapping) else {} if result is None else {method: result}


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"Tensor{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + join_names(f"{key!r}: {_outline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({join_names(map(_outline, value))})"
    return type(value).__name__


def _terms(totals: Any, counts: Mapping[str, Tensor | float] | None) -> dict[str, LossTerm]:
    if counts is None:
        raise InputError(
            "task: a loss of several terms needs a method counts(batch), which returns how many "
            f"things each is a sum over: {join_names(totals)}."
        )
    if not isinstance(totals, Mapping) or totals.keys() != counts.keys():
        found = join_names(totals) if isinstance(totals, Mapping) else "no terms"
        raise InputError(
            f"task: counts gave {join_names(counts)}, but the loss has {found}. "
            "Return {'loss': {name: total, ...}}, with the same names."
        )
    if means := [name for name, total in totals.items() if isinstance(total, Mean)]:
        raise InputError(f"task: give the term '{means[0]}' as its total. counts has its count.")
    return {f"loss/{n}": LossTerm(_scalar(n, totals[n]), count, n) for n, count in counts.items()}


def as_metric(name: str, value: Any, samples: int) -> Any:
    if name in RECORD_KEYS:
        raise InputError(f"task: records use the name '{name}' themselves. Choose another.")
    if isinstance(value, Mean):
        return Mean(_scalar(name, value.total), _scalar(name, value.count))
    if isinstance(value, Sum):
        return Sum(_scalar(name, value.total), value.rate)
    if not isinstance(value, Tensor) and is_metric_object(value):
        return value
    mean = _scalar(name, value)
    return Mean(mean * (_in_fp64(samples) if isinstance(mean, Tensor) else samples), samples)


@functools.lru_cache(maxsize=64)
def _in_fp64(number: int) -> Tensor:
    """A product with it widens a scalar on any device, in one operator."""
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float64, device="cpu")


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
