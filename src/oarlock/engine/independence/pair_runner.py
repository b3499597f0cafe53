"""Runs a batch in two cuts, with its means weighted and its changed tensors merged, and compares.

What that takes is found on the way: which tensors change, which rules merge them, and which of the
means are not over parts of the batch. Each finding has the cuts run again.
"""

import math
from typing import NamedTuple

from oarlock.engine.batch_runner import Batch
from oarlock.engine.building.datasets import Mode
from oarlock.engine.independence import comparison
from oarlock.engine.independence.comparison import Differences, Tolerance
from oarlock.engine.independence.rehearsal import Outcome, Rehearsal
from oarlock.engine.independence.remedies import Remedies
from oarlock.engine.whole_batch.mean_notes import Site
from oarlock.engine.whole_batch.merge_rules import RULES_ACROSS_RANKS, Rule
from oarlock.settings import Settings

_SECOND_CUT = "second cut"


class Comparison(NamedTuple):
    """Two cuts of a batch, their outcomes, and how those differ by more than rounding."""

    first: Batch
    second: Batch
    outcome: Outcome
    other: Outcome
    differences: Differences


class CutFailed(Exception):
    """The task cannot take the passes of one of the cuts. All ranks raise it together."""

    def __init__(self, error: str, is_own_cut: bool) -> None:
        super().__init__(error)
        self.is_own_cut = is_own_cut


class PairRunner:
    """Compares cuts of the batches of one mode. All ranks call each method together."""

    def __init__(
        self, rehearsal: Rehearsal, settings: Settings, remedies: Remedies, mode: Mode
    ) -> None:
        self._rehearsal = rehearsal
        self._objective = rehearsal.runner.objective
        self._mesh = rehearsal.runner.mesh
        self._means = self._objective.means[mode]
        self._may_overflow = settings.precision == "fp16"
        self._tolerance = Tolerance.of(settings)
        self._remedies = remedies
        self._mode = mode

    def compare(self, first: Batch, second: Batch) -> Comparison:
        """Runs both cuts, with all that the means and the changed tensors need, and compares."""
        counted_in_advance = self._means.counts_in_advance
        while True:
            ignored = len(self._means.tracker.ignored)
            outcome = self._run_own_cut(first)
            if self.track(outcome.changed):
                continue
            if outcome.task_communicates:
                self._require_equal_passes(second)
            other = self._run_other_cut(second)
            if self.track(other.changed):
                continue
            self._ignore_false_means(outcome, other)
            has_grown = len(self._means.tracker.ignored) > ignored
            has_ignored_sites = any(self._mesh.all_gather_distinct(has_grown))
            rules, differences = self._real_differences(outcome, other, None)
            is_needlessly_slow = self._means.counts_in_advance and not counted_in_advance
            if has_ignored_sites and (differences or is_needlessly_slow):
                self._means.counts_in_advance = counted_in_advance
                continue
            if self._widen_rules(outcome, differences):
                continue
            if differences:
                rules, differences = self._real_differences(outcome, other, first)
            if not differences:
                self._set_rules(rules)
            if not differences and any("sum" in fitting for fitting in rules.values()):
                differences = self._compare_second_step(first, second)
            self._remedies.known_signs |= outcome.signs | other.signs
            return Comparison(first, second, outcome, other, differences)

    def agrees(self, compared: Comparison, batch: Batch) -> bool:
        """Returns whether a third cut of the same samples has the outcome of the first."""
        counted_in_advance = self._means.counts_in_advance
        try:
            other = self._run_other_cut(batch)
        except CutFailed:
            return False
        is_same = not other.changed and not (
            self._real_differences(compared.outcome, other, None)[1]
            and self._real_differences(compared.outcome, other, compared.first)[1]
        )
        if not is_same:
            self._means.counts_in_advance = counted_in_advance
        return is_same

    def _run_own_cut(self, batch: Batch) -> Outcome:
        """Runs the run's own cut. In training, an error in it is the user's, and is raised."""
        objective = self._objective
        needs_grad_mode = objective.needs_grad_mode
        # Only a graph shows whether a task that gets gathered outputs uses other activations.
        objective.needs_grad_mode |= batch.micro_batches[0].splits_groups
        is_gathered = batch.micro_batches[0].splits_groups
        outcome = self._rehearsal.run(
            batch, survives_task=self._mode != "train" and not is_gathered
        )
        objective.needs_grad_mode = needs_grad_mode
        if outcome.task_error:
            raise CutFailed(outcome.task_error, is_own_cut=True)
        return outcome

    def _require_equal_passes(self, batch: Batch) -> None:
        """Passes over a cut in which the user's own collectives would get unequal tensors."""
        sizes = [micro.size for micro in batch.micro_batches]
        if len(self._mesh.all_gather_distinct(sizes)) > 1:
            raise CutFailed("its own calls of torch.distributed", is_own_cut=False)

    def _run_other_cut(self, batch: Batch) -> Outcome:
        counted_in_advance = self._means.counts_in_advance
        is_gathered = batch.micro_batches[0].splits_groups
        try:
            outcome = self._rehearsal.run(batch, _SECOND_CUT, survives_task=not is_gathered)
        except Exception as error:
            error.add_note(
                "This was a trial of the batch in passes of another size, to check the layout. "
                "'layout_independent: false' leaves it out."
            )
            raise
        if outcome.task_error:
            self._means.counts_in_advance = counted_in_advance
            raise CutFailed(outcome.task_error, is_own_cut=False)
        return outcome

    def _real_differences(
        self, outcome: Outcome, other: Outcome, first: Batch | None
    ) -> tuple[dict[str, list[Rule]], Differences]:
        """Returns the rules that fit each changed tensor, and how else two outcomes differ.

        Given the `first` cut's batch, it also runs that with noise, to see what rounding explains.
        """
        differences = comparison.compare(outcome, other, self._mesh, self._may_overflow)
        noise: Differences = {}
        if first is not None:
            noisy = self._rehearsal.run(first, noise=self._tolerance.noise)
            noise = comparison.compare(outcome, noisy, self._mesh, self._may_overflow)
        if self._mode == "validation":  # Its outputs matter only through the metrics.
            differences.pop(comparison.Aspect("output"))
        real = comparison.beyond_rounding(differences, self._tolerance, noise)
        return comparison.choose_rules(differences, real)

    def _widen_rules(self, outcome: Outcome, differences: Differences) -> bool:
        """Tries all rules for the weights that `last` does not fit, and returns whether it will."""
        own = [
            name
            for name, change in outcome.tensors.items()
            if comparison.Aspect("tensor", name) in differences
            and "last" in change.by_rule
            and not change.is_split
        ]
        names = [name for names in self._mesh.all_gather_distinct(own) for name in names]
        self._set_rules({name: list(RULES_ACROSS_RANKS) for name in names})
        return bool(names)

    def _set_rules(self, rules: dict[str, list[Rule]]) -> None:
        self._remedies.merge_rules |= rules
        for tensors in self._objective.changed_tensors:
            tensors.set_rules(rules)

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
        rules, differences = self._real_differences(outcome, other, None)
        self._set_rules(rules)
        return {aspect: size for aspect, size in differences.items() if aspect.kind == "tensor"}

    def track(self, names: set[str]) -> bool:
        """Tracks these changed tensors in training, and returns whether there were any."""
        names = names if self._mode == "train" else set()
        for tensors in self._objective.changed_tensors:
            tensors.track(names)
        return bool(names)

    def _ignore_false_means(self, first: Outcome, second: Outcome) -> None:
        """Stops following the means whose counts are not the same in both cuts.

        A mean over a part of the batch has counts that add up to the same for any cut. The mean of
        a weight does not, nor does a mean that is taken in a loop over the samples.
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
        self._means.tracker.ignored |= false_means
