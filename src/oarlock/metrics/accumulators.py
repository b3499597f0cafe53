"""Adds up metrics on the device, and reads them only when a record is due."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.distributed import scalars
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.metrics import metric_objects
from oarlock.metrics.values import LossTerm, Mean, Sum

RankTotals = tuple[dict[str, tuple[str, Any, Any]], dict[str, metric_objects.States]]


class Accumulator:
    """A running sum in fp64. Adding to it launches nothing until many terms have gathered."""

    def __init__(self, start: float = 0.0) -> None:
        self._number = start
        self._tensors: list[Tensor] = []

    def add(self, term: Tensor | float | list[float]) -> None:
        if isinstance(term, list):
            term = torch.tensor(term, dtype=torch.float64, device="cpu")
        if not isinstance(term, Tensor):
            self._number += term
            return
        if not term.ndim and scalars.is_free_to_read(term.device):
            self._number += term.item()
            return
        self._tensors.append(term.detach())
        if len(self._tensors) >= 256:
            self._tensors = [self._sum(term.device)]

    def _sum(self, device: torch.device) -> Tensor:
        terms = [scalars.as_tensor(term, device) for term in self._tensors]
        return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0)

    def as_tensor(self, device: torch.device) -> Tensor:
        if not self._tensors:
            return scalars.as_tensor(self._number, device)
        return self._sum(device) + self._number if self._number else self._sum(device)

    def as_scalar(self, device: torch.device) -> scalars.Scalar:
        return self.as_tensor(device) if self._tensors else self._number

    def terms(self) -> tuple[float, list[Any]]:
        """Not their sum, which would round differently from that of an unbroken run."""
        return self._number, [term.tolist() for term in self._tensors]

    def extend(self, state: tuple[float, list[Any]], device: torch.device) -> None:
        number, terms = state
        self._number += number
        self._tensors += torch.tensor(terms, dtype=torch.float64, device=device).unbind()

    def read(self) -> Any:
        """A number, or for a sum of vectors a list. It waits for the device."""
        return self.as_tensor(self._tensors[0].device).tolist() if self._tensors else self._number


def reset_metric_objects(metrics: Mapping[str, Any]) -> None:
    for value in metrics.values():
        if not isinstance(value, Mean | Sum):
            value.reset()


class MetricTotals:
    """The metrics of one split, since they were last read. Ranks need not have the same names."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[str, Accumulator, Accumulator]] = {}
        self._objects: dict[str, metric_objects.MetricObjectStates] = {}

    def add(self, metrics: Mapping[str, Any], is_copy: bool = False) -> None:
        """A copy of what another rank has does not count."""
        for name, value in () if is_copy else metrics.items():
            if isinstance(value, Mean):
                self._add(
                    name,
                    "term" if isinstance(value, LossTerm) else "mean",
                    value.total,
                    value.count,
                )
            elif isinstance(value, Sum):
                self._add(name, "rate" if value.rate else "sum", value.total, 0)
            else:
                self._objects.setdefault(name, metric_objects.MetricObjectStates()).take(value)
        reset_metric_objects(metrics)  # Only now, because one object may stand under two names.

    def _add(self, name: str, kind: str, total: Tensor | float, count: Tensor | float) -> None:
        if name not in self._sums:
            self._sums[name] = (kind, Accumulator(), Accumulator())
        known, totals, counts = self._sums[name]
        if known != kind:
            raise InputError(f"task: '{name}' was a {known} before, and is a {kind} now.")
        totals.add(total)
        counts.add(count)

    def state_dict(self) -> dict[str, Any]:
        sums = {name: (kind, a.terms(), b.terms()) for name, (kind, a, b) in self._sums.items()}
        return {"sums": sums, "objects": {n: parts.on_host() for n, parts in self._objects.items()}}

    def merge_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        for name, (kind, totals, counts) in state["sums"].items():
            self._add(name, kind, 0, 0)
            self._sums[name][1].extend(totals, device)
            self._sums[name][2].extend(counts, device)
        for name, states in state["objects"].items():
            self._objects.setdefault(name, metric_objects.MetricObjectStates()).extend(states)

    def rank_totals(self) -> RankTotals:
        """This rank's. It waits for the device."""
        sums = {n: (kind, a.read(), b.read()) for n, (kind, a, b) in self._sums.items()}
        return sums, {name: parts.on_host() for name, parts in self._objects.items()}

    @staticmethod
    def _joined(shares: Sequence[RankTotals]) -> "MetricTotals":
        whole = MetricTotals()
        for their_sums, their_states in shares:
            for name, entry in their_sums.items():
                whole._add(name, *entry)
            for name, state in their_states.items():
                whole._objects.setdefault(name, metric_objects.MetricObjectStates()).extend(state)
        return whole

    def compute_and_reset(
        self, mesh: Mesh, seconds: float | None = None, shares: Sequence[RankTotals] = ()
    ) -> dict[str, Any]:
        """The values over all ranks, which all call this together. Starts the totals afresh.

        A caller that gathers something else anyway can bring every rank's share with it.
        """
        whole = self._joined(shares or mesh.all_gather_object(self.rank_totals()))
        values: dict[str, Any] = {}
        terms = []
        for name, (kind, totals, counts) in whole._sums.items():
            total = totals.read()
            count = counts.read()
            values[name] = (
                total if kind in ("sum", "rate") else total / count if count else math.nan
            )
            terms += [values[name]] if kind == "term" and count else []
            if kind == "rate" and seconds:
                values[f"{name}_per_second"] = total / seconds
        if any(kind == "term" for kind, _, _ in whole._sums.values()):
            values["loss"] = sum(terms) if terms else math.nan
        if whole._objects:
            # A rank that had no samples has no object to compute with.
            mine: dict[str, Any] = {}
            for name, parts in self._objects.items():
                mine |= parts.compute(name, whole._objects[name])
            for theirs in mesh.all_gather_object(mine):
                values |= theirs
        self._sums = {}
        self._objects = {}
        return values
