"""Accumulates the torchmetrics objects that a task returns.

After each micro-batch the object's state is copied out, and the object is reset. The copies from
all micro-batches and ranks are later merged in the way that torchmetrics merges the states of
ranks. torchmetrics is imported only if the user's code has imported it.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock.split.tensor import all_whole

States = dict[str, list[Any]]
"""Maps each state variable of a torchmetrics object to the values it had after micro-batches."""


def is_metric_object(value: object) -> bool:
    """Returns whether the value is a torchmetrics `Metric` or `MetricCollection`."""
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def was_updated(metric: Any) -> bool:
    """Returns whether a metric object has been updated since it was last reset."""
    return any(getattr(module, "update_called", False) for module in metric.modules())


def gather_states(metric: Any) -> None:
    """Gathers any state that the tensor and context axes have left split, on all their ranks."""
    for _, owner, name in _named_states(metric):
        setattr(owner, name, all_whole(getattr(owner, name)))


class MetricObjectStates:
    """Collects the states of one metric object over many micro-batches.

    The states are kept here and not in the object, so that a task can use one object for both
    training and validation.
    """

    def __init__(self) -> None:
        self._metric: Any = None
        self._states: States = {}

    def add(self, metric: Any) -> None:
        """Copies the object's present state. The caller resets the object afterwards."""
        self._metric = metric
        for key, owner, name in _named_states(metric):
            self._append(key, owner, name, [_copy_to(getattr(owner, name), owner.device)])

    def add_states(self, other: "MetricObjectStates") -> None:
        """Adds the states that another collection has been given by `add`."""
        self._metric = other._metric
        for key, owner, name in _named_states(other._metric):
            self._append(key, owner, name, other._states[key])

    def _append(self, key: str, owner: Any, name: str, new_values: list[Any]) -> None:
        from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

        values = self._states.setdefault(key, [])
        values += new_values
        # A sum, a maximum or a minimum can be taken in stages, so the values are reduced to one at
        # once, which saves memory.
        is_associative = owner._reductions[name] in (dim_zero_sum, dim_zero_max, dim_zero_min)
        if is_associative and len(values) > 1 and isinstance(values[0], Tensor):
            values[:] = [_reduce_state(owner, name, _copy_to(values, owner.device))]

    def on_host(self) -> States:
        """Returns a copy of the collected states on the CPU, to save or to send."""
        return {key: _copy_to(values, "cpu") for key, values in self._states.items()}

    def extend(self, states: States) -> None:
        """Adds states that `on_host` returned, on another rank or before a resume."""
        for key, values in states.items():
            self._states.setdefault(key, []).extend(values)

    def compute(self, name: str, merged: "MetricObjectStates") -> dict[str, Any]:
        """Computes the metric from the states of all ranks, and returns the values to log, by name.

        The result is empty if `add` has not been called on this rank, which then has no object to
        compute with. That happens when all of the rank's states came from a checkpoint.

        Args:
            name: The name under which the task returned the object.
            merged: The states of all ranks.
        """
        if self._metric is None:
            return {}
        metric = copy.deepcopy(self._metric)
        for key, owner, state_name in _named_states(metric):
            values = _copy_to(merged._states[key], owner.device)
            setattr(owner, state_name, _reduce_state(owner, state_name, values))
        for module in metric.modules():
            if hasattr(module, "_to_sync"):
                # The state is merged already, so `compute` must not sync, warn or use its cache.
                module._to_sync = False
                module._update_count = 1
                module._computed = None
        return _flatten_result(name, metric.compute())


def _named_states(metric: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields a unique key for each state in the object, the metric that owns it, and its name."""
    library = sys.modules["torchmetrics"]
    if isinstance(metric, library.MetricCollection):
        # A collection updates only one of the metrics that have the same state. The other metrics
        # get that state only when `values` is called.
        metric.values(copy_state=False)
    for path, module in metric.named_modules():
        if isinstance(module, library.Metric):
            for name in module.metric_state:
                yield f"{path}.{name}", module, name


def _reduce_state(owner: Any, name: str, values: list[Any]) -> Any:
    """Merges several values of a state, with the reduction that its metric has declared for it."""
    is_list_state = isinstance(values[0], list)
    joined = [item for value in values for item in value] if is_list_state else torch.stack(values)
    reduce = owner._reductions[name]
    return reduce(joined) if reduce and len(joined) else joined


def _copy_to(value: Any, device: torch.device | str) -> Any:
    """Returns a detached copy on the device of a tensor, or of the tensors in nested lists."""
    if isinstance(value, list):
        return [_copy_to(item, device) for item in value]
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


def _flatten_result(name: str, result: object) -> dict[str, Any]:
    """Turns a metric's result into plain values, with nested ones under names like `name/key`."""
    if isinstance(result, Mapping | tuple | list):
        items = result.items() if isinstance(result, Mapping) else enumerate(result)
        entries: dict[str, Any] = {}
        for key, item in items:
            entries |= _flatten_result(f"{name}/{key}", item)
        return entries
    return {name: result.squeeze().tolist() if isinstance(result, Tensor) else result}
