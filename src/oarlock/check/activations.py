"""Records what each module is given and returns, in a form that can be compared across layouts.

For each sample, only the number of elements in its tensor and their sum of squares are kept.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.engine.building.task import Task
from oarlock.metrics.values import Mean
from oarlock.random.keys import RngScope
from oarlock.random.seeds import generator_fingerprint

Side = Literal["input", "output"]


class ModuleEvent(NamedTuple):
    """The moment at which a module is entered or left."""

    path: str
    side: Side
    call: int
    """How often the module has been called before, in the same pass."""


class TensorSummary(NamedTuple):
    """The number of elements of one sample's tensor, and the sum of their squares."""

    numel: int
    sum_of_squares: float


@dataclass
class ActivationTrace:
    """What one rank has recorded during the first step.

    Attributes:
        summaries: For each event, a summary of each sample's tensor, keyed by the sample's
            position in the training data. The events are in the order of their first occurrence.
        draws: The events just before which something drew from a global random generator.
        task_draws: Whether the task drew from a global random generator.
        loss_counts_samples: Whether the loss was always a mean over samples, and not over tokens
            or anything else.
        batch_norms: The paths of the batch norm layers that are in training mode.
    """

    summaries: dict[ModuleEvent, dict[int, TensorSummary]] = field(default_factory=dict)
    draws: set[ModuleEvent] = field(default_factory=set)
    task_draws: bool = False
    loss_counts_samples: bool = True
    batch_norms: set[str] = field(default_factory=set)


class ActivationRecorder:
    """Fills an `ActivationTrace`, by hooking every module and by observing the task."""

    def __init__(self, model: nn.Module, task: Task, scope: RngScope) -> None:
        self._model = model
        self._task = task
        self._scope = scope
        self.trace = ActivationTrace()
        # The number of calls so far, keyed by the positions of the micro-batch's samples, the
        # module's path and the side.
        self._call_counts: Counter[tuple[Sequence[int], str, Side]] = Counter()
        self._last_fingerprint: int | None = None

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Records the forward passes that run within the block."""
        with contextlib.ExitStack() as undo:
            for path, module in self._model.named_modules():
                if isinstance(module, compat.BatchNorm) and module.training:
                    self.trace.batch_norms.add(path)
                before = functools.partial(self._before_module, path)
                after = functools.partial(self._after_module, path)
                undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(after))
            self._task.observer = self
            try:
                yield
            finally:
                self._task.observer = None

    @contextlib.contextmanager
    def start_over(self) -> Iterator[None]:
        """Forgets what has been recorded by the end of the block, such as the run's own trial."""
        yield
        self.trace.summaries.clear()
        self.trace.draws.clear()
        self.trace.task_draws = False
        self.trace.loss_counts_samples = True
        self._call_counts.clear()
        self._last_fingerprint = None

    def before_task(self) -> None:
        """Takes note of the random generators' state, so that earlier draws are not the task's."""
        self._has_drawn()

    def after_task(self, loss: Mean | None, samples: int) -> None:
        """Records whether the task drew random numbers, and whether it averaged over samples."""
        self.trace.task_draws |= self._has_drawn()
        self.trace.loss_counts_samples &= loss is not None and bool(loss.count == samples)

    def _has_drawn(self) -> bool:
        """Returns whether a global random generator has advanced since this method last ran."""
        previous = self._last_fingerprint
        self._last_fingerprint = generator_fingerprint(torch.device("cpu"))
        return previous not in (None, self._last_fingerprint)

    def _before_module(self, path: str, _: nn.Module, args: object, kwargs: object) -> None:
        self._record_event(path, "input", (args, kwargs))

    def _after_module(self, path: str, _: nn.Module, _args: object, output: object) -> None:
        self._record_event(path, "output", output)

    def _record_event(self, path: str, side: Side, value: object) -> None:
        """Summarises the first float tensor in `value`, if that has a row for each sample."""
        if compat.is_in_backward():  # The module is being recomputed.
            return
        positions = self._scope.positions
        event = ModuleEvent(path, side, self._call_counts[positions, path, side])
        self._call_counts[positions, path, side] += 1
        if self._has_drawn():
            self.trace.draws.add(event)
        by_position = self.trace.summaries.setdefault(event, {})
        leaves = compat.tree_leaves(value)
        tensor = next((x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()), None)
        if tensor is None or tensor.shape[:1] != (len(positions),):
            return
        rows = tensor.detach().reshape(len(positions), -1).double().nan_to_num(0, 0, 0)
        for position, squares in zip(positions, rows.square().sum(1).tolist(), strict=True):
            by_position[position] = TensorSummary(rows.shape[1], squares)
