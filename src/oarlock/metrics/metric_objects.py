"""torchmetrics objects, merged over micro-batches as torchmetrics merges them over ranks."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# For each state of each metric within the object, what every micro-batch left in it.
States = dict[str, list[Any]]


def is_metric_object(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def was_updated(metric: Any) -> bool:
    """Whether it has been updated since it was last reset."""
    return any(getattr(module, "update_called", False) for module in metric.modules())


def _states(metric: Any) -> Iterator[tuple[str, Any, str]]:
    """Each state's key, with the metric that holds it and its name there."""
    library = sys.modules["torchmetrics"]
    if isinstance(metric, library.MetricCollection):
        metric.values(copy_state=False)  # Members that share state get it only when asked for.
    for path, module in metric.named_modules():
        if isinstance(module, library.Metric):
            yield from ((f"{path}.{name}", module, name) for name in module.metric_state)


def _merged(owner: Any, name: str, parts: list[Any]) -> Any:
    is_list = isinstance(parts[0], list)
    joined = [item for part in parts for item in part] if is_list else torch.stack(parts)
    reduce = owner._reductions[name]
    return reduce(joined) if reduce and len(joined) else joined


def _moved(part: Any, device: torch.device | str) -> Any:
    if isinstance(part, list):
        return [_moved(item, device) for item in part]
    return part.detach().to(device, copy=True) if isinstance(part, Tensor) else part


class MetricObjectStates:
    """Takes over what the task's object has seen, so one object can serve both splits."""

    def __init__(self) -> None:
        self._metric: Any = None
        self._states: States = {}

    def take(self, metric: Any) -> None:
        from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

        self._metric = metric
        for key, owner, name in _states(metric):
            parts = self._states.setdefault(key, [])
            parts.append(_moved(getattr(owner, name), owner.device))
            foldable = owner._reductions[name] in (dim_zero_sum, dim_zero_max, dim_zero_min)
            if foldable and len(parts) > 1 and isinstance(parts[0], Tensor):
                parts[:] = [_merged(owner, name, _moved(parts, owner.device))]

    def on_host(self) -> States:
        return {key: _moved(parts, "cpu") for key, parts in self._states.items()}

    def extend(self, states: States) -> None:
        for key, parts in states.items():
            self._states.setdefault(key, []).extend(parts)

    def compute(self, name: str, whole: "MetricObjectStates") -> dict[str, Any]:
        """The record's entries, from the states of all ranks."""
        if self._metric is None:  # All that it has is from before a resume.
            return {}
        metric = copy.deepcopy(self._metric)
        for key, owner, state in _states(metric):
            setattr(owner, state, _merged(owner, state, _moved(whole._states[key], owner.device)))
        for module in metric.modules():
            if hasattr(module, "_to_sync"):
                module._to_sync = False
                module._update_count = 1
                module._computed = None
        return _entries(name, metric.compute())


def _entries(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping | tuple | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for part, item in items for k, v in _entries(f"{name}/{part}", item).items()}
    return {name: value.squeeze().tolist() if isinstance(value, Tensor) else value}
