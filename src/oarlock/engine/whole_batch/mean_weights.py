"""Weights each mean in a loss or a metric by its true count, so that passes add up to the batch.

Take a scalar that the task returns with the weight `w`, which is normally its number of samples,
and a term of it with the mean `m` over `c` things. Over the whole batch, those add up to `W` and
`C`. The scalar's total should then hold `m * c * W / C` for the term, where it holds `m * w`.

For what is logged, that correction is added once the passes are over. But a gradient cannot be
corrected afterwards, so the loss is backpropagated in one of two ways:

- At first it is weighted by the count of its first term, which is right if all its parts have
  counts in the same proportion in every pass. That holds for a single cross-entropy, and for a sum
  of means over samples. It costs nothing, and is checked after the passes.
- If the check fails, the batch is run again, and from then on the counts are summed in advance.
  That takes an all-reduce before the backward pass, or with several passes an extra forward pass.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock.distributed import scalars
from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.scalars import Scalar
from oarlock.engine.forward_backward import Metrics
from oarlock.engine.whole_batch.balancing_loss import balancing_loss_patches
from oarlock.engine.whole_batch.mean_tracking import (
    Formula,
    MeanTracker,
    Note,
    Site,
    Term,
    detach_term,
)
from oarlock.metrics.values import Mean, PlainMean
from oarlock.patching import Patches, with_imported_names

CountKey = tuple[str, Site | None]
"""A metric's name and a term's site. The site is None if no pass has more than that one term."""

_SINGLE_TERM = "a single term"
_BALANCING_LOSS = "a balancing loss"


class TrialCount(NamedTuple):
    """A term's count and its metric's weight over a trial's batch, and the sites of the term."""

    total: float
    weight: float
    sites: set[Site]


class _Scored(NamedTuple):
    """A scalar that the task has returned for one pass, with its weight.

    If the scalar has a formula, `note` is that of the formula's argument.
    """

    name: str
    weight: Scalar
    note: Note
    formula: Formula | None = None
    total: Scalar = 0.0


class _TermForm(NamedTuple):
    """What the ranks tell each other about a term. A number that is on the device is None."""

    site: Site
    count_by_weight: float | None
    factor: float | None
    experts: int


_Form = tuple[str, bool, tuple[_TermForm, ...], bool]
"""A metric's name, whether it has a rest, its terms, and whether it has a formula."""


class _BatchSums:
    """The weights, counts and loads of a whole batch."""

    def __init__(self, forms: Iterable[_Form]) -> None:
        forms = list(forms)
        names = {name for name, _, terms, _ in forms if terms}
        self._pooled = names - {
            name for name, rest, terms, _ in forms if terms and (rest or terms[1:])
        }
        self.sites: dict[CountKey, set[Site]] = defaultdict(set)
        self.experts: dict[CountKey, int] = {}
        for name, _, terms, _ in sorted(forms, key=repr):
            for site, _, _, experts in terms:
                self.sites[self.key(name, site)].add(site)
                self.experts[self.key(name, site)] = experts
        self.weights: dict[str, Scalar] = dict.fromkeys(sorted(names), 0.0)
        self.counts: dict[CountKey, Scalar] = dict.fromkeys(self.sites, 0.0)
        self.loads: dict[CountKey, Tensor] = {}

    def key(self, name: str, site: Site) -> CountKey:
        """Pools the branches of a task that takes its one mean in different places."""
        return name, None if name in self._pooled else site

    def add_up(
        self, records: Iterable[_Scored], group: dist.ProcessGroup | None, device: torch.device
    ) -> None:
        """Sums this rank's records, and then all ranks' sums, with one all-reduce."""
        self.loads = {
            key: torch.zeros(experts, dtype=torch.float64, device=device)
            for key, experts in self.experts.items()
            if experts
        }
        for name, weight, note, _, _ in records:
            if name in self.weights:
                self.weights[name] = self.weights[name] + _in_fp64(weight)
            for term in note.terms:
                key = self.key(name, term.site)
                self.counts[key] = self.counts[key] + _in_fp64(term.divisor)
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

    def correction(self, record: _Scored) -> Scalar:
        """Returns what has to be added to the total of one pass's scalar."""
        correction: Scalar = 0.0
        for term in record.note.terms:
            key = self.key(record.name, term.site)
            count = self.counts.get(key, 0.0)
            count = count + (count == 0)  # An `if` would wait for the device.
            mean = term.mean.double().reshape(())
            whole = mean if term.routing is None else term.routing()[0].dot(self.loads[key]) / count
            share = _in_fp64(term.divisor) * self.weights[record.name] / count
            correction = correction + (whole * share - mean * record.weight) * term.factor
        return correction


class MeanWeights:
    """Weights the means of training, or those of validation.

    All ranks construct it together, and the ranks that run the task call its methods together.

    Args:
        mesh: The parallel layout and its process groups.
        blocks: The model's blocks, in which no means are looked for.
        source_modules: The Python modules that define the model and the task.

    Attributes:
        tracker: Finds the terms.
        watches: Where it looks for them. `model` includes the task.
        counts_in_advance: Whether the counts of the loss are summed before it is backpropagated.
        count_unit: About the loss's count for each sample. Counts are divided by it,
            which keeps gradients at the size that they have in one process, as fp16 needs.
        sites: The sites of the terms that this rank has seen in the batch.
        model_sites: The sites that this rank has ever seen in the model.
        is_trial: Whether to sum the counts of each batch in any case, into `trial_counts`.
        was_misweighted: Whether the batch has to be run again.
    """

    def __init__(
        self, mesh: Mesh, blocks: Sequence[nn.Module], source_modules: Sequence[ModuleType]
    ) -> None:
        self.tracker = MeanTracker()
        self.watches: Literal["nothing", "task", "model"] = "nothing"
        self.counts_in_advance = False
        self.count_unit = 1.0
        self.is_trial = False
        self._mesh = mesh
        self._blocks = blocks
        self._patches = balancing_loss_patches(source_modules, self.tracker)
        math_patches = self.tracker.math_patches()
        self._math_patches = Patches(with_imported_names(math_patches, source_modules))
        self._group: dist.ProcessGroup | None = None
        self._host_group: dist.ProcessGroup | None = None
        self.model_sites: set[Site] = set()
        self.trial_counts: dict[CountKey, TrialCount] = {}
        self.begin_batch()

    def connect(self) -> None:
        """Finds the process groups of the ranks that run the task. All ranks call this."""
        mesh = self._mesh
        if mesh.layout.stage_ranks == 1 or self._group is not None:
            return
        if mesh.layout.pipeline == 1:
            self._group = dist.group.WORLD
            self._host_group = mesh.host_group
        else:
            self._group = mesh.new_group(*STAGE_AXES)
            self._host_group = mesh.new_host_group(*STAGE_AXES)

    def begin_batch(self) -> None:
        """Forgets the last batch."""
        self.sites: set[Site] = set()
        self.was_misweighted = False
        self._records: list[_Scored] = []
        self._loss_forms: set[object] = set()
        self._known_sums: _BatchSums | None = None

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        """Wraps the model's `forward`."""
        self.tracker.reset()
        with self._patches, self.tracker.outside_of(self._blocks):
            yield
        self.model_sites.update(self.tracker.sites())

    @contextlib.contextmanager
    def in_task(self) -> Iterator[None]:
        """Wraps the call of the task."""
        if self.watches != "model":
            self.tracker.reset()
        with self._patches, self._math_patches, self.tracker:
            yield

    def _scored(self, name: str, metric: Mean) -> tuple[_Scored, Any]:
        """Returns a metric's record, and the mean that the task made it from, if that is known."""
        weight = metric.count
        if isinstance(weight, Tensor):
            weight = scalars.item_if_free(weight.detach())
        if isinstance(metric, PlainMean):
            return _Scored(name, weight, self.tracker.note_of(metric.value)), metric.value
        unscaled = self.tracker.note_of(metric.total).unscaled
        if unscaled is not None:  # The task may have returned `Mean(loss * count, count)`.
            value, note, multiplier = unscaled
            is_equal = _are_numbers(multiplier, weight) and multiplier == weight
            if is_equal or multiplier is metric.count:
                return _Scored(name, weight, note), value
        return _Scored(name, weight, Note()), None

    def record(self, metrics: Metrics) -> None:
        """Takes note of the terms in the metrics of the pass that has just called the task."""
        for name, metric in metrics.items():
            if not isinstance(metric, Mean):
                continue
            record = self._scored(name, metric)[0]
            note = record.note
            # A formula serves only a metric, because it is applied when the passes are over.
            if note.formula is not None and name != "loss":
                total = metric.total.detach() if isinstance(metric.total, Tensor) else metric.total
                record = record._replace(formula=note.formula._replace(note=Note()), total=total)
                note = note.formula.note
            self.sites.update(term.site for term in note.terms)
            terms = tuple(map(detach_term, note.terms))
            self._records.append(record._replace(note=Note(terms, note.has_rest or not terms)))

    def sum_in_advance(self) -> None:
        """Sums the counts that have been recorded, for `weigh_loss` to use."""
        forms, _ = self._exchange_forms()
        self._known_sums = self._sums(forms)

    def forget_passes(self) -> None:
        """Forgets the passes that were run only to find the counts."""
        self._records = []

    def weigh_loss(self, loss: Mean) -> Mean:
        """Returns the total to backpropagate for the last pass, and its share of the divisor."""
        record, value = self._scored("loss", loss)
        terms = record.note.terms
        if self._known_sums is not None:
            return Mean(loss.total + self._known_sums.correction(record), loss.count)
        if any(term.routing for term in terms):
            self._loss_forms.add(_BALANCING_LOSS)
            return loss
        if not terms:
            self._loss_forms.add(())
            return loss
        has_rest = record.note.has_rest
        weight = record.weight if has_rest else _in_fp64(terms[0].divisor) / self.count_unit
        if len(terms) == 1 and not has_rest:
            self._loss_forms.add(_SINGLE_TERM)
        elif float(weight) or any(float(term.divisor) for term in terms):
            ratios = ((term.site, _ratio(float(term.divisor), float(weight))) for term in terms)
            self._loss_forms.add((has_rest, *ratios))
        if has_rest or (_are_numbers(weight, record.weight) and weight == record.weight):
            return loss
        if isinstance(loss, PlainMean):
            return Mean(loss.total * (weight / loss.count), weight)
        return Mean(value.double().reshape(()) * weight, weight)

    def finish_batch(self) -> Metrics:
        """Checks the weights of the loss, and returns this rank's corrections to the metrics."""
        self.tracker.reset()
        forms, loss_forms = self._exchange_forms()
        self.was_misweighted = len(loss_forms) > 1 or _BALANCING_LOSS in loss_forms
        self.counts_in_advance |= self.was_misweighted
        self._ignore_sites_with_varying_factors(forms)
        names = [name for name, *_ in forms]
        terms = [term for _, _, terms, _ in forms for term in terms]
        is_even = len(set(names)) == len(names) and all(
            count_by_weight is not None and not experts for _, count_by_weight, _, experts in terms
        )
        formula_names = sorted({name for name, _, _, has_formula in forms if has_formula})
        if not self.is_trial and (is_even or not terms) and not formula_names:
            return {}
        sums = self._sums(forms)
        if self.is_trial:
            self.trial_counts = {
                key: TrialCount(float(count), float(sums.weights[key[0]]), sums.sites[key])
                for key, count in sums.counts.items()
            }
        corrections: dict[str, Scalar] = defaultdict(float)
        arguments = self._whole_arguments(formula_names, sums)
        for record in self._records:
            if record.formula is not None:
                whole = record.formula.function(arguments[record.name])
                correction = whole * record.weight - record.total
            elif record.note.terms:
                correction = sums.correction(record)
            else:
                continue
            corrections[record.name] = corrections[record.name] + correction
        return {name: Mean(correction, 0) for name, correction in corrections.items()}

    def _whole_arguments(self, names: list[str], sums: _BatchSums) -> dict[str, Scalar]:
        """Returns the whole batch's value of the argument of each of these metrics' formulas."""
        if not names:
            return {}
        totals: dict[str, Scalar] = dict.fromkeys(names, 0.0)
        for record in self._records:
            if record.formula is not None:
                total = _in_fp64(record.formula.argument) * record.weight + sums.correction(record)
                total = total.reshape(()) if isinstance(total, Tensor) else total
                totals[record.name] = totals[record.name] + total
        vector = scalars.stack(list(totals.values()), self._mesh.device)
        if self._group is not None:
            dist.all_reduce(vector, group=self._group)
        summed = zip(names, scalars.unstack(vector), strict=True)
        return {name: total / sums.weights[name] for name, total in summed}

    def fit_count_unit(self) -> None:
        """Sets `count_unit` from the last trial's batch."""
        counts = [count for (name, _), count in self.trial_counts.items() if name == "loss"]
        if counts and counts[0].total > 0 and counts[0].weight > 0:
            unit = counts[0].total / counts[0].weight
            # A whole number restores the weight of a mean over samples. A power of two changes no
            # bit, so a resumed run need not find the same one.
            self.count_unit = unit if unit.is_integer() else 2.0 ** round(math.log2(unit))

    def _exchange_forms(self) -> tuple[set[_Form], set[object]]:
        """Returns the different forms that the metrics, and the loss, have had on any rank."""
        forms = set()
        for name, weight, note, formula, _ in self._records:
            terms = tuple(tuple(_term_form(term, weight)) for term in note.terms)
            forms.add((name, note.has_rest, terms, formula is not None))
        own = sorted(forms, key=repr), sorted(self._loss_forms, key=repr)
        by_rank = [own]
        if self._host_group is not None:
            by_rank = self._mesh.all_gather_distinct(own, self._host_group)
        all_forms: set[Any] = {form for rank_forms, _ in by_rank for form in rank_forms}
        return all_forms, {form for _, loss_forms in by_rank for form in loss_forms}

    def _sums(self, forms: set[_Form]) -> _BatchSums:
        sums = _BatchSums(forms)
        sums.add_up(self._records, self._group, self._mesh.device)
        return sums

    def _ignore_sites_with_varying_factors(self, forms: set[_Form]) -> None:
        """Stops following a mean that the task weights by something that differs between passes."""
        factors: dict[tuple[str, Site, int], set[float | None]] = defaultdict(set)
        for name, _, terms, _ in forms:
            for index, (site, _, factor, _) in enumerate(terms):
                factors[name, site, index].add(factor)
        varying = {site for (_, site, _), values in factors.items() if len(values) > 1}
        self.tracker.ignored |= varying
        self.was_misweighted |= bool(varying)


def _term_form(term: Term, weight: Scalar) -> _TermForm:
    count_by_weight = None
    if _are_numbers(term.divisor, weight):
        count_by_weight = _ratio(float(term.divisor), float(weight))
    factor = None if isinstance(term.factor, Tensor) else _ratio(term.factor, 1)
    experts = 0 if term.routing is None else len(term.routing()[1])
    return _TermForm(term.site, count_by_weight, factor, experts)


def _are_numbers(*values: Scalar) -> bool:
    """Returns whether the values can be compared without waiting for a device."""
    return not any(isinstance(value, Tensor) for value in values)


def _ratio(count: float, weight: float) -> float:
    """Returns a quotient, rounded so that ratios which differ only by rounding are equal."""
    return float(f"{count / weight:.9g}") if weight else math.inf


def _in_fp64(value: Scalar) -> Scalar:
    return value.double() if isinstance(value, Tensor) else value
