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
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from oarlock.distributed import scalars
from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.scalars import Scalar
from oarlock.engine.forward_backward import Metrics
from oarlock.engine.whole_batch.balancing_loss import balancing_loss_patches
from oarlock.engine.whole_batch.batch_sums import (
    BatchSums,
    CountKey,
    Form,
    Scored,
    are_numbers,
    in_fp64,
    ratio,
    term_form,
)
from oarlock.engine.whole_batch.mean_notes import EVERY_MEAN, Note, Sign, Site, Term, detach_term
from oarlock.engine.whole_batch.mean_tracking import MeanTracker
from oarlock.metrics.values import Mean, PlainMean
from oarlock.patching import Patches, with_imported_names

_SINGLE_TERM = "a single term"
_NEEDS_COUNTS = "a loss that cannot be weighted without the batch's counts"
_LOSS_HAS_REST = "a part of the loss that is no known mean"
_SUM: Site = ("a sum over the batch", 0, 0)


class TrialCount(NamedTuple):
    """A term's count and its metric's weight over a trial's batch, and the sites of the term."""

    total: float
    weight: float
    sites: set[Site]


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
        summed: The metrics, or the loss, that are sums over the batch and not means.
        signs: What this rank has seen in the batch that needs a trial the first time.
        missing_count: This rank's share of the loss's divisor, if the batch has counted nothing.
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
        self.summed: set[str] = set()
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
        self._means_by_line: dict[tuple[str, str, int], int] = {}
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
        self.signs: set[Sign] = set()
        self.missing_count: Scalar = 0.0
        self.was_misweighted = False
        self._lost_means: set[tuple[Site, float]] = set()
        self._guarded_passes: list[tuple[Scalar, Term]] = []
        self._records: list[Scored] = []
        self._loss_forms: set[object] = set()
        self._known_sums: BatchSums | None = None

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        """Wraps the model's `forward`."""
        self.tracker.reset()
        with self._patches, self.tracker.outside_of(self._blocks):
            yield
        self.model_sites.update(term.site for term in self.tracker.terms)

    @contextlib.contextmanager
    def in_task(self) -> Iterator[None]:
        """Wraps the call of the task."""
        if self.watches != "model":
            self.tracker.reset()
        with self._patches, self._math_patches, self.tracker:
            yield

    def _scored(self, name: str, metric: Mean) -> tuple[Scored, Any]:
        """Returns a metric's record, and the mean that the task made it from, if that is known."""
        weight = metric.count
        if isinstance(weight, Tensor):
            weight = scalars.item_if_free(weight.detach())
        if name in self.summed:  # A sum is a mean over nothing, with a guarded divisor of 1.
            value = scalars.as_tensor(metric.total / (weight + (weight == 0)), self._mesh.device)
            return Scored(name, weight, Note((Term(_SUM, value, 0, 1),), has_rest=False)), value
        if isinstance(metric, PlainMean):
            return Scored(name, weight, self.tracker.note_of(metric.value)), metric.value
        unscaled = self.tracker.note_of(metric.total).unscaled
        if unscaled is not None:  # The task may have returned `Mean(loss * count, count)`.
            value, note, multiplier = unscaled
            is_equal = are_numbers(multiplier, weight) and multiplier == weight
            if is_equal or multiplier is metric.count:
                return Scored(name, weight, note), value
        return Scored(name, weight, Note()), None

    def record(self, metrics: Metrics) -> None:
        """Takes note of the terms in the metrics of the pass that has just called the task.

        A metric that has a formula is set to zero, and gets its value when the passes are over.
        """
        self.signs |= self.tracker.remarks
        for name, metric in metrics.items():
            if not isinstance(metric, Mean):
                continue
            record = self._scored(name, metric)[0]
            note = record.note
            if note.formula is not None and name != "loss":
                record = record._replace(formula=note.formula._replace(note=Note()))
                note = note.formula.note
                metrics[name] = PlainMean(0.0, metric.count, 0.0)
            self.signs.update(term.site for term in note.terms)
            if name == "loss" and note.has_rest and isinstance(metric, PlainMean):
                self._note_lost_means(record)
            terms = tuple(map(detach_term, note.terms))
            self._records.append(record._replace(note=Note(terms, note.has_rest or not terms)))

    def _note_lost_means(self, loss: Scored) -> None:
        """Notes the counts of the means that may have gone into the unknown part of the loss."""
        self.signs.add(_LOSS_HAS_REST)
        followed = {term.site for term in loss.note.terms}
        for term in self.tracker.terms:
            if term.site not in followed and term.mean.requires_grad:
                self._lost_means.add((term.site, ratio(float(term.things), float(loss.weight))))

    def sum_in_advance(self) -> None:
        """Sums the counts that have been recorded, for `weigh_loss` to use."""
        forms, _, _ = self._exchange_forms()
        self._known_sums = self._sums(forms)

    def forget_passes(self) -> None:
        """Forgets the passes that were run only to find the counts."""
        self._records = []

    def weigh_loss(self, loss: Mean, samples: int, batch_samples: int) -> Mean:
        """Returns the total to backpropagate for the last pass, and its share of the divisor."""
        record, value = self._scored("loss", loss)
        terms = record.note.terms
        if "loss" in self.summed:
            return Mean(value * batch_samples, samples)
        if self._known_sums is not None:
            return Mean(loss.total + self._known_sums.correction(record), loss.count)
        if not terms or any(term.routing for term in terms):
            self._loss_forms.add(_NEEDS_COUNTS if terms else ())
            return loss
        first = terms[0]
        has_rest = record.note.has_rest
        weight = record.weight if has_rest else in_fp64(first.things) / self.count_unit
        if len(terms) == 1 and not has_rest:
            self._loss_forms.add((_SINGLE_TERM, first.is_optional and first.site))
            if first.is_guarded:
                self._guarded_passes.append((record.weight, detach_term(first)))
                scale = in_fp64(first.divisor) / self.count_unit
                return Mean(value.double().reshape(()) * scale, weight)
        elif any(float(t.things) != float(t.divisor) and bool(t.mean) for t in terms):
            self._loss_forms.add(_NEEDS_COUNTS)
        elif float(weight) or any(float(term.things) for term in terms):
            ratios = ((term.site, ratio(float(term.things), float(weight))) for term in terms)
            self._loss_forms.add((has_rest, *ratios))
        if has_rest or (are_numbers(weight, record.weight) and weight == record.weight):
            return loss
        if isinstance(loss, PlainMean):
            return Mean(loss.total * (weight / loss.count), weight)
        return Mean(value.double().reshape(()) * weight, weight)

    def finish_batch(self) -> Metrics:
        """Checks the weights of the loss, and returns this rank's corrections to the metrics."""
        self.tracker.reset()
        forms, loss_forms, lost_means = self._exchange_forms()
        self.was_misweighted = len(loss_forms) > 1 or _NEEDS_COUNTS in loss_forms
        self.counts_in_advance |= self.was_misweighted
        self._drop(_sites_with_varying_factors(forms) | self._lines_with_varying_means(forms))
        ratios = Counter(site for site, _ in lost_means)
        self.signs.update(("an uneven count", site) for site in ratios if ratios[site] > 1)
        names = [name for name, *_ in forms]
        terms = [term for _, _, terms, _ in forms for term in terms]
        is_even = len(set(names)) == len(names) and all(
            count_by_weight is not None and not experts
            for _, count_by_weight, _, experts, _ in terms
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
        for weight, term in self._guarded_passes:
            is_empty = sums.counts[sums.key("loss", term.site)] == 0
            share = weight * self._mesh.layout.copies / sums.weights["loss"]
            self.missing_count += is_empty * share * term.divisor / self.count_unit
        corrections: dict[str, Scalar] = defaultdict(float)
        arguments = self._whole_arguments(formula_names, sums)
        for record in self._records:
            if record.formula is not None:
                whole = record.formula.function(arguments[record.name])
                correction = whole * record.weight
            elif record.note.terms:
                correction = sums.correction(record)
            else:
                continue
            corrections[record.name] = corrections[record.name] + correction
        return {name: Mean(correction, 0) for name, correction in corrections.items()}

    def _whole_arguments(self, names: list[str], sums: BatchSums) -> dict[str, Scalar]:
        """Returns the whole batch's value of the argument of each of these metrics' formulas."""
        if not names:
            return {}
        totals: dict[str, Scalar] = dict.fromkeys(names, 0.0)
        for record in self._records:
            if record.formula is not None:
                total = in_fp64(record.formula.argument) * record.weight + sums.correction(record)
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
            # A whole number restores the weight of a mean over samples, and a power of two changes
            # no bit.
            self.count_unit = unit if unit.is_integer() else 2.0 ** round(math.log2(unit))

    def _exchange_forms(self) -> tuple[set[Form], set[object], set[tuple[Site, float]]]:
        """Returns the forms that the metrics and the loss have had on any rank, and lost means."""
        forms = set()
        for name, weight, note, formula in self._records:
            terms = tuple(tuple(term_form(term, weight)) for term in note.terms)
            forms.add((name, note.has_rest, terms, formula is not None))
        own: list[Any] = [sorted(s, key=repr) for s in (forms, self._loss_forms, self._lost_means)]
        by_rank = [own]
        if self._host_group is not None:
            by_rank = self._mesh.all_gather_distinct(own, self._host_group)
        all_forms, loss_forms, lost_means = (
            set().union(*parts) for parts in zip(*by_rank, strict=True)
        )
        return all_forms, loss_forms, lost_means

    def _sums(self, forms: set[Form]) -> BatchSums:
        sums = BatchSums(forms, self._mesh.layout.copies)
        sums.add_up(self._records, self._group, self._mesh.device)
        return sums

    def _drop(self, sites: set[Site]) -> None:
        """Stops following these means, after which the batch has to be tried and run again."""
        sites = sites - self.tracker.ignored
        self.tracker.ignored |= sites
        self.signs.update(("a mean that cannot be followed", site) for site in sites)
        self.was_misweighted |= bool(sites)

    def _lines_with_varying_means(self, forms: set[Form]) -> set[Site]:
        """Returns the lines that do not always take as many means, which their order then hides."""
        varying = set()
        for name, _, terms, _ in forms:
            lines = Counter(site[:2] for site in {site for site, *_ in terms})
            for line, means in lines.items():
                if self._means_by_line.setdefault((name, *line), means) != means:
                    varying.add((*line, EVERY_MEAN))
        return varying


def _sites_with_varying_factors(forms: set[Form]) -> set[Site]:
    """Returns the means that the task weights by something that differs between passes."""
    factors: dict[tuple[str, Site, int], set[float | None]] = defaultdict(set)
    for name, _, terms, _ in forms:
        for index, (site, _, factor, _, _) in enumerate(terms):
            factors[name, site, index].add(factor)
    return {site for (_, site, _), values in factors.items() if len(values) > 1}
