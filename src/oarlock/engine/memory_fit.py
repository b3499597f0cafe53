"""Decides `batch.micro: auto` and `recompute: auto`: the largest passes that fit in memory.

The first limit comes from what two small passes save for their backward pass. Whenever a step then
runs out of memory, it is taken back and repeated under a lower limit. The result is the same, but
for its rounding. So each limit is recorded with its first step, and a resume follows that record.
"""

import contextlib
import gc
import logging
import math
import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from oarlock import compat
from oarlock.checkpoint.metadata import PassLimitsMetadata
from oarlock.data.batch_split import BatchSplit
from oarlock.data.loader import MicroBatch
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.independence.check import LayoutCheck
from oarlock.errors import InputError
from oarlock.parallel.memory_votes import MemoryVotes, PeerOutOfMemory
from oarlock.settings import Settings
from oarlock.tracking.run_folder import RunFolder
from oarlock.watchdog.memory import free_bytes, is_out_of_memory

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.9
# A backward pass needs this many times what the forward pass has saved.
_BACKWARD_OVERHEAD = 1.2
# For each trained weight there will be a gradient, and two moments in Adam.
_STATE_FOR_EACH_WEIGHT = 3
_SHRINK = 0.8
# On the axes that split a model, the other ranks may be waiting for the one that has failed.
_SPLIT_VOTE_SECONDS = 60.0


class PassLimit(NamedTuple):
    """What keeps a pass within the memory.

    Attributes:
        samples: The most samples, or None for the default.
        tokens: The most tokens, which replaces `samples` where the batches are regrouped.
        recomputed: With `recompute: auto`, how many of a rank's blocks are recomputed.
    """

    samples: int | None = None
    tokens: int | None = None
    recomputed: int = 0


class _Load(NamedTuple):
    """The tokens of a step's largest pass, and its longest sample. Both are 0 if not known."""

    tokens: int
    longest: int


class StepDoesNotFit(Exception):
    """A step has been taken back, and is to be read and run again. All ranks raise it together."""


class MemoryFit:
    """Keeps the limits of a run, and applies them. All ranks call each method together.

    Attributes:
        is_on: Whether a setting is `auto`. If not, the methods do nothing.
        folder: The run folder, in which the limits are recorded, once the run may write there.
    """

    def __init__(
        self, settings: Settings, data: Datasets, layout_checks: Sequence[LayoutCheck]
    ) -> None:
        runner = layout_checks[0].runner
        self._cuts = settings.batch.micro == "auto"
        self._recomputes = settings.recompute == "auto"
        self.is_on = self._cuts or self._recomputes
        self.folder: RunFolder | None = None
        self._runner = runner
        self._data = data
        self._layout_checks = layout_checks
        self._sizes_vary = settings.batch.varies
        self._timeout = settings.timeout.step
        self._limits: dict[int, PassLimit] = {}
        self._current = PassLimit()
        mesh = runner.mesh
        choices = (settings.batch.micro, settings.recompute, settings.precision)
        self._fitted_to = f"{mesh.layout}, {data.batch_split}, {choices}"
        self._votes = MemoryVotes(mesh) if self.is_on and mesh.size > 1 else None

    def apply(self, step: int) -> bool:
        """Sets the limit of a step, and returns whether that has changed how batches are cut."""
        if not self.is_on:
            return False
        if not self._limits:
            self._limits[step] = self._estimate(step)
        first = min(self._limits)
        limit = self._limits[max(number for number in self._limits if number <= max(step, first))]
        before = self._current
        self._current = limit
        if self._recomputes:
            self._runner.model.recomputation.count = limit.recomputed
        if (limit.samples, limit.tokens) == (before.samples, before.tokens):
            return False
        self._data.limit_passes(limit.samples, limit.tokens)
        for check in self._layout_checks:
            check.forget_cut()
        return True

    def __str__(self) -> str:
        """Describes the present limit."""
        limit = self._current
        words = []
        if self._cuts and self._data.counts_tokens:
            words.append(f"passes of up to {limit.tokens:,} tokens")
        elif self._cuts:
            words.append(f"passes of up to {self._data.batch_split.largest_pass:,} samples")
        if self._recomputes:
            blocks = self._runner.model.recomputation.blocks
            words.append(f"{min(limit.recomputed, blocks)} of {blocks} blocks recomputed")
        return ", and ".join(words)

    @contextlib.contextmanager
    def guarding(self, step: int, micro_batches: list[MicroBatch]) -> Iterator[None]:
        """Wraps passes, and raises `StepDoesNotFit` if they run out of memory on any rank."""
        if not self.is_on:
            yield
            return
        gradients = self._runner.model.gradients
        load = _Load(
            max(micro.size * micro.length for micro in micro_batches),
            max(micro.length for micro in micro_batches),
        )
        try:
            with gradients.watching_memory(self._votes):
                yield
        except PeerOutOfMemory as error:
            failure: Exception = error
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not self._have_others_heard():
                self._record_for_restart(step, load)
                raise
            failure = error
        else:
            return
        traceback.clear_frames(failure.__traceback__)  # They hold the pass's activations.
        gradients.abandon_step()
        for check in self._layout_checks:
            check.take_back()
        gc.collect()
        if self._runner.mesh.device.type != "cpu":
            torch.accelerator.empty_cache()
        loads = self._runner.mesh.all_gather_object(tuple(load))
        limit = self._lowered(_Load(*map(max, zip(*loads, strict=True))), is_together=True)
        if limit is None:
            raise failure
        self._record(step, limit, is_together=True)
        self.apply(step)
        log.warning("Step %d has run out of memory, and is repeated with %s.", step, self)
        raise StepDoesNotFit

    def _have_others_heard(self) -> bool:
        layout = self._runner.mesh.layout
        is_split = layout.ranks > layout.data_ranks or layout.expert > 1
        seconds = min(self._timeout / 2, _SPLIT_VOTE_SECONDS if is_split else 1e6)
        return self._votes is None or self._votes.report(seconds)

    def _record_for_restart(self, step: int, load: _Load) -> None:
        limit = self._lowered(load, is_together=False)
        if limit is None:
            return
        if self._record(step, limit, is_together=False):
            advice = "The same command, or --restarts, goes on with smaller passes."
        else:
            advice = f"Set batch.micro={limit.samples}." if limit.samples else "Set recompute=true."
        log.warning("Other ranks were waiting, so the step could not be repeated. %s", advice)

    def _record(self, step: int, limit: PassLimit, is_together: bool) -> bool:
        """Sets the limit from a step on, and returns whether this rank has written that down."""
        self._limits = {number: old for number, old in self._limits.items() if number < step}
        self._limits[step] = limit
        if self.folder is None or (is_together and not self._runner.mesh.is_main):
            return False
        if not self.folder.has_progress():  # This host does not see the run folder.
            return False
        self.folder.update_progress(pass_limits=self.state_dict())
        return True

    def _lowered(self, load: _Load, is_together: bool) -> PassLimit | None:
        """Returns the next limit to try after a step with this load, or None if there is none."""
        limit = self._current
        split = self._data.batch_split
        has_tokens = self._data.counts_tokens and load.longest > 0
        if has_tokens and load.tokens > load.longest * split.unit:
            tokens = math.floor(min(load.tokens, limit.tokens or math.inf) * _SHRINK)
            smaller = self._split_within(min(tokens // load.longest, split.largest_pass))
            if smaller is not None and tokens >= load.longest * _SHRINK:
                return limit._replace(samples=smaller.micro, tokens=tokens)
        if self._cuts and not has_tokens:
            largest = split.largest_pass
            smaller = self._split_within(min(largest - 1, math.ceil(largest * _SHRINK)))
            if smaller is not None and smaller.largest_pass < largest:
                longest = load.longest or (self._longest_sample()[1] if is_together else 0)
                tokens = smaller.largest_pass * longest
                return limit._replace(samples=smaller.micro, tokens=tokens or None)
        blocks = self._runner.model.recomputation.blocks
        if self._recomputes and limit.recomputed < blocks:
            return limit._replace(recomputed=limit.recomputed + max(1, blocks // 8))
        return None

    def _split_within(self, samples: int) -> BatchSplit | None:
        """Returns the cut with the largest passes of up to this size, or else with the smallest."""
        largest = self._data.batch_split.largest_pass
        for size in (*range(samples, 0, -1), *range(max(samples, 0) + 1, largest + 1)):
            with contextlib.suppress(InputError):
                return self._data.split_for(size)
        return None

    def _longest_sample(self) -> tuple[int, int]:
        """Returns the position and the length of the first batch's longest sample, or zeros."""
        lengths = self._data.lengths_at(range(self._data.batch_split.size))
        return (lengths.index(max(lengths)), max(lengths)) if lengths else (0, 0)

    def _estimate(self, step: int) -> PassLimit:
        """Returns the limit under which the first batch's longest samples should fit."""
        mesh = self._runner.mesh
        model = self._runner.model
        recomputation = model.recomputation
        split = self._data.batch_split
        position, longest = self._longest_sample()
        start = position - position % split.unit

        def bytes_for_each_sample(recomputed: int) -> float:
            if self._recomputes:
                recomputation.count = recomputed
            saved = self._layout_checks[0].measure_activations(step, start)
            # A pipeline's first stage has a pass in flight for each rank.
            return max(saved, 1) * _BACKWARD_OVERHEAD * mesh.layout.pipeline

        trained = (compat.local_tensor(p) for p in model.parameters.values() if p.requires_grad)
        weights = sum(weight.nbytes for weight in trained if weight.device == mesh.device)
        has_state = step > 1  # The optimizer's has been loaded.
        state = weights * (1 if has_state else _STATE_FOR_EACH_WEIGHT)
        room = max(free_bytes(mesh.device) * _USABLE_SHARE - state, 0)
        plain = bytes_for_each_sample(0)
        limit = PassLimit()
        if self._cuts:
            fitting = min(mesh.all_gather_object(room / plain))
            if fitting < split.largest_pass or self._sizes_vary:
                split = self._split_within(math.floor(fitting)) or split
                tokens = math.floor(max(fitting, split.unit) * longest)
                limit = PassLimit(split.micro, tokens or None)
        if self._recomputes:
            blocks = max(recomputation.blocks, 1)
            excess = plain - room / split.largest_pass
            needed = 0
            if any(mesh.all_gather_object(excess > 0)):
                for_each_block = max(plain - bytes_for_each_sample(blocks), 1) / blocks
                # One block's activations exist again while it is recomputed.
                needed = min(blocks, math.ceil(excess / for_each_block) + 1)
            limit = limit._replace(recomputed=max(0, *mesh.all_gather_object(needed)))
        return limit

    def state_dict(self) -> PassLimitsMetadata | None:
        """Returns each limit with its first step, or None if there are none."""
        if not self._limits:
            return None
        limits = [[step, *limit] for step, limit in self._limits.items()]
        return {"fitted_to": self._fitted_to, "limits": limits}

    def load_state_dict(self, state: PassLimitsMetadata | None) -> None:
        """Takes up saved limits if they are for this layout, unless it has limits already."""
        if not self.is_on or not state or state["fitted_to"] != self._fitted_to:
            return
        self._limits = self._limits or {n: PassLimit(*limit) for n, *limit in state["limits"]}
