"""Runs the forward and backward passes of a step's micro-batches, one after the other.

This module knows nothing of the task. Its caller, `engine.objective`, passes a function that turns
each output into a loss. `pipeline_forward_backward` is the same for a model in pipeline stages.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.engine.building.model import ParallelModel
from oarlock.errors import InputError
from oarlock.parallel.splitting.tokens import split_fields
from oarlock.random.context import Context, Mode
from oarlock.random.patches import RandomPatches
from oarlock.random.seeds import derive_key, snapshot_generators

Metrics = dict[str, Any]
"""What the task returned for one micro-batch: `Mean`s, `Sum`s and metric objects, by name."""


class ForwardResult(NamedTuple):
    """The model's output for a micro-batch, with the batch and the context that it was given."""

    output: Any
    batch: Any
    context: Context | None
    micro: MicroBatch


LossFn = Callable[[ForwardResult], tuple[Metrics, Tensor | None]]
"""Returns a forward pass's metrics, and in training the scalar that backward starts from."""


class ForwardBackward:
    """Runs micro-batches through a model that has no pipeline stages.

    Args:
        model: The model.
        companions: The frozen models that the context offers to the task.
        seed: The run's seed, from which the keys of all random draws derive.
        total_steps: Returns the run's length, which a resume may still change.

    Attributes:
        inputs: Picks the arguments of the model's `forward` from a batch.
        wants_context: Whether the model or the task takes a `Context`. If not, none is made.
        around_model: Returns a context for each call of the model, given its mode and micro-batch.
        update: The name of the update that is being made and its repetition, or () if it has none.
    """

    def __init__(
        self,
        model: ParallelModel,
        companions: Mapping[str, Any],
        seed: int,
        total_steps: Callable[[], int],
    ) -> None:
        self.inputs = model.inputs
        self.wants_context = self.inputs.wants_context
        self.around_model: Callable[[Mode, MicroBatch], Any] = _no_context
        self._model = model
        self.update: tuple[str, int] | tuple[()] = ()
        self._seed = seed
        self._companions = companions
        self._total_steps = total_steps
        self._device = model.device
        self._keys = {mode: derive_key(seed, mode) for mode in ("train", "validation", "predict")}
        # Within `replay_randomness`, this holds a function that restores the global generators for
        # each pipeline stage and each micro-batch's first position. Otherwise it is None.
        self._generator_snapshots: dict[tuple[int, int], Callable[[], None]] | None = None

    def select_update(self, name: str, repetition: int = 0) -> None:
        """Has the next training passes be those of an update, each of which draws anew."""
        self.update = (name, repetition) if name else ()
        self._keys["train"] = derive_key(self._seed, "train", *self.update)

    def train(
        self, step: int, micro_batches: list[MicroBatch], loss_scale: Tensor, loss_fn: LossFn
    ) -> Iterator[Metrics]:
        """Runs forward and backward on each micro-batch, and yields its metrics.

        The parameters accumulate the gradient of each micro-batch's summed loss times `loss_scale`.
        The optimizer divides by the global count later.
        """
        gradients = self._model.gradients
        for micro in micro_batches:
            is_first = micro is micro_batches[0]
            is_last = micro is micro_batches[-1]
            with (
                gradients.training_pass(is_first, is_last),
                self.keyed_randomness("train", micro.positions),
            ):
                metrics, loss = self._forward(step, "train", micro, loss_fn)
                assert loss is not None
                try:
                    with gradients.backward_pass(loss):
                        compat.backward(loss, loss_scale.to(loss.dtype))
                except RuntimeError as error:
                    _add_advice(error)
                    raise
            yield metrics
        gradients.check_memory()

    def forward(
        self, step: int, mode: Mode, micro_batches: list[MicroBatch], loss_fn: LossFn
    ) -> Iterator[Metrics]:
        """Runs only the forward passes, and yields the metrics of each."""
        for micro in micro_batches:
            if self._needs_forward(micro):
                with (
                    self._model.gradients.forward_pass(mode),
                    self.keyed_randomness(mode, micro.positions, is_dummy=not micro.size),
                ):
                    metrics, _ = self._forward(step, mode, micro, loss_fn)
                yield metrics
        self._model.gradients.check_memory()

    def accepts(self, passes: int) -> bool:
        """Returns whether a training step can have this many micro-batches."""
        return True

    def _needs_forward(self, micro: MicroBatch) -> bool:
        """Returns whether a micro-batch has to be run.

        A dummy micro-batch, which has no real samples, is run only if other ranks need this rank in
        a collective: to gather sharded weights, coupled outputs or batch norm's statistics.
        """
        model = self._model
        is_awaited = model.gradients.needs_every_rank or model.batch_norms.needs_every_rank
        return bool(micro.size or micro.splits_groups or is_awaited)

    def _forward(
        self, step: int, mode: Mode, micro: MicroBatch, loss_fn: LossFn
    ) -> tuple[Metrics, Tensor | None]:
        """Runs the model on one micro-batch, and returns what `loss_fn` makes of the output."""
        self._replay_generators(0, micro)
        batch, context = self.prepare_batch(step, mode, micro)
        args, kwargs = self.inputs.from_batch(batch, context)
        try:
            with self.autocast():
                with self.around_model(mode, micro):
                    output = self._model.module(*args, **kwargs)
                self._model.gradients.end_forward(is_training=mode == "train")
                return loss_fn(ForwardResult(output, batch, context, micro))
        except RuntimeError as error:
            _add_advice(error)
            raise

    def prepare_batch(self, step: int, mode: Mode, micro: MicroBatch) -> tuple[Any, Context | None]:
        """Returns a micro-batch on the device, and a context if one is used."""
        context = self.make_context(step, mode, micro.positions) if self.wants_context else None
        batch = to_device(micro.batch, self._device, self._model.dtype)
        return split_fields(batch, self._model.plan.sequence_fields), context

    def make_context(self, step: int, mode: Mode, positions: Sequence[int]) -> Context:
        """Returns the `oarlock.Context` for the samples at these positions of the run."""
        model = self._model
        if isinstance(positions, range):
            indices = torch.arange(positions.start, positions.stop, device=self._device)
        else:
            indices = torch.tensor(positions, device="cpu").to(self._device, non_blocking=True)
        steps = self._total_steps()
        update = self.update[0] if self.update and mode == "train" else None
        return Context(
            step, steps, mode, indices, self._companions, update, model.dtype, model.scope
        )

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        """Returns the autocast context of the run's precision, which does nothing in fp32."""
        dtype = self._model.compute_dtype
        return torch.autocast(self._device.type, dtype) if dtype else contextlib.nullcontext()

    @contextlib.contextmanager
    def keyed_randomness(
        self,
        mode: Mode,
        positions: Sequence[int],
        is_whole: bool = False,
        is_dummy: bool = False,
        has_samples: bool = True,
    ) -> Iterator[None]:
        """Makes dropout and other draws depend on the samples' positions, not on the layout.

        `oarlock.random` describes how. Batch norm within the block also takes its statistics
        across the ranks, and the tensor and context axes are active.

        Args:
            mode: What the pass is for.
            positions: The positions of its samples.
            is_whole: Whether the model gets full sequences, even under context parallelism.
            is_dummy: Whether the samples only stand in for those that this rank lacks.
            has_samples: Whether the inputs are from a batch. If not, as in generation, every rank
                has the same inputs, and the global generators serve.
        """
        model = self._model
        with (
            model.scope.for_samples(self._keys[mode], positions, mode),
            model.split.calls.active(not is_whole) if model.split else _no_context(),
            self._keyed_draws if has_samples else self._keyed_dropout,
            model.batch_norms.active(across_ranks=True, mode=mode, is_dummy=is_dummy),
            model.output_layers.active() if mode != "predict" else _no_context(),
        ):
            yield

    @contextlib.contextmanager
    def preparing(self, step: int, mode: Mode, positions: range) -> Iterator[Context]:
        """Wraps free calls of the model. It yields a context that draws for these samples."""
        key = derive_key(self._seed, "preparation", mode)
        with (
            self.keyed_randomness("predict", range(1), is_whole=True, has_samples=False),
            self._model.scope.for_samples(key, positions, "predict"),
            # A pipeline's last stage sends its output to the others, and so needs the values.
            _no_context() if self._model.stages else self._model.output_layers.active(),
            self.autocast(),
        ):
            yield self.make_context(step, mode, positions)

    def key_draws_of(self, callers: list[object], every_draw: bool) -> None:
        """Prepares `keyed_randomness` for the modules of the model and the task."""
        self._keyed_draws = RandomPatches(self._model.scope, callers, every_draw)
        self._keyed_dropout = RandomPatches(self._model.scope, callers, keys_every_draw=False)
        if self._model.split is not None:
            self._model.split.calls.patch_for(callers)

    @contextlib.contextmanager
    def replay_randomness(self) -> Iterator[None]:
        """Makes a micro-batch's second forward pass draw the same numbers as its first.

        Gradient caching runs each micro-batch twice, and needs the same output both times. This
        covers draws from the global generators. Keyed draws repeat by themselves.
        """
        self._generator_snapshots = {}
        try:
            yield
        finally:
            self._generator_snapshots = None

    def _replay_generators(self, stage: int, micro: MicroBatch) -> None:
        """Saves the generators on a micro-batch's first pass, and restores them on its second."""
        if self._generator_snapshots is not None:
            current = snapshot_generators(self._device)
            restore = self._generator_snapshots.setdefault((stage, micro.start), current)
            restore()


def _no_context(*_: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def backward_root(loss_total: Tensor | float, output: Any) -> Tensor:
    """Returns the scalar that backward starts from, which is normally the loss total itself.

    A task with nothing to score may return a constant zero. Other ranks still need this rank's
    backward pass, so the result is then a zero that depends on all of the model's outputs.
    """
    if isinstance(loss_total, Tensor) and loss_total.requires_grad:
        return loss_total
    leaves = compat.tree_leaves(output)
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
    if loss_total != 0 or not outputs:
        raise InputError(
            "task: the loss does not depend on any trainable parameter. "
            "Look for .detach(), .item() or torch.no_grad() on the way to it."
        )
    return torch.stack([tensor.flatten()[:0].sum().float() for tensor in outputs]).sum()


def _add_advice(error: RuntimeError) -> None:
    """Adds a note with the likely cause to two of PyTorch's errors.

    PyTorch gives them no types of their own, so they are recognized by their messages. If PyTorch
    rewords one, the error is still raised, only without the note.
    """
    message = str(error)
    if "backward through the graph a second time" in message:
        error.add_note(
            "The run calls backward itself, so a task only returns its loss. "
            "A tensor that is kept from one pass to the next has to be detached."
        )
    if "mixed torch.Tensor and DTensor" in message or "storage of size 0" in message:
        error.add_note(
            "A sharded weight is whole only during a pass, so keep the parameter itself or a "
            "clone, and not a view of it. Take a weight that mesh.tensor splits from its module "
            "each time, and do not keep it."
        )
