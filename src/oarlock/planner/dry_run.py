"""Has the engine build a layout and take a step, on hollow tensors and with pretended peers."""

import contextlib
import copy
import gc
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.distributed.devices import COMPUTE_DTYPES
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, OarlockError, first_line
from oarlock.parallel import trial
from oarlock.planner import emulation
from oarlock.planner.batches import Batches, bytes_of
from oarlock.planner.emulation import collectives, pretend_job
from oarlock.planner.hardware import Hardware
from oarlock.planner.ledger import Ledger
from oarlock.planner.memory import Memory, read_memory, sort_tensors
from oarlock.planner.shape_only import Hollow, Unfollowable, users_line
from oarlock.settings import Settings

# Passes beyond the second are followed where each leaves something behind, up to so many operators.
_OPERATORS_IN_PASSES = 50_000
_fill = ParallelModel.init_weights


class Rank(Trainer):
    """The first rank of one place in the pipeline."""

    def __init__(self, settings: Settings, place: int, ledger: Ledger) -> None:
        mesh = Mesh(settings)
        self.ledger = ledger
        mesh.coordinates["pipeline"] = place
        super().__init__(settings, mesh, weights_follow=True)
        self.create_optimizer(is_new_run=False)
        # The norm means nothing here, and a skipped update would make no state.
        vars(self.optimizer.skip_policy)["should_skip"] = lambda step, norm: torch.tensor(False)

    def _create_forward_backward(self) -> ForwardBackward:
        if self.model.stages is None:
            return super()._create_forward_backward()
        how = self.mesh, self.settings, lambda: self.steps, self.data.batch_split.passes
        return emulation.ShortPasses(self.model, *how)


@dataclass
class Rehearsal:
    memory: list[Memory] = field(default_factory=list)
    """For each place in the pipeline."""
    stages: str | None = None
    failure: str | None = None
    """Why the step could not be followed. Then there are no figures for activations."""


class Rehearser:
    """Where rehearsals take place."""

    def __init__(self, settings: Settings, hardware: Hardware) -> None:
        self.batches = Batches(settings)
        self._hardware = hardware
        self.steps = self.batches.data.total_steps()
        self._chosen = chosen = settings.runtime.cpu
        halves = COMPUTE_DTYPES.values() if hardware.is_cpu and chosen.widen_products else ()
        self.mode = Hollow([dtype for dtype in halves if not compat.cpu_has_fast_matmul(dtype)])
        on_gloo = hardware.is_cpu and not chosen.shared_memory
        self.mode.specials = collectives(self.mode, on_gloo)
        self._trials: dict[Any, Any] = {}
        self.has_left_passes_out = False
        self._operators_in_a_pass = 1
        self.operators = 0
        """How many all rehearsals have followed: a measure of their cost that always repeats."""

    def group(self, settings: Settings) -> int:
        """How many samples the task needs together."""
        with self.mode.active():
            task = Task(settings.task, self.batches.data.facts, torch.device("cpu"), torch.float32)
        return task.group_size(settings.batch.size)

    def fill(self, rank: Rank) -> None:
        """Refuses a model on the meta device that nothing would give values to."""
        with self.mode.active(), mock.patch.object(rank.model.tables, "init_weights"):
            _fill(rank.model, (), in_tiles=False)  # Fewer operators, and no values anyway.

    @contextlib.contextmanager
    def built(
        self, settings: Settings, devices: int, only_first: bool = False
    ) -> Iterator[list[Rank]]:
        """Refuses what the engine refuses."""
        layout = Layout.fit(settings.mesh, devices)
        with contextlib.ExitStack() as stack:
            check_settings(settings, devices)
            stack.enter_context(pretend_job(devices))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # What is computed is too small to share out.
            for switch in self._switches(layout):
                stack.enter_context(switch)
            gc.collect()  # Earlier rehearsals.
            ranks = []
            for place in range(1 if only_first else layout.pipeline):
                self.mode.ledger = Ledger()
                with self.mode.active(), _naming_constructor():
                    ranks.append(Rank(self._to_rehearse(settings), place, self.mode.ledger))
                stack.callback(ranks[-1].close)
            yield ranks

    def _to_rehearse(self, settings: Settings) -> Settings:
        model = settings.model
        unloaded = {"init_from": None}
        if not model.is_factory():  # The engine changes the module that it is given.
            model = replace(model, type=copy.deepcopy(model.target()))
        changes = {
            "model": model,
            "data": self.batches.reopened(settings.data),
            "companions": {
                n: c.model_copy(update=unloaded) for n, c in settings.companions.items()
            },
            "runtime": settings.runtime.model_copy(update={"device": "cpu"}),
            "steps": self.steps,
            "compile": False,
            "log": settings.log.model_copy(update={"peak_flops": None}),
        }
        return settings.model_copy(update=changes | unloaded)

    def _switches(self, layout: Layout) -> Iterator[contextlib.AbstractContextManager[Any]]:
        yield from emulation.of_device(self._hardware.is_cpu, self._chosen)
        yield mock.patch.object(ParallelModel, "init_weights")
        for name in ("trace_chains", "try_tensor_degree"):
            yield mock.patch.object(trial, name, self._once(getattr(trial, name), layout.context))

    def _once(self, function: Callable[..., Any], context: int) -> Callable[..., Any]:
        """The engine's trials take long, and show the same for every rank and most layouts."""

        def remembered(model: torch.nn.Module, *arguments: Any) -> Any:
            shapes = tuple(parameter.shape for parameter in model.parameters())
            key = function.__name__, type(model), shapes, repr(arguments[:-1]), context
            if key not in self._trials:
                self._trials[key] = function(model, *arguments)
            return self._trials[key]

        return remembered

    def step(self, ranks: list[Rank], only_one_pass: bool = False) -> Rehearsal:
        first = ranks[0]
        mode = self.mode
        shares = first.data.batch_split
        accumulates = shares.splits_groups or bool(first.model.tables.entries)
        most = max(
            emulation.PASSES, _OPERATORS_IN_PASSES // self._operators_in_a_pass * accumulates
        )
        passes = 1 if only_one_pass else min(shares.passes, most)
        self.has_left_passes_out |= accumulates and passes == most < shares.passes
        micro_batches = self.batches.of_first_rank(shares, passes)
        # A GPU gets one micro-batch at a time.
        held = shares.passes if self._hardware.is_cpu else 1
        batch_bytes = bytes_of(micro_batches[0].batch) * held
        rehearsal = Rehearsal(stages=str(first.model.stages) if first.model.stages else None)
        with mode.active(), mock.patch.object(mode, "is_in_step", True):
            try:
                spans = self._follow(ranks, micro_batches)
            except OarlockError:
                raise
            except Exception as error:
                rehearsal.failure = _explained(error)
                spans = [self._update_alone(rank) for rank in ranks]
            for rank in ranks:
                mode.ledger = rank.ledger
                sort_tensors(rank, mode, has_host=not self._hardware.is_cpu)
        for rank, some in zip(ranks, spans, strict=True):
            self.operators += rank.ledger.operators
            some[-1] = range(some[-1].start, rank.ledger.now())
            rehearsal.memory.append(read_memory(rank.ledger, some, batch_bytes))
        if self.operators == first.ledger.operators:  # The first of all, which has one pass.
            self._operators_in_a_pass = self.operators
        return rehearsal

    def _follow(self, ranks: list[Rank], micro_batches: list[MicroBatch]) -> list[list[range]]:
        buckets = self._prepare_pipeline(ranks, micro_batches[0]) if len(ranks) > 1 else []
        gc.collect()  # What the build has dropped.
        spans = []
        for rank in ranks:
            self.mode.ledger = rank.ledger
            start = rank.ledger.now()
            sort_tensors(rank, self.mode, has_host=False)
            rank.step(micro_batches)
            step = range(start, rank.ledger.now())
            passes = rank.forward_backward
            spans.append(
                list(passes.spans(step)) if isinstance(passes, emulation.ShortPasses) else [step]
            )
        del buckets
        return spans

    def _prepare_pipeline(self, ranks: list[Rank], micro: MicroBatch) -> list[torch.Tensor]:
        """Returns the buffers in which stages add up the gradients of weights that they share."""
        post = emulation.Post()
        buckets = []
        cut = ranks[0].model.stages
        passes: list[Any] = [rank.forward_backward for rank in ranks]
        assert cut is not None
        for rank, short in zip(ranks, passes, strict=True):
            self.mode.ledger = rank.ledger
            short.shorten(post, rank.ledger, rank.data.batch_split.passes)
            others = {n for other in ranks if other is not rank for n in other.optimizer.parameters}
            tied = [p for name, p in rank.optimizer.parameters.items() if name in others]
            buckets += [torch.empty_like(compat.local_tensor(parameter)) for parameter in tied]
        # Ranks that follow each other learn it anyway, but for a first round without gradients.
        for stage, owner in enumerate(cut.owners[:-1]) if len(cut.owners) > len(ranks) else ():
            self.mode.ledger = ranks[owner].ledger
            passes[owner].announce(stage, micro)
        return buckets

    def _update_alone(self, rank: Rank) -> list[range]:
        """So that there are gradients and optimizer state to count."""
        self.mode.ledger = rank.ledger
        rank.model.gradients.reshard()
        gc.collect()
        start = rank.ledger.now()
        for parameter in rank.optimizer.parameters.values():
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            )
        with mock.patch.object(rank.optimizer, "tables", {}):
            rank.optimizer.update(1, 1.0, 1.0, vote=False)
        return [range(start, rank.ledger.now())]


@contextlib.contextmanager
def _naming_constructor() -> Iterator[None]:
    try:
        yield
    except Unfollowable as error:
        raise InputError(
            f"model: it cannot be built without memory: {_explained(error)}."
        ) from None


def _explained(error: Exception) -> str:
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f"{f'at {line}, ' if line else ''}{first_line(error)[:300]}"


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """What the engine would say of hollow tensors is not true of real ones."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
