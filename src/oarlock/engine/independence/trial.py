"""Tries one batch cut in two ways, and adapts the run until both give the same result.

These are the remedies, from the cheapest to the dearest:

1. Means are weighted by their true counts, and the tensors that `forward` changes are merged.
2. The micro-batches are taken out of the whole collated batch, and so have its padding.
3. The outputs of the whole batch are gathered, and the task is called on them at once.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NoReturn

import torch

from oarlock.data.batch_split import BatchSplit
from oarlock.data.loader import MicroBatch
from oarlock.engine.batch_runner import Batch
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.independence import comparison, cuts, diagnosis
from oarlock.engine.independence.comparison import Differences, Tolerance
from oarlock.engine.independence.cuts import CutPair
from oarlock.engine.independence.diagnosis import Diagnosis
from oarlock.engine.independence.rehearsal import Outcome, Rehearsal
from oarlock.engine.independence.small_passes import SmallPasses
from oarlock.engine.whole_batch.mean_tracking import Site
from oarlock.errors import LayoutMismatch
from oarlock.settings import Settings

log = logging.getLogger(__name__)

# Passes that are larger than the run's get a backward pass only up to this much memory.
_MAX_EXTRA_ACTIVATION_BYTES = 16 << 20
# Larger outputs are gathered only if the task says `coupled`, because they may not fit.
_MAX_GATHERED_BYTES = 256 << 20
_FP16_LOSS_SCALE = 64

_SECOND_CUT = "second cut"


@dataclass
class Remedies:
    """What training, or validation, does about the cut, beyond what the objective holds.

    Attributes:
        collates_whole: Whether a trial has had the batch collated whole.
        gathers_outputs: Whether the task is called on the whole batch.
        known_sites: The means that a trial has seen.
        unchecked_padding: The shapes that all micro-batches have had so far, if no trial has yet
            been able to show that the model cannot see its padding. Otherwise None.
    """

    collates_whole: bool = False
    gathers_outputs: bool = False
    known_sites: set[Site] = field(default_factory=set)
    unchecked_padding: set[str] | None = None

    def apply(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Returns the micro-batches as the objective is to get them."""
        if not self.gathers_outputs:
            return micro_batches
        return [micro._replace(splits_groups=True) for micro in micro_batches]


class CutTrial:
    """The trial of one mode, on the batch at one position. All ranks run it together.

    Args:
        rehearsal: Runs the batches.
        settings: The run's settings, with the precision decided.
        data: The run's datasets.
        remedies: What the run does so far, which the trial adds to.
        batch: The mode, the step and the number of the batch. Its micro-batches are not used.
        start: The position of the batch's first sample.
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        settings: Settings,
        data: Datasets,
        remedies: Remedies,
        batch: Batch,
        start: int,
    ) -> None:
        self._rehearsal = rehearsal
        self._objective = rehearsal.runner.objective
        self._mesh = rehearsal.runner.mesh
        self._means = self._objective.means[batch.mode]
        self._settings = settings
        self._tolerance = Tolerance.of(settings)
        self._data = data
        self._remedies = remedies
        self._batch = batch
        self._mode = batch.mode
        self._start = start

    def run(self, small: SmallPasses, is_first: bool) -> None:
        """Adapts the run, or raises `LayoutMismatch` if nothing makes the two cuts agree.

        `is_first` says that this is the mode's first trial, which a resumed run repeats.
        """
        self._means.watches = "model"
        pair = self._choose_cuts(small)
        self._rehearsal.runner.model.batch_norms.check_trial()
        small.learn_draws()
        self._track(small.changed)
        if pair is None:
            return
        if is_first:
            self._means.fit_count_unit()
        while True:
            first, second = self._read_both(pair, small)
            outcome, differences = self._compare(first, second)
            if small.seek_draws(self._rehearsal.runner.model.scope.unknown_draws):
                continue
            if not differences:
                break
            if self._data.can_collate_whole(self._mode):
                self._collate_whole()
            else:
                self._gather_or_refuse(small, first, second, outcome, differences)
                return
        if is_first:
            self._means.fit_count_unit()
        self._note_padding(first, second)
        self._choose_what_to_watch(outcome)

    def _choose_cuts(self, small: SmallPasses) -> CutPair | None:
        """Returns the best pair of cuts whose passes the model and the task can run."""
        split = self._data.batch_split
        if self._remedies.gathers_outputs:
            split = replace(split, splits_groups=True)
        own_sizes = cuts.pass_sizes(split)
        pairs = list(cuts.candidate_pairs(split, self._objective.passes.accepts))
        for pair in pairs:
            new_sizes = (size for size in cuts.pass_sizes(pair.second) if size not in own_sizes)
            if all(map(small.runs_with, new_sizes)):
                return pair
        if not small.runs_with(own_sizes[0]):
            return None  # The run is about to fail by itself, with the user's own error.
        cause = (
            "the model or the task fails on a pass of any other size, so it could not take the "
            "whole batch. Take the number of samples from the input"
        )
        self._refuse(Diagnosis("the model", cause), "")

    def _read_both(self, pair: CutPair, small: SmallPasses) -> tuple[Batch, Batch]:
        extra_bytes = small.bytes_per_sample * pair.second.largest_pass * pair.is_second_larger
        has_backward = self._mode == "train" and extra_bytes <= _MAX_EXTRA_ACTIVATION_BYTES
        # Without gradients the outputs are compared, so each rank keeps its own samples. Gathering
        # needs the samples in order.
        is_shuffled = (has_backward or self._mode != "train") and not pair.first.splits_groups
        first = self._read(pair.first, has_backward, is_shuffled=False)
        return first, self._read(pair.second, has_backward, is_shuffled)

    def _read(self, split: BatchSplit, has_backward: bool, is_shuffled: bool) -> Batch:
        """Returns this rank's passes of one cut."""
        parts = cuts.parts_of(split, self._start, self._mesh.data_rank, is_shuffled)
        positions = range(self._start, self._start + split.size)
        samples = self._data.read_for_trial(self._mode, positions, parts)
        micro_batches = [
            MicroBatch(part.start, len(part), batch, split.splits_groups)
            for part, batch in zip(parts, samples, strict=True)
        ]
        loss_scale = None
        if has_backward:
            factor = _FP16_LOSS_SCALE if self._settings.precision == "fp16" else 1
            scale = factor * 2.0 ** -round(math.log2(split.size))
            loss_scale = torch.full((), scale, device=self._mesh.device)
        return self._batch._replace(
            micro_batches=micro_batches, samples=split.size, loss_scale=loss_scale
        )

    def _compare(self, first: Batch, second: Batch) -> tuple[Outcome, Differences]:
        """Returns the first cut's outcome, and how the second's differs by more than rounding."""
        run = self._rehearsal.run
        counted_in_advance = self._means.counts_in_advance
        while True:
            outcome = run(first)
            if self._track(outcome.changed):
                continue
            other = run(second, _SECOND_CUT)
            has_ignored_sites = self._ignore_false_means(outcome, other)
            differences = self._real_differences(outcome, other, None)
            is_needlessly_slow = self._means.counts_in_advance and not counted_in_advance
            if has_ignored_sites and (differences or is_needlessly_slow):
                self._means.counts_in_advance = counted_in_advance
                continue
            if differences:
                differences = self._real_differences(outcome, other, first)
            if not differences and self._has_summed_tensors():
                differences = self._compare_second_step(first, second)
            return outcome, differences

    def _real_differences(
        self, outcome: Outcome, other: Outcome, first: Batch | None
    ) -> Differences:
        """Compares two outcomes, and chooses the rule for each changed tensor.

        Given the `first` cut's batch, it also runs that with noise, to see what rounding explains.
        """
        may_overflow = self._settings.precision == "fp16"
        differences = comparison.compare(outcome, other, self._mesh, may_overflow)
        noise: Differences = {}
        if first is not None:
            noisy = self._rehearsal.run(first, noise=self._tolerance.noise)
            noise = comparison.compare(outcome, noisy, self._mesh, may_overflow)
        if self._mode == "validation":  # Its outputs matter only through the metrics.
            differences.pop(comparison.Aspect("output"))
        names = list(dict.fromkeys(aspect.name for aspect in differences if aspect.rule))
        differences = comparison.beyond_rounding(differences, self._tolerance, noise)
        rules, left = comparison.choose_rules(differences, names)
        for tensors in self._objective.changed_tensors:
            tensors.rules |= {name: rule for name, rule in rules.items() if name in tensors.rules}
        return left

    def _has_summed_tensors(self) -> bool:
        own = any("sum" in part.rules.values() for part in self._objective.changed_tensors)
        return self._mode == "train" and any(self._mesh.all_gather_object(own))

    def _compare_second_step(self, first: Batch, second: Batch) -> Differences:
        """Compares the cuts from the values that a step leaves in the changed tensors.

        From zero, a moving average of a sum looks like a plain sum. From other values it does not.
        """
        run = self._rehearsal.run
        first = first._replace(loss_scale=None)
        second = second._replace(loss_scale=None)
        run(first, keeps_tensors=True)
        outcome = run(first)
        run(first, keeps_tensors=True)
        other = run(second, _SECOND_CUT)
        differences = self._real_differences(outcome, other, None)
        return {aspect: size for aspect, size in differences.items() if aspect.kind == "tensor"}

    def _track(self, names: Iterable[str]) -> bool:
        """Tracks these changed tensors in training, and returns whether there were any."""
        names = sorted(names) if self._mode == "train" else []
        for tensors in self._objective.changed_tensors:
            tensors.track(names)
        return bool(names)

    def _ignore_false_means(self, first: Outcome, second: Outcome) -> bool:
        """Stops following the means whose counts are not the same in both cuts.

        A mean over a part of the batch has counts that add up to the same for any cut. The mean of
        a weight does not, nor does a mean that is taken in a loop over the samples. Returns whether
        there were any such.
        """
        false_means: set[Site] = set()
        seen: list[set[Site]] = []
        for outcome, other in ((first, second), (second, first)):
            seen.append({site for count in outcome.counts.values() for site in count.sites})
            for key, count in outcome.counts.items():
                other_total = other.counts[key].total if key in other.counts else 0
                if not math.isclose(count.total, other_total, rel_tol=self._tolerance.metrics / 10):
                    false_means |= count.sites
        looping_lines = {site[:2] for site in seen[0] ^ seen[1] if site[2]}
        false_means |= {site for site in seen[0] | seen[1] if site[:2] in looping_lines}
        self._remedies.known_sites |= seen[0] | seen[1]
        self._means.tracker.ignored |= false_means
        return bool(false_means)

    def _collate_whole(self) -> None:
        self._data.collate_whole(self._mode)
        self._remedies.collates_whole = True
        self._remedies.unchecked_padding = None
        self._means.tracker.ignored.clear()  # A count of padded places now adds up.
        if self._mode == "train":
            log.info("Each batch is collated whole, so that the result does not depend on the cut.")

    def _note_padding(self, first: Batch, second: Batch) -> None:
        """Notes whether the cuts had different padding, which the model has then failed to see."""
        if not self._data.can_collate_whole(self._mode):
            return
        totals = []
        for batch in (first, second):
            own = [
                (repr(self._data.padded_shapes(self._mode, micro.batch)), micro.size)
                for micro in batch.micro_batches
                if micro.batch is not None
            ]
            total: Counter[str] = Counter()
            for shapes, samples in (
                i for items in self._mesh.all_gather_object(own) for i in items
            ):
                total[shapes] += samples
            totals.append(total)
        if totals[0] != totals[1]:
            self._remedies.unchecked_padding = None
        elif self._remedies.unchecked_padding is None and len(totals[0]) == 1:
            self._remedies.unchecked_padding = set(totals[0])
        elif set(totals[0]) != self._remedies.unchecked_padding:
            self._collate_whole()  # The padding varies, and no trial has shown that to be harmless.

    def _choose_what_to_watch(self, outcome: Outcome) -> None:
        """Watches the model, or the task, for means only if the results may have any from there."""
        model_sites = set().union(*self._mesh.all_gather_object(self._means.model_sites))
        self._means.watches = "task" if outcome.plain_metrics else "nothing"
        for (name, site), count in outcome.counts.items():
            # A task may give the true count itself, as `own_loss` does.
            is_declared = name not in outcome.plain_metrics and site is None
            if not (is_declared and count.total == count.weight):
                if count.sites & model_sites:
                    self._means.watches = "model"
                    break
                self._means.watches = "task"
        split = self._data.batch_split
        is_scored_whole = self._remedies.gathers_outputs or split.group == split.size
        if is_scored_whole and self._mesh.layout.context == 1:
            self._means.watches = "nothing"
        self._means.counts_in_advance &= self._means.watches != "nothing"

    def _gather_or_refuse(
        self,
        small: SmallPasses,
        first: Batch,
        second: Batch,
        outcome: Outcome,
        differences: Differences,
    ) -> None:
        """Has the task score the whole batch at once, if the fault is there and that mends it."""
        found = diagnosis.first_differing_module(self._rehearsal, first, second, self._tolerance)
        description = diagnosis.describe(differences)
        if found is not None:
            self._refuse(found, description)
        has_loss = any(self._mesh.all_gather_object(outcome.model_returns_loss))
        found = diagnosis.blame_results(differences, has_loss)
        if outcome.task_communicates:
            advice = ". Remove the task's own calls of torch.distributed"
            self._refuse(found._replace(cause=found.cause + advice), description)
        layout = self._mesh.layout
        output_bytes = max(self._mesh.all_gather_object(outcome.output_bytes)) * layout.data_ranks
        split = self._data.batch_split
        is_whole = self._remedies.gathers_outputs or split.group == split.size
        if is_whole or output_bytes > _MAX_GATHERED_BYTES or layout.context > 1:
            self._refuse(found, description)

        self._remedies.gathers_outputs = True
        self._objective.couple_whole_batch(self._mode, split.size)
        self._means.counts_in_advance = False
        pair = self._choose_cuts(small)
        assert pair is not None
        first, second = self._read_both(pair, small)
        try:
            outcome, differences = self._compare(first, second)
        except Exception as error:
            # The task has used something that cannot be gathered, such as the model's own loss.
            raise self._refusal(found, description) from error
        if differences:
            self._refuse(
                diagnosis.blame_results(differences, False), diagnosis.describe(differences)
            )
        self._choose_what_to_watch(outcome)
        log.info(
            "In %s the task is called on the whole batch, because %s otherwise.",
            "training" if self._mode == "train" else "validation",
            description.partition(" by ")[0].replace("differs", "would depend on the cut"),
        )

    def _refuse(self, found: Diagnosis, description: str) -> NoReturn:
        raise self._refusal(found, description)

    def _refusal(self, found: Diagnosis, description: str) -> LayoutMismatch:
        where = "" if self._mode == "train" else " in validation"
        evidence = f"\nBetween two ways of cutting a batch, {description}." if description else ""
        return LayoutMismatch(
            f"This layout would not give the result of one process with one pass{where}: "
            f"{found.cause}.{evidence} The batch is {self._data.batch_split}.\n"
            "To accept a result that depends on the layout, add 'layout_independent: false'.",
            found.module,
        )
