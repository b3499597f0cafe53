"""Makes one loss of several terms, each of which is a mean over things of its own."""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from oarlock.engine.training.passes import Metrics
from oarlock.errors import InputError, listing
from oarlock.mesh import Mesh, objects
from oarlock.mesh.layout import STAGE_AXES
from oarlock.metrics.totals import Tally
from oarlock.metrics.values import Mean, Term

Counts = Mapping[str, Tensor | float]


class Terms:
    """One backward pass serves all terms, so their global counts have to be known before it."""

    def __init__(self, mesh: Mesh) -> None:
        self._device, is_alone = mesh.device, mesh.layout.stage_ranks == 1
        self._group = None if is_alone else mesh.new_group(*STAGE_AXES)
        self._host = None if is_alone else mesh.new_host_group(*STAGE_AXES)
        self._names: list[str] | None = None
        self._weights: dict[str, Tensor] = {}

    def weigh(self, parts: Iterable[Counts], samples: int) -> None:
        """From all that this rank will score in the step. One that scores nothing gives zeros."""
        tallies: dict[str, Tally] = {}
        for counts in parts:
            self._check_names(sorted(counts))
            for name in sorted(counts):
                tallies.setdefault(name, Tally()).add(counts[name])
        sums = torch.stack(
            [tally.on(self._device) for tally in (Tally(samples), *tallies.values())]
        )
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        # The step divides by the number of samples, as it does for a plain mean.
        weights = torch.where(sums[1:] != 0, sums[0] / sums[1:], 0)
        self._weights = dict(zip(tallies, weights.unbind(), strict=True))

    def _check_names(self, names: list[str]) -> None:
        seen = [self._names or names]
        if self._names is None and self._host is not None:
            seen = objects.all_gather(names, self._host)
        self._names = seen[0]
        if other := next((theirs for theirs in seen if theirs != names), None):
            raise InputError(
                f"task: counts gave {listing(names)} for one micro-batch and {listing(other)} for "
                "another. Give every term each time, with a count of 0 where it has nothing."
            )

    def combined(self, metrics: Metrics, samples: int) -> Mean:
        terms = (value for value in metrics.values() if isinstance(value, Term))
        return Mean(sum(term.total * self._weights[term.name] for term in terms), samples)
