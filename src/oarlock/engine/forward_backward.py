"""Runs micro-batches through the model, and hands each output to whoever scores it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.engine.building.model import ParallelModel
from oarlock.errors import InputError
from oarlock.parallel.context_parallel import split_batch
from oarlock.random.context import Context, Mode
from oarlock.random.seeds import derive_key, snapshot_generators

Metrics = dict[str, Any]


class ForwardResult(NamedTuple):
    """A finished forward pass."""

    output: Any
    batch: Any
    context: Context | None
    micro: MicroBatch


# Gives metrics, and in training the tensor that the backward pass starts from.
LossFn = Callable[[ForwardResult], tuple[Metrics, Tensor | None]]


class ForwardBackward:
    def __init__(
        self,
        model: ParallelModel,
        companions: Mapping[str, Any],
        seed: int,
        steps: Callable[[], int],
    ) -> None:
        self._model = model
        self._companions = companions
        self._steps = steps
        self._device = model.device
        self.inputs = model.inputs
        self.wants_context = self.inputs.wants_context
        self._keys = {mode: derive_key(seed, mode) for mode in ("train", "validation", "predict")}
        self._rewinds: dict[tuple[int, int], Callable[[], None]] | None = None

    def train(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor, score: LossFn
    ) -> Iterator[Metrics]:
        """Adds the gradient of each loss total, times `factor`, to the parameters'."""
        for micro in micro_batches:
            is_first = micro is micro_batches[0]
            is_last = micro is micro_batches[-1]
            with (
                self._model.gradients.training_pass(is_first, is_last),
                self.keyed_randomness("train", micro.positions),
            ):
                metrics, root = self._forward(step, "train", micro, score)
                assert root is not None
                try:
                    with self._model.gradients.backward_pass(root):
                        compat.backward(root, factor.to(root.dtype))
                except RuntimeError as error:
                    _explain(error)
                    raise
            yield metrics

    def forward(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch], score: LossFn
    ) -> Iterator[Metrics]:
        for micro in micro_batches:
            if self._is_needed(micro):
                with (
                    self._model.gradients.forward_pass(mode),
                    self.keyed_randomness(mode, micro.positions),
                ):
                    metrics, _ = self._forward(step, mode, micro, score)
                yield metrics

    def _is_needed(self, micro: MicroBatch) -> bool:
        return bool(micro.size or micro.splits_groups or self._model.gradients.needs_every_rank)

    @contextlib.contextmanager
    def keyed_randomness(
        self, mode: Mode, positions: range, is_whole: bool = False
    ) -> Iterator[None]:
        """`is_whole` is for calls whose sequences the context axis has not split."""
        model = self._model
        with (
            model.scope.for_samples(self._keys[mode], positions, splits_sequences=not is_whole),
            model.dropout.active(),
            model.batch_norms.active(across_ranks=mode == "train"),
        ):
            yield

    @contextlib.contextmanager
    def replay_randomness(self) -> Iterator[None]:
        """Within it, a micro-batch's second pass finds the global generators as its first did."""
        self._rewinds = {}
        try:
            yield
        finally:
            self._rewinds = None

    def _rewind(self, stage: int, micro: MicroBatch) -> None:
        if self._rewinds is not None:
            self._rewinds.setdefault((stage, micro.start), snapshot_generators(self._device))()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self._model.compute_dtype
        return torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext()

    def make_context(self, step: int, mode: Mode, positions: range) -> Context:
        numbers = torch.arange(positions.start, positions.stop, device=self._device)
        model = self._model
        return Context(
            step, self._steps(), mode, numbers, self._companions, model.dtype, model.scope
        )

    def split_for_context_parallel(self, batch: Any) -> Any:
        team = self._model.axis_groups["context"]
        if team.size == 1 or batch is None:
            return batch
        return split_batch(batch, self._model.plan.sequence_fields, team)

    def prepare_batch(self, step: int, mode: Mode, micro: MicroBatch) -> tuple[Any, Context | None]:
        context = self.make_context(step, mode, micro.positions) if self.wants_context else None
        return to_device(
            self.split_for_context_parallel(micro.batch), self._device, self._model.dtype
        ), context

    def _forward(
        self, step: int, mode: Mode, micro: MicroBatch, score: LossFn
    ) -> tuple[Metrics, Tensor | None]:
        self._rewind(0, micro)
        batch, context = self.prepare_batch(step, mode, micro)
        args, kwargs = self.inputs.from_batch(batch, context)
        try:
            with self.autocast():
                output = self._model.module(*args, **kwargs)
                self._model.gradients.end_forward(is_training=mode == "train")
                self._refuse_split_output()
                return score(ForwardResult(output, batch, context, micro))
        except RuntimeError as error:
            _explain(error)
            raise

    def _refuse_split_output(self) -> None:
        if self._model.scope.sharding.column_output_ndim:
            raise InputError("plan.columns: the model's output is split, and reaches no plan.rows.")


def backward_root(total: Tensor | float, output: Any) -> Tensor:
    """A task with nothing to score may return a constant zero. Other ranks still need this one."""
    if isinstance(total, Tensor) and total.requires_grad:
        return total
    outputs = [t for t in compat.tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
    if total != 0 or not outputs:
        raise InputError(
            "task: the loss does not depend on any trainable parameter. "
            "Look for .detach(), .item() or torch.no_grad() on the way to it."
        )
    return torch.stack([tensor.flatten()[:0].sum().float() for tensor in outputs]).sum()


def _explain(error: RuntimeError) -> None:
    if "backward through the graph a second time" in str(error):
        error.add_note(
            "The run calls backward itself, so a task only returns its loss. "
            "A tensor that is kept from one pass to the next has to be detached."
        )
    if "mixed torch.Tensor and DTensor" in str(error) or "storage of size 0" in str(error):
        error.add_note(
            "A sharded parameter is whole only during the forward of the block that holds "
            "it, and only what that returns can be differentiated. Use it there and return "
            "the result, or set plan.blocks to leave its module out. A weight that the tensor "
            "plan splits can be used only by calling its module."
        )
