"""Adds up a task's metrics on the device, and reads them only when they are logged.

The values that are logged together, for training or for validation, are called a record. Reading a
tensor makes the host wait for an accelerator, so nothing here reads one between two records, except
to save a checkpoint.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch import Tensor

from oarlock.distributed import scalars
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.metrics.metric_objects import (
    MetricObjectStates,
    States,
    gather_states,
    is_metric_object,
)
from oarlock.metrics.values import LossTerm, Mean, Sum

MetricKind = Literal["mean", "term", "sum", "rate"]
"""Stands for a `Mean`, a `LossTerm`, a `Sum`, or a `Sum` with `rate`."""
Total = float | list[float]
"""A sum that has been read. It is a list if the terms were vectors."""
AccumulatorState = tuple[float, list[Total]]
RankTotals = tuple[dict[str, tuple[MetricKind, Total, Total]], dict[str, States]]
"""One rank's metrics on the host, as two dicts by the metric's name.

The first has the kind, total and count of each `Mean` and `Sum`. The second has the states of each
torchmetrics object.
"""

_MAX_PENDING_TENSORS = 256


class Accumulator:
    """A running sum in fp64, of numbers and tensors.

    Tensors on an accelerator are kept in a list, so that `add` usually launches no kernel. The list
    is summed when it reaches `_MAX_PENDING_TENSORS`.
    """

    def __init__(self, start: float = 0.0) -> None:
        self._number = start
        self._tensors: list[Tensor] = []

    def add(self, term: Tensor | Total) -> None:
        """Adds a scalar or a vector to the sum."""
        if isinstance(term, list):
            term = torch.tensor(term, dtype=torch.float64, device="cpu")
        if not isinstance(term, Tensor):
            self._number += term
            return
        if not term.ndim and scalars.is_free_to_read(term.device):
            self._number += term.item()
            return
        self._tensors.append(term.detach())
        if len(self._tensors) >= _MAX_PENDING_TENSORS:
            self._tensors = [self._sum_tensors(term.device)]

    def add_sum(self, other: "Accumulator") -> None:
        """Adds what another accumulator has summed."""
        self._number += other._number
        for term in other._tensors:
            self.add(term)

    def _sum_tensors(self, device: torch.device) -> Tensor:
        terms = [scalars.as_tensor(term, device) for term in self._tensors]
        return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)

    def as_tensor(self, device: torch.device) -> Tensor:
        """Returns the sum as a tensor on the device, without waiting for the device."""
        if not self._tensors:
            return scalars.as_tensor(self._number, device)
        total = self._sum_tensors(device)
        return total + self._number if self._number else total

    def as_scalar(self, device: torch.device) -> scalars.Scalar:
        """Returns the sum as a number if it is known on the host, and as a tensor otherwise."""
        return self.as_tensor(device) if self._tensors else self._number

    def read(self) -> Any:
        """Waits for the device, and returns the sum as a number, or as a list for vectors."""
        if not self._tensors:
            return self._number
        return self.as_tensor(self._tensors[0].device).tolist()

    def state(self) -> AccumulatorState:
        """Returns the terms as plain data, for a checkpoint.

        They are not summed first, because a resumed run would then round differently from a run
        that was never interrupted.
        """
        return self._number, [term.tolist() for term in self._tensors]

    def merge_state(self, state: AccumulatorState, device: torch.device) -> None:
        """Adds the terms that `state` returned."""
        number, terms = state
        self._number += number
        self._tensors += torch.tensor(terms, dtype=torch.float64, device=device).unbind()


class _MetricSums(NamedTuple):
    kind: MetricKind
    totals: Accumulator
    counts: Accumulator


class MetricTotalsState(TypedDict):
    """The form in which a checkpoint holds the metrics since the last record."""

    sums: dict[str, tuple[MetricKind, AccumulatorState, AccumulatorState]]
    objects: dict[str, States]


def reset_metric_objects(metrics: Mapping[str, Any]) -> None:
    """Resets the torchmetrics objects among a task's metrics."""
    for value in metrics.values():
        if not isinstance(value, Mean | Sum):
            value.reset()


class MetricTotals:
    """Accumulates the metrics of training, or of validation, from one record to the next.

    The ranks need not report the same metrics.
    """

    def __init__(self) -> None:
        self._sums: dict[str, _MetricSums] = {}
        self._objects: dict[str, MetricObjectStates] = {}

    def add(self, metrics: Mapping[str, Any], is_copy: bool = False) -> None:
        """Adds one micro-batch's metrics, and resets the torchmetrics objects among them.

        Args:
            metrics: For each name, a `Mean`, a `Sum` or a torchmetrics object.
            is_copy: Whether another rank adds these same metrics, as under tensor parallelism. They
                are then not added here, but the torchmetrics objects are still reset.
        """
        for metric in filter(is_metric_object, metrics.values()):
            gather_states(metric)
        if not is_copy:
            for name, value in metrics.items():
                if isinstance(value, Mean):
                    is_term = isinstance(value, LossTerm)
                    self._add(name, "term" if is_term else "mean", value.total, value.count)
                elif isinstance(value, Sum):
                    self._add(name, "rate" if value.rate else "sum", value.total, 0)
                else:
                    self._object_states(name).add(value)
        # The objects are reset only now, because one object may stand under two names.
        reset_metric_objects(metrics)

    def add_totals(self, other: "MetricTotals") -> None:
        """Adds the metrics that another object has accumulated."""
        for name, (kind, totals, counts) in other._sums.items():
            sums = self._sums_of(name, kind)
            sums.totals.add_sum(totals)
            sums.counts.add_sum(counts)
        for name, states in other._objects.items():
            self._object_states(name).add_states(states)

    def add_update(self, other: "MetricTotals", update: str, is_main: bool) -> None:
        """Adds the metrics of one of several updates. Only the main one's loss counts as `loss`."""
        renamed = MetricTotals()
        renamed._objects = other._objects
        for name, sums in other._sums.items():
            is_loss = name == "loss" or sums.kind == "term"
            if is_loss:
                renamed._sums[name.replace("loss", f"loss/{update}", 1)] = sums._replace(
                    kind="mean"
                )
            if is_main or not is_loss:
                renamed._sums[name] = sums
        self.add_totals(renamed)

    def _add(
        self, name: str, kind: MetricKind, total: Tensor | Total, count: Tensor | Total
    ) -> None:
        _, totals, counts = self._sums_of(name, kind)
        totals.add(total)
        counts.add(count)

    def _sums_of(self, name: str, kind: MetricKind) -> _MetricSums:
        if name not in self._sums:
            self._sums[name] = _MetricSums(kind, Accumulator(), Accumulator())
        sums = self._sums[name]
        if sums.kind != kind:
            raise InputError(f"task: '{name}' was a {sums.kind} before, and is a {kind} now.")
        return sums

    def drop_objects(self) -> None:
        """Forgets the torchmetrics objects, and keeps the sums."""
        self._objects = {}

    def _object_states(self, name: str) -> MetricObjectStates:
        return self._objects.setdefault(name, MetricObjectStates())

    def _objects_on_host(self) -> dict[str, States]:
        return {name: states.on_host() for name, states in self._objects.items()}

    def state_dict(self) -> MetricTotalsState:
        """Returns this rank's metrics since the last record, for a checkpoint."""
        sums = {
            name: (kind, totals.state(), counts.state())
            for name, (kind, totals, counts) in self._sums.items()
        }
        return {"sums": sums, "objects": self._objects_on_host()}

    def merge_state_dict(self, state: MetricTotalsState, device: torch.device) -> None:
        """Adds the metrics that one rank's `state_dict` has saved.

        After a change of layout, a rank may call this for several of the saved ranks.
        """
        for name, (kind, totals, counts) in state["sums"].items():
            self._add(name, kind, 0, 0)
            self._sums[name].totals.merge_state(totals, device)
            self._sums[name].counts.merge_state(counts, device)
        for name, states in state["objects"].items():
            self._object_states(name).extend(states)

    def rank_totals(self) -> RankTotals:
        """Returns this rank's totals in a form to send to the others. It waits for the device."""
        sums = {
            name: (kind, totals.read(), counts.read())
            for name, (kind, totals, counts) in self._sums.items()
        }
        return sums, self._objects_on_host()

    def compute_and_reset(
        self, mesh: Mesh, seconds: float | None = None, shares: Sequence[RankTotals] = ()
    ) -> dict[str, Any]:
        """Returns each metric's value over all ranks, and starts the totals afresh.

        All ranks have to call this together.

        Args:
            mesh: The ranks over which to add up.
            seconds: The time that the totals cover. If it is given, each `Sum` with `rate` also
                gets an entry `<name>_per_second`.
            shares: Every rank's `rank_totals()`, which by default are gathered here. A caller that
                runs an all-gather anyway can include them in it, which saves a collective.
        """
        merged = MetricTotals()
        for sums, objects in shares or mesh.all_gather_object(self.rank_totals()):
            for name, (kind, total, count) in sums.items():
                merged._add(name, kind, total, count)
            for name, states in objects.items():
                merged._object_states(name).extend(states)
        values = merged._compute_sums(seconds)
        if merged._objects:
            # A rank that had no samples has no torchmetrics object to compute with, so the ranks
            # that have one send their results to all.
            computed: dict[str, Any] = {}
            for name, own_states in self._objects.items():
                computed |= own_states.compute(name, merged._objects[name])
            for rank_values in mesh.all_gather_object(computed):
                values |= rank_values
        self._sums = {}
        self._objects = {}
        return values

    def _compute_sums(self, seconds: float | None) -> dict[str, Any]:
        """Returns the value of each `Mean` and `Sum`, and a `loss` if there are loss terms."""
        values: dict[str, Any] = {}
        loss_terms = []
        for name, (kind, totals, counts) in self._sums.items():
            total = totals.read()
            count = counts.read()
            if kind in ("sum", "rate"):
                values[name] = total
            else:
                values[name] = total / count if count else math.nan
            if kind == "term" and count:
                loss_terms.append(values[name])
            if kind == "rate" and seconds:
                values[f"{name}_per_second"] = total / seconds
        if any(sums.kind == "term" for sums in self._sums.values()):
            values["loss"] = sum(loss_terms) if loss_terms else math.nan
        return values
