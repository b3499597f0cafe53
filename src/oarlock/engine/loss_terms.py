"""Combines a loss of several terms, each of which is a mean over a count of its own.

For example, one term is divided by the global batch's number of tokens, and another by its number
of sequences. One backward pass has to serve both, so each count is summed over all micro-batches
and ranks beforehand. Each term's total is then weighted by `samples / count`, where `samples` is
the size of the global batch, and the optimizer divides the gradient by `samples` as usual.
"""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.distributed import objects
from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.engine.forward_backward import Metrics
from oarlock.errors import InputError, join_names
from oarlock.metrics.accumulators import Accumulator
from oarlock.metrics.values import LossTerm, Mean

Counts = Mapping[str, Tensor | float]
"""What the task's `counts` method returns for a micro-batch: a count for each term's name."""


class LossTermWeights:
    """Holds the weight of each loss term for the current step."""

    def __init__(self, mesh: Mesh) -> None:
        self._device = mesh.device
        is_alone = mesh.layout.stage_ranks == 1
        self._group = None if is_alone else mesh.new_group(*STAGE_AXES)
        self._host_group = None if is_alone else mesh.new_host_group(*STAGE_AXES)
        self._names: list[str] | None = None
        self._weights: dict[str, Tensor] = {}

    def compute(self, micro_batch_counts: Iterable[Counts], samples: int) -> None:
        """Computes the step's weights, with one all-reduce, from this rank's counts and samples.

        A rank that has no samples to compute a loss on passes counts of zero.
        """
        totals: dict[str, Accumulator] = {}
        for counts in micro_batch_counts:
            names = sorted(counts)
            self._check_names(names)
            for name in names:
                totals.setdefault(name, Accumulator()).add(counts[name])
        accumulators = [Accumulator(samples), *totals.values()]
        sums = torch.stack([accumulator.as_tensor(self._device) for accumulator in accumulators])
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        weights = torch.where(sums[1:] != 0, sums[0] / sums[1:], 0)
        self._weights = dict(zip(totals, weights.unbind(), strict=True))

    def _check_names(self, names: list[str]) -> None:
        """Refuses a micro-batch whose terms have other names than the first micro-batch's.

        On the first call, the ranks also compare their names with each other.
        """
        expected = [self._names or names]
        if self._names is None and self._host_group is not None:
            expected = objects.all_gather_object(names, self._host_group)
        self._names = expected[0]
        other_names = next((other for other in expected if other != names), None)
        if other_names:
            raise InputError(
                f"task: counts gave {join_names(names)} for one micro-batch and "
                f"{join_names(other_names)} for another. Give every term each time, with a count "
                "of 0 where it has nothing."
            )

    def combine(self, metrics: Metrics, samples: int) -> Mean:
        """Returns the weighted sum of a micro-batch's terms, as one loss over its samples."""
        terms = (value for value in metrics.values() if isinstance(value, LossTerm))
        return Mean(sum(term.total * self._weights[term.name] for term in terms), samples)
