"""Decides how a training batch of each size is divided among the ranks and their passes."""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from oarlock.data.batch_sizes import BatchSizes
from oarlock.data.batch_split import BatchSplit
from oarlock.distributed.layout import Layout
from oarlock.errors import InputError
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.settings import Settings


def make_batch_split(
    settings: Settings,
    layout: Layout,
    group: int = 1,
    fitted: int | None = None,
    size: int | None = None,
    splits_groups: bool = False,
) -> BatchSplit:
    """Divides a step's batch among the data ranks, and each rank's share into micro-batches.

    Args:
        settings: The run's settings.
        layout: The run's layout.
        group: The number of consecutive samples that the task needs in one call, as a contrastive
            loss does. Each such group stays within one micro-batch if the batch can be divided that
            way. Otherwise the result has `splits_groups` set.
        fitted: The number of samples that `batch.micro: auto` stands for, if that is less than the
            default.
        size: The size of the batch, if that is not `batch.size`.
        splits_groups: Whether to set that even if the groups would fit.
    """
    size = size or settings.batch.size
    norm_group = settings.batch_norm.group or size
    if size % norm_group:
        raise InputError(f"batch_norm.group: {norm_group} does not divide batch.size, {size}.")
    micro = settings.batch.fixed_micro or fitted
    may_shrink = "auto" in (settings.batch.micro, settings.recompute)
    split = BatchSplit(size, micro, layout.data_ranks, group=group, may_shrink=may_shrink)
    # The statistics of the whole batch are summed over the ranks.
    if norm_group < size or (settings.batch_norm.group and settings.batch.varies):
        split = replace(split, norm_group=norm_group)
    if group > 1 and not splits_groups:
        with contextlib.suppress(InputError):
            return _fit_to_schedule(split, settings, layout)
    return _fit_to_schedule(replace(split, splits_groups=group > 1), settings, layout)


def _fit_to_schedule(split: BatchSplit, settings: Settings, layout: Layout) -> BatchSplit:
    """Checks the split, and gives it a number of micro-batches that the pipeline can take."""
    max_passes = split.min_units_per_rank
    # The user cannot choose sizes that divide well. So a pass may get one unit more than `micro`.
    is_lenient = settings.batch.tokens is not None
    if is_lenient and 0 < max_passes < split.passes:
        split = replace(split, given_passes=max_passes)
    split.check()
    if layout.pipeline == 1:
        return split
    schedule = PipelineSchedule.from_settings(settings.pipeline, layout.pipeline)
    passes = schedule.choose_micro_batches(split.micro and split.passes, max_passes)
    if passes is None and is_lenient:
        passes = next(filter(schedule.accepts, range(max_passes, 0, -1)), None)
    if passes is None:
        candidates = itertools.count(max(split.passes, max_passes))
        needed = next(count for count in candidates if schedule.accepts(count))
        raise InputError(
            f"batch.size: {schedule.name} needs {needed} micro-batches here, but a rank's share is "
            f"{max_passes} samples. Use {needed * split.ranks}, or another pipeline.schedule."
        )
    return replace(split, given_passes=passes)


class Batching:
    """The splits of all the sizes that a run's batches have.

    Args:
        group_for: Returns how many consecutive samples the task needs together in a batch of a
            given size.

    Attributes:
        fitted: The number of samples that `batch.micro: auto` stands for, if it has a limit.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        sizes: BatchSizes,
        group_for: Callable[[int], int] = lambda _: 1,
    ) -> None:
        self.sizes = sizes
        self.fitted: int | None = None
        self._settings = settings
        self._layout = layout
        self._group_for = group_for
        self._extremes: list[int] = []
        self._splits: dict[tuple[int, int | None], BatchSplit] = {}

    @property
    def typical(self) -> BatchSplit:
        """The split that stands for all."""
        unit = self.sizes.unit
        return self.split(max(self.sizes.typical // unit, 1) * unit)

    def check_all_sizes(self, steps: int) -> None:
        """Refuses a layout that cannot take every batch of a run with this many steps."""
        if self._settings.batch.varies:
            least_passes = 1 if self._layout.pipeline == 1 else 4 * self._layout.pipeline
            enough = self._layout.data_ranks * least_passes * self.sizes.unit
            self._extremes = self.sizes.extremes(steps, enough)
            self._splits = {}
            self.split(self._extremes[0])

    def split(self, size: int) -> BatchSplit:
        """Returns the split of a training batch of this size."""
        if (size, self.fitted) not in self._splits:
            self._splits[size, self.fitted] = self.split_within(size, self.fitted)
        return self._splits[size, self.fitted]

    def split_within(self, size: int, fitted: int | None) -> BatchSplit:
        """Returns the split that a batch would have under another limit of `batch.micro: auto`.

        What is true of any size counts for all, so that one trial of the layout serves the run.
        """
        others = [self._make(other, fitted, False) for other in self._extremes]
        split = self._make(size, fitted, any(other.splits_groups for other in others))
        return replace(split, cuts_other_sizes=any(other.passes > 1 for other in others))

    def _make(self, size: int, fitted: int | None, splits_groups: bool) -> BatchSplit:
        settings = self._settings
        group = self._group_for(size)
        try:
            return make_batch_split(settings, self._layout, group, fitted, size, splits_groups)
        except InputError as error:
            if settings.batch.tokens is not None:
                raise InputError(
                    f"batch.tokens: a batch has only {size} samples, which are too few for the "
                    f"layout {self._layout}. Raise batch.tokens, or leave out the longest samples."
                ) from error
            if size != settings.batch.size:
                raise InputError(f"batch.schedule: {error}") from error
            raise


def unit_of_budget(settings: Settings, coupled: object) -> int:
    """Returns the number of which a batch's size has to be a multiple, under `batch.tokens`."""
    if settings.batch.tokens is None:
        return 1
    return math.lcm(settings.batch_norm.group or 1, coupled if type(coupled) is int else 1)
