"""Records when each of a rank's tensors is allocated and freed, and sums that up for a step.

`MemoryTracker` keeps a list of every change in size, and not a running total, because a tensor's
kind is often known only later. For example, a tensor counts as a gradient only once it has been
assigned to a parameter's `grad`. A *span* is a range of indices into that list, and so a period of
the dry run.
"""

import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from torch import UntypedStorage

Kind = Literal["weights", "gradients", "optimizer", "gathered", "activations"]
# Whether a tensor's values are real, were computed from stand-ins, or do not exist.
ValueState = Literal["known", "guessed", "unknown"]

# The kinds that last from one step to the next, and those that come and go within a step.
_PERSISTENT: tuple[Kind, ...] = ("weights", "optimizer")
_TRANSIENT: tuple[Kind, ...] = ("gradients", "gathered", "activations")


class ModelLocation(NamedTuple):
    """Where in the model a forward pass is. The profiler uses it to attribute costs."""

    link: int = 0
    """The index of the latest module in the chain, between which a pipeline can cut."""
    block: str | None = None
    """The path of the enclosing module of `plan.blocks`, if there is one."""
    is_split: bool = False
    """Whether tensor parallelism would divide the work here among its ranks."""


@dataclass(eq=False, slots=True)
class Allocation:
    """The memory of one tensor storage."""

    tracker: "MemoryTracker"
    size: int = 0
    values: ValueState = "known"
    kind: Kind = "activations"
    is_on_host: bool = False
    """Whether a run on GPUs would keep it in host memory."""
    is_from_weights: bool = False
    """Whether it was made from weights alone, as autocast's copies are. It then does not grow with
    the batch."""
    location: ModelLocation | None = None
    """Where it was made, if the profiler was running."""
    storage_ref: weakref.ref[UntypedStorage] | None = None
    """A weak reference to the storage, whose callback records that it was freed. Python calls the
    callback only if the reference itself is still alive, so it is kept here."""

    def resize(self, size: int) -> None:
        """Records a new size in bytes. A size of 0 frees it."""
        self.tracker.changes.append((self, size - self.size))
        self.size = size


class SpanUsage(NamedTuple):
    """How memory changed over a span, in bytes, from its level at the span's start."""

    growth: int
    """The change by the end of the span."""
    peak: int
    """The greatest increase at any moment."""


@dataclass(frozen=True)
class MemoryUsage:
    """The bytes that a rank needs on its device during a step.

    Each of the first five fields is the highest level of one kind of memory. They reach those
    levels at different moments, so they may add up to more than `peak`. `gathered` is FSDP's
    unsharded weights and its communication buffers. `on_host` is the peak of what is offloaded to
    host memory.
    """

    weights: int
    gradients: int
    optimizer: int
    gathered: int
    activations: int
    peak: int
    on_host: int


@dataclass
class MemoryTracker:
    """The history of one rank's memory during a dry run."""

    changes: list[tuple[Allocation, int]] = field(default_factory=list)
    """Each change of an allocation's size in bytes, in order."""
    operators: int = 0
    """How many operators the rank has run."""
    location: ModelLocation | None = None
    """Where in the model the step is. New allocations record it."""

    def now(self) -> int:
        """Returns the index of the next change, to mark the start or the end of a span."""
        return len(self.changes)

    def allocate(self, size: int) -> Allocation:
        """Records a new allocation of `size` bytes."""
        allocation = Allocation(self, location=self.location)
        allocation.resize(size)
        return allocation

    def live_at(self, moment: int) -> dict[Allocation, int]:
        """Returns the allocations that existed at a moment, with the sizes that they had then."""
        sizes: dict[Allocation, int] = {}
        for allocation, change in self.changes[:moment]:
            sizes[allocation] = sizes.get(allocation, 0) + change
        return {allocation: size for allocation, size in sizes.items() if size}

    def step_usage(self, spans: Sequence[range], batch_bytes: int) -> MemoryUsage:
        """Returns the memory of the step that consists of these spans, one after another.

        A span may occur several times, as a pipeline's repeated passes do. The optimizer's state
        counts from the start, as it would in every step but the first. `batch_bytes` is added to
        the activations, because the batch was read before the tracking began.
        """
        usage = functools.cache(self._span_usage)
        before_step = range(spans[0].start)
        until_end = range(spans[-1].stop)

        def highest(kinds: tuple[Kind, ...], on_host: bool = False) -> int:
            persistent = tuple(kind for kind in kinds if kind in _PERSISTENT)
            transient = tuple(kind for kind in kinds if kind in _TRANSIENT)
            total = usage(until_end, persistent, on_host).growth
            total += usage(before_step, transient, on_host).growth
            total += _peak_in_sequence(usage(span, transient, on_host) for span in spans)
            if "activations" in kinds and not on_host:
                total += batch_bytes
            return total

        all_kinds = get_args(Kind)
        parts = {kind: highest((kind,)) for kind in all_kinds}
        return MemoryUsage(
            **parts, peak=highest(all_kinds), on_host=highest(all_kinds, on_host=True)
        )

    def _span_usage(self, span: range, kinds: tuple[Kind, ...], on_host: bool) -> SpanUsage:
        """Adds up a span's changes to allocations of these kinds, on the host or on the device."""
        changes = (
            change
            for allocation, change in self.changes[span.start : span.stop]
            if allocation.kind in kinds and allocation.is_on_host == on_host
        )
        levels = list(itertools.accumulate(changes, initial=0))
        return SpanUsage(levels[-1], max(levels))


def _peak_in_sequence(usages: Iterable[SpanUsage]) -> int:
    """Returns the greatest increase of memory over spans that follow one another."""
    level = 0
    peak = 0
    for usage in usages:
        peak = max(peak, level + usage.peak)
        level += usage.growth
    return peak
