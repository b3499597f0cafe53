"""Calls the user's task, and turns what it returns into metrics.

A task is a function or an object that is called as `task(output, batch)`. It returns a loss, or a
dict of the loss and other metrics. Each value is turned into a total with a count, so that adding
them up over micro-batches and ranks gives the value for the whole batch, whatever the layout.
"""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from oarlock.engine.building.reference import REFERENCE
from oarlock.engine.building.task_parameters import TaskParameters
from oarlock.errors import InputError, join_names
from oarlock.metrics.metric_objects import is_metric_object, was_updated
from oarlock.metrics.values import LossTerm, Mean, PlainMean, Sum
from oarlock.random.context import Context
from oarlock.settings import TypeBlock
from oarlock.settings.blocks import Signature
from oarlock.split.tensor import whole

# The parts of a step that are timed.
PHASES = ("data", "compute", "save", "evaluate", "body")
# The keys that the engine itself writes in `metrics.jsonl`, and that a task therefore cannot use.
RECORD_KEYS = (
    *("step", "split", "samples", "weights", "grad_norm", "lr", "peak_memory", "peak_flops_share"),
    *(f"seconds/{phase}" for phase in PHASES),
)
_NO_CONTEXT = contextlib.nullcontext()


class TaskObserver(Protocol):
    """Is told of each call of the task. `oarlock check` uses one to diagnose a mismatch."""

    def before_task(self) -> None:
        """Is called just before the task."""

    def after_task(self, loss: Mean | None, samples: int) -> None:
        """Is called just after the task, with its loss over `samples` samples.

        `loss` is None if the task's loss has several terms.
        """


class Task:
    """Wraps the user's task, and checks what it declares and what it returns.

    Attributes:
        user_task: The function or the object that the `task` block has built.
        parameters: The task's own parameters, once `find_parameters` has been called.
        named_modules: From then on, every module of the task under a name such as `task.head`,
            however the task holds it. It has submodules too, but no part of the model or of a
            companion, and nothing from inside a torchmetrics object.
        modules: The values of `named_modules`.
        has_terms: Whether the loss has several terms, each with a count of its own. Such a task has
            a method `counts(batch)`.
        wants_context: Whether the task or its `counts` has a parameter named `context`.
        observer: An optional object that is told of each call.
        update: The name of the update that is being made, if the run has `updates`.
    """

    def __init__(
        self,
        block: TypeBlock,
        facts: Mapping[str, Any],
        device: torch.device,
        dtype: torch.dtype,
        updates: Sequence[str] = (),
    ) -> None:
        self.update: str | None = None
        self._updates = updates
        user_task: Any = block.build_function(2, facts)
        self.user_task = user_task
        self.observer: TaskObserver | None = None
        self.parameters: TaskParameters | None = None
        self.named_modules: dict[str, nn.Module] = {}
        self.modules: list[nn.Module] = []
        signature = Signature(getattr(user_task, "forward", user_task))
        self._takes_context = "context" in signature.parameters
        # A function may have `counts` and `coupled` too. If its block gives it arguments, it has
        # been wrapped in a partial, which hides them.
        self._unwrapped = user_task.func if isinstance(user_task, functools.partial) else user_task
        self._counts: Any = getattr(self._unwrapped, "counts", ())
        self.has_terms = callable(self._counts)
        self._counts_takes_context = (
            self.has_terms and "context" in Signature(self._counts).parameters
        )
        self.wants_context = self._takes_context or self._counts_takes_context
        for method in ("sample", "finish"):
            self._check_hook(method)
        # These are moved at once, because `prepare_model` may call them.
        for item in (user_task, *getattr(user_task, "__dict__", {}).values()):
            if isinstance(item, nn.Module):
                item.to(device)
                if dtype == torch.float64 and not is_metric_object(item):
                    item.double()

    def _check_hook(self, method: str) -> None:
        """Refuses an optional method that requires an argument which the engine does not pass."""
        hook = getattr(self.user_task, method, None) or object
        for name in Signature(hook).required():
            if name not in ("model", "context"):
                raise InputError(f"task: {method} takes '{name}', but can get model, context.")

    @property
    def coupled(self) -> Any:
        """How many samples the task says that it compares with each other: a number or "all"."""
        return getattr(self._unwrapped, "coupled", None)

    @property
    def prepares_samples(self) -> bool:
        """Whether the task has a method that changes each batch's samples before they are used."""
        return callable(getattr(self.user_task, "prepare_samples", None))

    @property
    def needs_reference(self) -> bool:
        """Whether `prepare_samples` is to get the model as it was before training."""
        return self.prepares_samples and bool(getattr(self.user_task, "needs_reference", False))

    def prepare_reference(self, name: str, module: nn.Module, facts: Mapping[str, Any]) -> None:
        """Has the task's `prepare_model` change a companion too, if that is the reference."""
        if self.needs_reference and name == REFERENCE and hasattr(self.user_task, "prepare_model"):
            self.user_task.prepare_model(module, facts)

    @property
    def is_trained(self) -> bool:
        """Whether the task has parameters of its own that are not frozen."""
        return self.parameters is not None and bool(self.parameters.trained)

    def group_size(self, batch_size: int) -> int:
        """Returns how many consecutive samples the task compares with each other in one call.

        That is the task's `coupled` attribute: 1 if it has none, and `batch_size` if it is "all".
        """
        group = self.coupled
        if group is None:
            group = 1
        elif group == "all":
            group = batch_size
        if type(group) is not int or group < 1:
            raise InputError(
                f"task: coupled is {self.coupled!r:.80}. Give a number of samples, or 'all'."
            )
        if batch_size % group:
            rounded_down = batch_size // group * group
            sizes = " or ".join(str(size) for size in (rounded_down, rounded_down + group) if size)
            raise InputError(
                f"batch.size: the task couples groups of {group} samples, which do not make "
                f"{batch_size}. Use {sizes}."
            )
        return group

    def find_parameters(self, model: nn.Module, companions: list[nn.Module]) -> TaskParameters:
        """Finds what the task holds outside these models, once its `prepare_model` has run."""
        self.parameters = TaskParameters(self.user_task, [model, *companions])
        self.named_modules = self.parameters.modules
        self.modules = list(self.named_modules.values())
        return self.parameters

    def unreturned_metrics(self) -> list[str]:
        """Returns the names of the torchmetrics objects that the task updated but did not return.

        The engine moves the state out of each metric object that the task returns. So an object
        that still has state after a step was not returned.
        """
        attributes = getattr(self.user_task, "__dict__", {})
        if isinstance(self.user_task, nn.Module):
            attributes = attributes | dict(self.user_task.named_children())
        return [
            name
            for name, value in attributes.items()
            if is_metric_object(value) and was_updated(value)
        ]

    def counts(self, batch: Any, context: Context | None) -> dict[str, Tensor | float]:
        """Calls the task's `counts`, which gives the denominator of each term of the loss.

        An example is `{"tokens": 512, "sequences": 4}`. Only a task that `has_terms` has the
        method.
        """
        extra = {"context": context} if self._counts_takes_context else {}
        counts = self._counts(batch, **extra)
        if not isinstance(counts, Mapping) or not counts:
            raise InputError("task: counts should return a dict, with a number for each loss term.")
        return {name: _as_scalar(f"the count of {name}", count) for name, count in counts.items()}

    def __call__(
        self,
        output: Any,
        batch: Any,
        context: Context | None,
        samples: int,
        counts: Mapping[str, Tensor | float] | None,
        around: contextlib.AbstractContextManager[object] = _NO_CONTEXT,
    ) -> dict[str, Any]:
        """Calls the task on the model's output for `samples` samples, and returns its metrics.

        The metrics include `loss`, as a `Mean`. For a task that `has_terms`, pass the result of
        `Task.counts` for this batch as `counts`. The metrics then have a `LossTerm` under each
        `loss/<name>` in place of `loss`. The user's code runs within the context `around`.
        """
        if self.observer is not None:
            self.observer.before_task()
        extra = {"context": context} if self._takes_context else {}
        try:
            with around:
                result = self.user_task(output, batch, **extra)
        except (TypeError, AttributeError, LookupError) as error:
            error.add_note(
                "A task gets the model's output and the whole batch. "
                f"Here the output is {_describe(output)}, and the batch is {_describe(batch)}."
            )
            raise
        if type(result) is tuple:
            raise InputError("task: it returned a tuple. Return {'loss': loss, 'a metric': value}.")
        if not isinstance(result, Mapping):
            result = {"loss": result}
        if self._updates:
            result = self._choose_loss(result)
        if "loss" not in result:
            raise InputError(f"task: it returned {join_names(result) or 'nothing'}, but no 'loss'.")
        if counts is not None or isinstance(result["loss"], Mapping):
            metrics = {str(n): as_metric(n, v, samples) for n, v in result.items() if n != "loss"}
            metrics |= _as_loss_terms(result["loss"], counts)
        else:
            metrics = {str(n): as_metric(n, v, samples) for n, v in result.items()}
            if not isinstance(metrics["loss"], Mean):
                raise InputError("task: the loss should be an oarlock.Mean or a scalar tensor.")
        if self.observer is not None:
            self.observer.after_task(metrics.get("loss"), samples)
        if self.is_trained and torch.is_grad_enabled():
            self._connect_to_output(metrics, output)
        return metrics

    def _choose_loss(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """Makes the entry that has an update's name the `loss` of that update.

        In validation each such entry is a metric, and the first stands in for a missing `loss`.
        """
        others = {name: value for name, value in result.items() if name not in self._updates}
        own = [name for name in self._updates if name in result and self.update in (name, None)]
        if not own and "loss" not in result:
            raise InputError(
                f"task: it returned {join_names(result) or 'nothing'}, but neither "
                f"'{self.update or self._updates[0]}' nor 'loss'. It returns each update's loss "
                "under the update's name, or reads context.update."
            )
        if self.update is None:
            named = {f"loss/{name}": result[name] for name in own}
            return {"loss": result["loss" if "loss" in result else own[0]], **named, **others}
        return {**others, "loss": result[self.update if own else "loss"]}

    def _connect_to_output(self, metrics: dict[str, Any], output: Any) -> None:
        """Adds a zero from the model's output to a loss of the task's own parameters alone."""
        assert self.parameters is not None
        names = [n for n, value in metrics.items() if n == "loss" or isinstance(value, LossTerm)]
        zero = self.parameters.zero_for_backward([metrics[name].total for name in names], output)
        if zero is not None:
            first = metrics[names[0]]
            metrics[names[0]] = dataclasses.replace(first, total=first.total + zero)

    def call_if_defined(self, method: str, **offered: object) -> Mapping[str, Any]:
        """Calls a method of the task if it exists, with the `offered` keywords that it accepts.

        Returns what there is to log. A result that is no mapping is logged under the method's name.
        """
        function = getattr(self.user_task, method, None)
        if function is None:
            return {}
        parameters = Signature(function).parameters
        result = function(**{name: value for name, value in offered.items() if name in parameters})
        if result is None:
            return {}
        return result if isinstance(result, Mapping) else {method: result}


def as_metric(name: str, value: Any, samples: int) -> Any:
    """Returns a value from the user as a `Mean`, a `Sum` or a torchmetrics object.

    A plain number or a scalar tensor is taken to be a mean over `samples` samples.
    """
    if name in RECORD_KEYS:
        raise InputError(f"task: records use the name '{name}' themselves. Choose another.")
    if isinstance(value, Mean):
        return Mean(_as_scalar(name, value.total), _as_scalar(name, value.count))
    if isinstance(value, Sum):
        return Sum(_as_scalar(name, value.total), value.rate)
    if not isinstance(value, Tensor) and is_metric_object(value):
        return value
    mean = _as_scalar(name, value)
    weight = _fp64_scalar(samples) if isinstance(mean, Tensor) else samples
    return PlainMean(mean * weight, samples, value)


def _as_loss_terms(totals: Any, counts: Mapping[str, Tensor | float] | None) -> dict[str, LossTerm]:
    """Pairs the total of each term of the loss with its count, and checks that the names agree."""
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
    for name, total in totals.items():
        if isinstance(total, Mean):
            raise InputError(f"task: give the term '{name}' as its total. counts has its count.")
    return {
        f"loss/{name}": LossTerm(_as_scalar(name, totals[name]), count, name)
        for name, count in counts.items()
    }


def _as_scalar(name: str, value: Any) -> Tensor | float:
    """Returns a number as a float, and a tensor of one element as a tensor of no dimensions."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = whole(value)
        return value.reshape(()) if value.ndim else value
    if isinstance(value, numbers.Real):
        return float(value)
    kind = f"has shape {list(value.shape)}" if hasattr(value, "shape") else f"is {value!r:.80}"
    raise InputError(
        f"task: '{name}' {kind}, where one number is needed. "
        "Return a scalar tensor, or oarlock.Mean(total, count) of two."
    )


@functools.lru_cache(maxsize=64)
def _fp64_scalar(number: int) -> Tensor:
    """Returns an fp64 tensor. Multiplying by it upcasts a scalar on any device, in one operator."""
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float64, device="cpu")


def _describe(value: object) -> str:
    """Describes a nested value by its structure and its tensors' shapes, for an error message."""
    if isinstance(value, Tensor):
        return f"Tensor{list(value.shape)}"
    if isinstance(value, dict):
        return "{" + join_names(f"{key!r}: {_describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({join_names(map(_describe, value))})"
    return type(value).__name__
