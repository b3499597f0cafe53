"""Tries one batch cut in two ways, and adapts the run until both give the same result.

These are the remedies, from the cheapest to the dearest:

1. Means are weighted by their true counts, and the tensors that `forward` changes are merged.
2. The micro-batches are taken out of the whole collated batch, and so have its padding.
3. A loss or a metric that is a sum over the batch is added up.
4. The outputs of the whole batch are gathered, and the task is called on them at once.

Last, it tries the batch regrouped by its samples' lengths, which is kept if it changes nothing.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import torch

from oarlock.data.batch_split import BatchSplit
from oarlock.data.loader import MicroBatch
from oarlock.engine.batch_runner import Batch
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.independence import comparison, cuts, diagnosis
from oarlock.engine.independence.comparison import Tolerance
from oarlock.engine.independence.cuts import CutPair
from oarlock.engine.independence.diagnosis import Diagnosis
from oarlock.engine.independence.pair_runner import Comparison, CutFailed, PairRunner
from oarlock.engine.independence.rehearsal import Outcome, Rehearsal
from oarlock.engine.independence.remedies import Remedies
from oarlock.engine.independence.small_passes import SmallPasses
from oarlock.errors import LayoutMismatch
from oarlock.settings import Settings

log = logging.getLogger(__name__)

# Passes that are larger than the run's get a backward pass only up to this much memory.
_MAX_EXTRA_ACTIVATION_BYTES = 16 << 20
# Larger outputs are gathered only if the task says `coupled`, because they may not fit.
_MAX_GATHERED_BYTES = 256 << 20
_FP16_LOSS_SCALE = 64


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
        self._runner = rehearsal.runner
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
        self._pair_runner = PairRunner(rehearsal, settings, remedies, batch.mode)

    def run(self, small: SmallPasses, fits_unit: bool) -> bool:
        """Adapts the run, or raises `LayoutMismatch` if nothing makes the two cuts agree.

        It returns False if validation fails by itself, which is left for an evaluation to report.
        `fits_unit` says whether the unit of the loss's counts is still to be chosen.
        """
        self._means.watches = "model"
        self._small = small
        self._has_uneven_mean = any(self._mesh.all_gather_object(bool(self._means.tracker.ignored)))
        pair = next(self._pairs(), None)
        own_size = cuts.pass_sizes(self._data.batch_split)[0]
        if pair is None and self._mode != "train" and not small.runs_with(own_size):
            return False
        self._runner.model.batch_norms.check_trial()
        small.learn_draws()
        self._pair_runner.track(small.changed)
        if fits_unit:
            self._means.fit_count_unit()
        try:
            compared = self._compare_best_pair()
            while small.seek_draws(self._runner.model.scope.unknown_draws):
                compared = self._compare_best_pair()
            if compared.differences and self._data.can_collate_whole(self._mode):
                self._collate_whole()
                compared = self._compare_best_pair()
        except CutFailed:
            return False
        if compared.differences:
            compared = self._try_sums(compared)
        if compared.differences:
            if self._mode == "train":
                self._data.set_regrouping(False, self._objective)
            self._gather_or_refuse(compared)
            return True
        if fits_unit:
            self._means.fit_count_unit()
        self._note_padding(compared.first, compared.second)
        self._try_regrouping(compared)
        self._choose_what_to_watch(compared.outcome)
        return True

    def _pairs(self) -> Iterator[CutPair]:
        """Yields the pairs of cuts whose passes the model may be able to run, best first."""
        split = self._data.batch_split
        if self._remedies.gathers_outputs:
            split = replace(split, splits_groups=True)
        own_sizes = cuts.pass_sizes(split)
        pairs = list(cuts.candidate_pairs(split, self._objective.passes.accepts))
        # A pipeline could not go on after an error in the model. But a mean that is known to vary
        # from pass to pass needs the cut that mixes them, even if that has a pass of one sample.
        if self._mesh.layout.pipeline > 1 and not self._has_uneven_mean:
            pairs.sort(key=lambda pair: cuts.pass_sizes(pair.second)[0] == 1)
        for pair in pairs:
            new_sizes = (size for size in cuts.pass_sizes(pair.second) if size not in own_sizes)
            if all(map(self._small.may_run_with, new_sizes)) or (
                self._mode == "train" and not self._small.runs_with(own_sizes[0])
            ):
                yield pair

    def _compare_best_pair(self) -> Comparison:
        """Compares the first pair of cuts that can be collated, and that the task can take."""
        failure = None
        for pair in self._pairs():
            try:
                batches = self._read_both(pair)
            except Exception:  # All ranks get here together.
                continue
            try:
                return self._pair_runner.compare(*batches)
            except CutFailed as error:
                if error.is_own_cut:
                    raise
                failure = error
        split = self._data.batch_split
        if failure is None and (self._small.has_run_out_of_memory or not self._can_collate_batch()):
            # There is no other cut to compare with. State and draws can still be checked.
            return self._pair_runner.compare(*self._read_both(CutPair(split, split)))
        self._refuse(diagnosis.blame_failure(failure), "")

    def _can_collate_batch(self) -> bool:
        positions = range(self._start, self._start + self._data.batch_split.size)
        try:
            self._data.read_for_trial(self._mode, positions, [positions])
        except Exception:
            return False
        return True

    def _read_both(self, pair: CutPair) -> tuple[Batch, Batch]:
        extra_samples = pair.second.largest_pass * pair.is_second_larger
        extra_bytes = self._small.bytes_per_sample * extra_samples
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

    def _try_sums(self, compared: Comparison) -> Comparison:
        """Adds up the results that grow with the size of a pass, and keeps that if it helps."""
        names = comparison.likely_sums(
            compared.outcome.values,
            compared.other.values,
            len(compared.second.micro_batches) / len(compared.first.micro_batches),
        )
        names &= {aspect.name or aspect.kind for aspect in compared.differences}
        if not names or self._objective.task.has_terms or self._remedies.gathers_outputs:
            return compared
        summed = self._means.summed
        self._means.summed = summed | names
        with_sums = self._pair_runner.compare(compared.first, compared.second)
        if with_sums.differences:
            self._means.summed = summed
            return compared
        return with_sums

    def _try_regrouping(self, compared: Comparison) -> None:
        """Has training batches regrouped by their samples' lengths, if that changes nothing."""
        regrouping = self._data.possible_regrouping() if self._mode == "train" else None
        if regrouping is None:
            return
        needs_order = self._remedies.gathers_outputs or compared.outcome.task_communicates
        split = self._data.batch_split
        is_on = False
        if not self._has_batch_norm() and not needs_order:
            if compared.first.samples != split.size:  # That comparison took two batches.
                compared = self._pair_runner.compare(*self._read_both(CutPair(split, split)))
            positions = range(self._start, self._start + split.size)
            micro_batches = self._data.read_regrouped(positions, regrouping)
            regrouped = compared.first._replace(micro_batches=micro_batches)
            is_on = self._pair_runner.agrees(compared, regrouped)
        if is_on and not self._data.regroups:
            log.info("The samples of each batch are regrouped by length, for less padding.")
        self._data.set_regrouping(is_on, self._objective)

    def _has_batch_norm(self) -> bool:
        """Returns whether statistics would include the padding, which a rehearsal does not show."""
        has_norm = self._mode == "train" and self._runner.model.batch_norms.was_called
        return any(self._mesh.all_gather_object(has_norm))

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
        if totals[0] != totals[1] and self._has_batch_norm():
            self._collate_whole()
        elif totals[0] != totals[1]:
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
        if is_scored_whole:
            self._means.watches = "nothing"
        self._means.counts_in_advance &= self._means.watches != "nothing"

    def _gather_or_refuse(self, compared: Comparison) -> None:
        """Has the task score the whole batch at once, if the fault is there and that mends it."""
        first, second, outcome, _, differences = compared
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
        if is_whole or output_bytes > _MAX_GATHERED_BYTES:
            self._refuse(found, description)

        self._remedies.gathers_outputs = True
        self._objective.couple_whole_batch(self._mode, split.size)
        self._means.counts_in_advance = False
        self._means.summed = set()
        try:
            compared = self._compare_best_pair()
        except LayoutMismatch:
            raise
        except Exception as error:
            # The task has used something that cannot be gathered, such as the model's own loss.
            raise self._refusal(diagnosis.without_coupling(found), description) from error
        if compared.differences:
            found = diagnosis.without_coupling(diagnosis.blame_results(compared.differences, False))
            self._refuse(found, diagnosis.describe(compared.differences))
        self._choose_what_to_watch(compared.outcome)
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
