"""The subclasses of the engine's parts that a dry run builds and steps.

They are the real `Trainer`, `ParallelModel` and pipeline, except that weights get no values, no
update is skipped, and the ranks of a pipeline run one after another in this process.
"""

import functools
import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.scalars import Scalar
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.forward_backward import ForwardBackward
from oarlock.engine.pipeline_forward_backward import PipelineForwardBackward, TrainingOrder
from oarlock.engine.trainer import Trainer
from oarlock.optim.skip_step import SkipStepPolicy
from oarlock.parallel.pipeline.p2p import P2PChannel, StageMessage
from oarlock.parallel.pipeline.schedules import PipelineAction, StageTransfer
from oarlock.parallel.pipeline.tracing import ChainTrace
from oarlock.parallel.splitting.trial import SplitPlan
from oarlock.settings import Settings
from oarlock.shape_only.memory import Kind, MemoryTracker
from oarlock.shape_only.mode import ShapeOnlyMode

# The first pass of a step gathers weights and makes gradients. All later ones are like the second.
DISTINCT_PASSES = 2


@dataclass
class TrialCache:
    """The results of the trial runs with which the axes find what to split.

    These trials are slow, and give the same result for every rank and for most layouts.
    """

    splits: dict[Hashable, SplitPlan] = field(default_factory=dict)
    traces: dict[Hashable, ChainTrace] = field(default_factory=dict)


class DryRunModel(ParallelModel):
    """A model that caches its trial runs in a `TrialCache`, and does not initialise its weights."""

    def __init__(
        self,
        trials: TrialCache,
        module: nn.Module,
        settings: Settings,
        mesh: Mesh,
        sample: MicroBatch | None,
        *others: Any,
    ) -> None:
        self._trials = trials
        super().__init__(module, settings, mesh, sample, *others)

    def init_weights(self, to_be_loaded: Collection[str], in_tiles: bool) -> None:
        """Does nothing, because shape-only tensors hold no values."""

    def _trial_key(self) -> tuple[object, ...]:
        shapes = tuple(parameter.shape for parameter in self.module.parameters())
        return type(self.module), shapes, repr(replace(self.plan, chain=[]))

    def find_split(self, sample: MicroBatch, tensor: int, context: int) -> SplitPlan:
        """Puts the split together from a trial of each axis alone, which takes fewer trials."""
        weights = self._find_split_once(sample, tensor, 1) if tensor > 1 else SplitPlan()
        entries = self._find_split_once(sample, 1, 2).entries if context > 1 else {}
        return replace(weights, entries=entries)

    def _find_split_once(self, sample: MicroBatch, tensor: int, context: int) -> SplitPlan:
        key = self._trial_key(), tensor, context, tensor > 1 and self._mesh.layout.expert > 1
        if key not in self._trials.splits:
            self._trials.splits[key] = super().find_split(sample, tensor, context)
        return self._trials.splits[key]

    def _trace_model(self) -> ChainTrace:
        key = self._trial_key(), tuple(self.plan.chain)
        if key not in self._trials.traces:
            self._trials.traces[key] = super()._trace_model()
        return self._trials.traces[key]


class _NeverSkip(SkipStepPolicy):
    """Never skips an update, because a skipped update would create no optimizer state to count.

    The gradient norm that a real run decides by means nothing in a dry run.
    """

    def should_skip(self, step: int, norm: Scalar) -> Scalar:
        return torch.tensor(False)


class DryRunTrainer(Trainer):
    """The trainer of one pipeline rank, which stands for all ranks that have the same stages.

    Attributes:
        tracker: The history of this rank's memory.
    """

    def __init__(
        self, settings: Settings, pipeline_rank: int, tracker: MemoryTracker, trials: TrialCache
    ) -> None:
        self.tracker = tracker
        mesh = Mesh(settings)
        mesh.coordinates["pipeline"] = pipeline_rank
        model_factory = functools.partial(DryRunModel, trials)
        super().__init__(settings, mesh, weights_follow=True, model_factory=model_factory)
        self.create_optimizer(is_new_run=False)
        for optimizer in self.optimizers.values():
            optimizer.skip_policy = _NeverSkip(settings.guard, mesh.device)

    def _create_forward_backward(self) -> ForwardBackward:
        if self.model.stages is None:
            return super()._create_forward_backward()
        return DryRunPipeline(
            self.model, self.companions, self.mesh, self.settings, lambda: self.steps
        )

    def update_with_zero_gradients(self) -> None:
        """Updates without any pass, so that there are gradients and optimizer state to count."""
        for optimizer in self.optimizers.values():
            for parameter in optimizer.parameters.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            # The tables are left out, because they have gradients only after a finished step.
            tables = optimizer.tables
            optimizer.tables = {}
            try:
                optimizer.update(1, 1.0, 1.0, vote=False)
            finally:
                optimizer.tables = tables

    def label_allocations(self, mode: ShapeOnlyMode, has_host: bool) -> None:
        """Labels the engine's weights, gradients and optimizer state. All else is activations.

        `has_host` is true if the planned device's memory is separate from host memory, as on a GPU.
        """
        for kind, is_on_host, value in self._held_tensors():
            for allocation in map(mode.allocation_of, _local_tensors(value)):
                allocation.kind = kind
                allocation.is_on_host = is_on_host and has_host
                allocation.is_from_weights |= kind == "weights"

    def _held_tensors(self) -> Iterator[tuple[Kind, bool, object]]:
        """Yields the tensors that the engine holds, as triples `(kind, is_on_host, tensors)`.

        `tensors` may be any nested container. `is_on_host` says whether a run on GPUs would keep
        them in host memory.
        """
        offload = self.settings.sharding.offload
        for model in (self.model, *self.companions.models.values()):
            parameters = list(model.dense_parameters.values())
            yield "weights", False, list(model.module.buffers())
            yield "weights", offload, parameters
            yield "gradients", offload, [parameter.grad for parameter in parameters]
            for name, shard in model.tables.rows.items():
                on_host = model.tables.entries[name].on_host
                yield "weights", on_host, shard.local
                yield "gradients", on_host, shard.gradient
        yield "weights", False, [module.state_dict() for module in self.task.modules]
        task_parameters = list(self.task_parameters.all.values())
        yield "weights", False, task_parameters
        yield "gradients", False, [parameter.grad for parameter in task_parameters]
        optimizers = self.optimizers.values()
        for part in (part for optimizer in optimizers for part in optimizer.parts):
            yield "optimizer", offload, list(part.inner.state.values())
        if self.ema:
            yield "optimizer", offload, [shard.local for shard in self.ema.state_dict().values()]
        for name, row_optimizer in (item for each in optimizers for item in each.tables.items()):
            on_host = self.model.tables.entries[name].on_host
            yield (
                "optimizer",
                on_host,
                [shard.local for shard in row_optimizer.state_dict()["tensors"].values()],
            )


def _local_tensors(value: object) -> Iterator[Tensor]:
    """Yields this rank's shard of each tensor in a nested value, except meta and sparse ones."""
    for leaf in compat.tree_leaves(value):
        if isinstance(leaf, Tensor) and not leaf.is_meta and leaf.layout == torch.strided:
            yield compat.local_tensor(leaf)


class _SentTensor(NamedTuple):
    """What `FakeChannel` remembers of a tensor that a stage has sent forward."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


class FakeChannel(P2PChannel):
    """A channel that all stages share. It delivers new tensors of the shapes that were sent.

    It remembers only the shapes of what was last sent forward to each stage. The gradients that
    come back from that stage have the same shapes.
    """

    def __init__(self) -> None:
        self._sent_to: dict[int, tuple[bytes, list[_SentTensor]]] = {}

    def send(self, stage: int, label: Any, message: StageMessage) -> None:
        if label[0] == "F":
            tensors = [_SentTensor(x.shape, x.dtype, x.requires_grad) for x in message.tensors]
            self._sent_to[stage] = (message.structure, tensors)

    def receive(self, stage: int, source: int, label: Any) -> StageMessage:
        structure, sent = self._sent_to[max(stage, source)]
        if label[0] == "B":
            gradients = [torch.ones(x.shape, dtype=x.dtype) for x in sent if x.requires_grad]
            return StageMessage.pack(gradients)
        tensors = [torch.ones(x.shape, dtype=x.dtype).requires_grad_(x.requires_grad) for x in sent]
        return StageMessage(structure, tensors)

    def flush(self) -> None:
        pass


class DryRunPipeline(PipelineForwardBackward):
    """Runs each kind of action of each stage at most twice, in place of the whole schedule.

    It records the span of the memory history that each action takes. `schedule_spans` then lines
    those spans up in the order of the real schedule, which gives that schedule's peak memory.
    """

    _receives: Any = None

    def prepare(self, channel: FakeChannel, tracker: MemoryTracker, passes: int) -> None:
        """Sets up the next step, which in a real run would have `passes` passes."""
        self._channel = channel
        self._spans: dict[PipelineAction, range] = {}
        self._receives = super()._training_order(passes).receives
        self._short_schedule = self._record_short_schedule(tracker, passes)

    def _training_order(self, passes: int) -> TrainingOrder:
        # Mark no pass as a stage's last, so that no backward pass reduces gradients. They are all
        # reduced after the passes.
        return TrainingOrder(self._receives, {})

    def send_output_shapes(self, stage: int, micro_batch: MicroBatch) -> None:
        """Runs a stage forward, only so that the channel learns what the next stage will get."""
        self._stage_forward(1, "train", stage, 0, micro_batch, lambda result: ({}, None))
        self._model.gradients.reshard()

    def schedule_spans(self, step: range) -> Iterator[range]:
        """Yields the spans of a step in the order, and as often, as the real schedule has them."""
        recorded = list(self._spans.values())
        yield range(step.start, recorded[0].start)
        seen = set()
        for kind, stage, _ in self._receives:
            for part in self._split_backward(kind):
                number = 1 if (part, stage) in seen else 0
                yield self._spans[PipelineAction(part, stage, number)]
                seen.add((part, stage))
        yield range(recorded[-1].stop, step.stop)

    def _actions(
        self, receives: dict[PipelineAction, list[StageTransfer]]
    ) -> Iterator[PipelineAction]:
        is_training_schedule = receives is self._receives
        return self._short_schedule if is_training_schedule else iter(receives)

    def _record_short_schedule(
        self, tracker: MemoryTracker, passes: int
    ) -> Iterator[PipelineAction]:
        """Yields the actions of up to two passes, and records the span that each one takes."""
        stages = self._stages.local_stages
        one_pass = [("F", stage) for stage in stages] + [("B", stage) for stage in stages[::-1]]
        numbers = range(min(passes, DISTINCT_PASSES))
        for number, (kind, stage) in itertools.product(numbers, one_pass):
            for part in self._split_backward(kind):
                action = PipelineAction(part, stage, number)
                start = tracker.now()
                yield action
                self._spans[action] = range(start, tracker.now())

    def _split_backward(self, kind: str) -> list[Any]:
        """Returns the one or two kinds of action that are run for an action of this `kind`.

        In a schedule that defers weight gradients, a full backward pass ("B") is run as the
        backward pass for the inputs ("I") and then the backward pass for the weights ("W").
        """
        if kind == "B" and self._schedule.defers_weights:
            return ["I", "W"]
        return [kind]
