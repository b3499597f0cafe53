"""Runs micro-batches through the model and the task."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.engine.model import Model
from oarlock.engine.task import Task
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.parallel.context import split_batch
from oarlock.random.context import Context, Mode
from oarlock.random.seeds import derive

Metrics = dict[str, Any]


class Passes:
    def __init__(
        self, model: Model, task: Task, mesh: Mesh, seed: int, steps: Callable[[], int]
    ) -> None:
        self._model, self._device, self._steps = model, mesh.device, steps
        self.task: Callable[..., Metrics] = task
        self.inputs = model.inputs
        self._wants_context = self.inputs.wants_context or task.wants_context
        self._keys = {mode: derive(seed, mode) for mode in ("train", "validation", "predict")}

    def train(
        self, step: int, micro_batches: list[MicroBatch], factor: Tensor
    ) -> Iterator[Metrics]:
        """Adds the gradient of each loss total, times `factor`, to the parameters'."""
        for micro in micro_batches:
            is_first, is_last = micro is micro_batches[0], micro is micro_batches[-1]
            with (
                self._model.gradients.training_pass(is_first, is_last),
                self.keyed("train", micro.positions),
            ):
                metrics, root = self._forward(step, "train", micro)
                assert root is not None
                with _explaining_sharded_access():
                    root.backward(factor.to(root.dtype))
            yield metrics

    def evaluate(self, step: int, micro_batches: list[MicroBatch]) -> Iterator[Metrics]:
        for micro in micro_batches:
            if micro.size or self._model.gradients.needs_every_rank:
                with (
                    self._model.gradients.forward_pass(),
                    self.keyed("validation", micro.positions),
                ):
                    metrics, _ = self._forward(step, "validation", micro)
                yield metrics

    @contextlib.contextmanager
    def keyed(self, mode: Mode, positions: range) -> Iterator[None]:
        scope, key = self._model.scope, self._keys[mode]
        with (
            scope.samples(key, positions, splits_sequences=mode != "predict"),
            self._model.dropout.active(),
        ):
            yield

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self._model.compute_dtype
        return torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext()

    def context(self, step: int, mode: Mode, positions: range) -> Context:
        numbers = torch.arange(positions.start, positions.stop, device=self._device)
        return Context(step, self._steps(), mode, numbers, self._model.dtype, self._model.scope)

    def _prepared(self, step: int, mode: Mode, micro: MicroBatch) -> tuple[Any, Context | None]:
        model, batch = self._model, micro.batch
        if model.teams["context"].size > 1 and batch is not None:
            batch = split_batch(batch, model.plan.sequence_fields, model.teams["context"])
        context = self.context(step, mode, micro.positions) if self._wants_context else None
        return to_device(batch, self._device, model.dtype), context

    def _forward(self, step: int, mode: Mode, micro: MicroBatch) -> tuple[Metrics, Tensor | None]:
        batch, context = self._prepared(step, mode, micro)
        args, kwargs = self.inputs.of(batch, context)
        with self.autocast(), _explaining_sharded_access():
            output = self._model.module(*args, **kwargs)
            return self._scored(output, batch, context, mode, micro)

    def _scored(
        self, output: Any, batch: Any, context: Context | None, mode: Mode, micro: MicroBatch
    ) -> tuple[Metrics, Tensor | None]:
        """The task's metrics, and in training the tensor that the backward pass starts from."""
        if self._model.scope.places.columns:
            raise InputError("plan.columns: the model's output is split, and reaches no plan.rows.")
        if not micro.size:
            return {}, None
        metrics = self.task(output, batch, context, micro.size)
        return metrics, backward_root(metrics["loss"].total, output) if mode == "train" else None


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


@contextlib.contextmanager
def _explaining_sharded_access() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" in str(error) or "storage of size 0" in str(error):
            error.add_note(
                "A sharded parameter is whole only during the forward of the block that holds "
                "it, and only what that returns can be differentiated. Use it there and return "
                "the result, or set plan.blocks to leave its module out. A weight that the tensor "
                "plan splits can be used only by calling its module."
            )
        raise
