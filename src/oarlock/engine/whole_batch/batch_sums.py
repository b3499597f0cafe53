"""Adds up, over all passes and ranks, what the means in a task's results were taken over."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.distributed import scalars
from oarlock.distributed.scalars import Scalar
from oarlock.engine.whole_batch.mean_notes import Formula, Note, Site, Term

CountKey = tuple[str, Site | None]
"""A metric's name and a term's site. The site is None if no pass has more than that one term."""


class Scored(NamedTuple):
    """A scalar that the task has returned for one pass, with its weight.

    If the scalar has a formula, `note` is that of the formula's argument.
    """

    name: str
    weight: Scalar
    note: Note
    formula: Formula | None = None


class TermForm(NamedTuple):
    """What the ranks tell each other about a term. A number that is on the device is None."""

    site: Site
    count_by_weight: float | None
    factor: float | None
    experts: int
    is_optional: bool


Form = tuple[str, bool, tuple[TermForm, ...], bool]
"""A metric's name, whether it has a rest, its terms, and whether it has a formula."""


class BatchSums:
    """The weights, counts and loads of a whole batch, which `copies` ranks each compute alike."""

    def __init__(self, forms: Iterable[Form], copies: int) -> None:
        self._copies = copies
        forms = [form for form in sorted(forms, key=repr) if form[2]]
        names = {name for name, *_ in forms}
        self._pooled = names - {
            name for name, rest, terms, _ in forms if rest or terms[1:] or terms[0][-1]
        }
        self.sites: dict[CountKey, set[Site]] = defaultdict(set)
        self.experts: dict[CountKey, int] = {}
        for name, _, terms, _ in forms:
            for site, _, _, experts, _ in terms:
                self.sites[self.key(name, site)].add(site)
                self.experts[self.key(name, site)] = experts
        self.weights: dict[str, Scalar] = dict.fromkeys(sorted(names), 0.0)
        self.counts: dict[CountKey, Scalar] = dict.fromkeys(self.sites, 0.0)
        self.loads: dict[CountKey, Tensor] = {}

    def key(self, name: str, site: Site) -> CountKey:
        """Pools the branches of a task that takes its one mean in different places."""
        return name, None if name in self._pooled else site

    def add_up(
        self, records: Iterable[Scored], group: dist.ProcessGroup | None, device: torch.device
    ) -> None:
        """Sums this rank's records, and then all ranks' sums, with one all-reduce."""
        self.loads = {
            key: torch.zeros(experts, dtype=torch.float64, device=device)
            for key, experts in self.experts.items()
            if experts
        }
        for name, weight, note, _ in records:
            if name in self.weights:
                self.weights[name] = self.weights[name] + in_fp64(weight)
            for term in note.terms:
                key = self.key(name, term.site)
                self.counts[key] = self.counts[key] + in_fp64(term.things)
                if term.routing is not None:
                    self.loads[key] += term.routing()[1]
        if group is None or not self.weights:
            return
        numbers = [*self.weights.values(), *self.counts.values()]
        vectors = [scalars.stack(numbers, device), *self.loads.values()]
        flat = torch.cat(vectors)
        dist.all_reduce(flat, group=group)
        summed, *loads = flat.split([len(vector) for vector in vectors])
        values = iter(scalars.unstack(summed))
        self.weights = {name: next(values) for name in self.weights}
        self.counts = {key: next(values) for key in self.counts}
        self.loads = dict(zip(self.loads, loads, strict=True))

    def correction(self, record: Scored) -> Scalar:
        """Returns what has to be added to the total of one pass's scalar."""
        correction: Scalar = 0.0
        for term in record.note.terms:
            key = self.key(record.name, term.site)
            count = self.counts.get(key, 0.0)
            count = count + (count == 0) * self._copies  # An `if` would wait for the device.
            mean = term.mean.double().reshape(())
            whole = mean if term.routing is None else term.routing()[0].dot(self.loads[key]) / count
            share = in_fp64(term.divisor) * self.weights[record.name] / count
            correction = correction + (whole * share - mean * record.weight) * term.factor
        return correction


def term_form(term: Term, weight: Scalar) -> TermForm:
    """Describes a term of a scalar that has this weight."""
    count_by_weight = None
    if are_numbers(term.things, weight) and not term.is_guarded:
        count_by_weight = ratio(float(term.things), float(weight))
    factor = None if isinstance(term.factor, Tensor) else ratio(term.factor, 1)
    experts = 0 if term.routing is None else len(term.routing()[1])
    return TermForm(term.site, count_by_weight, factor, experts, term.is_optional)


def are_numbers(*values: Scalar) -> bool:
    """Returns whether the values can be compared without waiting for a device."""
    return not any(isinstance(value, Tensor) for value in values)


def ratio(count: float, weight: float) -> float:
    """Returns a quotient, rounded so that ratios which differ only by rounding are equal."""
    return float(f"{count / weight:.9g}") if weight else math.inf


def in_fp64(value: Scalar) -> Scalar:
    """Returns a tensor in fp64, and a number as it is."""
    return value.double() if isinstance(value, Tensor) else value
