"""Runs a batch only to see what it would compute, and leaves no trace of that in the run."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.engine import joining
from oarlock.engine.batch_result import BatchResult
from oarlock.engine.batch_runner import Batch, BatchRunner
from oarlock.engine.building.datasets import Mode
from oarlock.engine.forward_backward import ForwardResult
from oarlock.engine.independence.writes import WriteWatcher
from oarlock.engine.whole_batch.batch_sums import CountKey
from oarlock.engine.whole_batch.mean_notes import Sign
from oarlock.engine.whole_batch.mean_weights import TrialCount
from oarlock.engine.whole_batch.merge_rules import Rule, change_between, rounding_of
from oarlock.logits import lazy
from oarlock.nn.document_mask import without_flex_attention
from oarlock.object_state import ObjectSnapshot
from oarlock.patching import Patch, Patches
from oarlock.random.seeds import snapshot_generators

# A prime, so that the rows of no matrix line up with the entries of its sketch.
_SKETCH_SIZE = 509
_ROWS_AT_ONCE = 8192
_COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "broadcast")


def sketch(tensor: Tensor) -> Tensor:
    """Returns a short vector on the host that stands for a tensor in comparisons.

    It is a random projection, so the distance between two sketches is about that between their
    tensors. Keeping a copy of every gradient would take more memory than a step does.
    """
    local = compat.local_tensor(tensor).detach()
    flat = (torch.view_as_real(local) if local.is_complex() else local).reshape(-1)
    if len(flat) <= _SKETCH_SIZE:
        return flat.to("cpu", torch.float64, copy=True)
    dtype = flat.dtype if flat.dtype in (torch.float32, torch.float64) else torch.float32
    rows = len(flat) // _SKETCH_SIZE
    total = flat.new_zeros(_SKETCH_SIZE, dtype=torch.float64)
    total[: len(flat) - rows * _SKETCH_SIZE] = flat[rows * _SKETCH_SIZE :]
    signs = _signs(flat.device, dtype)
    matrix = flat[: rows * _SKETCH_SIZE].view(rows, _SKETCH_SIZE)
    with torch.autocast(flat.device.type, enabled=False):
        for number, block in enumerate(matrix.split(_ROWS_AT_ONCE)):
            total += (signs[: len(block)] @ block.to(dtype)).roll(number)
    return total.cpu()


@functools.cache
def _signs(device: torch.device, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (_ROWS_AT_ONCE,), generator=generator, device="cpu")
    return (2 * bits - 1).to(device, dtype)


class TensorChange(NamedTuple):
    """How a batch has changed a tracked tensor.

    Attributes:
        by_rule: A sketch of the change, by each rule that is possible.
        rounding: How large a difference between two changes the tensor's dtype explains.
        is_split: Whether the ranks hold different parts of the tensor.
    """

    by_rule: dict[Rule, Tensor]
    rounding: float
    is_split: bool


@dataclass
class Outcome:
    """What a rehearsal has computed. The first seven fields are the same on all ranks.

    Attributes:
        values: The loss, and the metrics that the task gives as plain means.
        counts: What each mean in them was taken over.
        plain_metrics: The names of those metrics, and of the loss if it is one.
        signs: What the batch has done that needs a trial the first time.
        task_error: What the task has raised in some pass, if that was to be survived.
        changed: The buffers and parameters that the passes wrote to, but that are not tracked yet.
        task_communicates: Whether the user's code has called a collective itself.
        gradients: A sketch of this rank's part of each gradient.
        outputs: For each sample's position, a sketch of the model's output.
        tensors: For each tracked tensor, how it has changed.
        output_bytes: The size of the model's outputs on this rank.
        model_returns_loss: Whether those have a scalar, which is most likely a loss.
    """

    values: dict[str, float] = field(default_factory=dict)
    counts: dict[CountKey, TrialCount] = field(default_factory=dict)
    plain_metrics: set[str] = field(default_factory=set)
    signs: set[Sign] = field(default_factory=set)
    task_error: str = ""
    changed: set[str] = field(default_factory=set)
    task_communicates: bool = False
    gradients: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[int, Tensor] = field(default_factory=dict)
    tensors: dict[str, TensorChange] = field(default_factory=dict)
    output_bytes: int = 0
    model_returns_loss: bool = False


class Rehearsal:
    """A context in which batches can be run and taken back. All ranks use it together.

    Within it blocks run eagerly, so that the trial's shapes cause no compilation. Batch norm over
    the whole batch mixes no samples, so that what else does can be seen.

    Args:
        runner: Runs the batches.
        companions: The modules of the run's companions.
        mode: What the batches are for.

    Attributes:
        written: The tensors of the model and the task that passes have written to, by `id`.
    """

    def __init__(self, runner: BatchRunner, companions: Sequence[nn.Module], mode: Mode) -> None:
        self.runner = runner
        self._mode = mode
        self._companions = companions
        self._undo = contextlib.ExitStack()
        self.written: dict[int, Tensor] = {}

    def __enter__(self) -> "Rehearsal":
        model = self.runner.model
        objective = self.runner.objective
        model.gradients.reshard()
        self._snapshot = ObjectSnapshot([model.module, objective.task.user_task])
        self._watcher = WriteWatcher(self._snapshot.tensors, self._before_write)
        self._tensors = {
            n: t for part in objective.changed_tensors for n, t in part.tensors().items()
        }
        self._undo.callback(snapshot_generators(model.device))
        self._undo.enter_context(model.batch_norms.fixed_statistics())
        self._undo.enter_context(without_flex_attention())
        if model.compiler is not None:
            self._undo.enter_context(model.compiler.suspended())
        for means in objective.means.values():
            means.is_trial = True
            self._undo.callback(setattr, means, "is_trial", False)
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        del self._watcher  # It refers back to this object, and would keep the snapshot alive.

    def _before_write(self, tensor: Tensor) -> None:
        self._snapshot.add(tensor)
        self.written[id(tensor)] = tensor

    @contextlib.contextmanager
    def passes(self, survives_task: bool) -> Iterator[list[Exception]]:
        """Wraps the passes of one batch. It yields the task's errors, if it is to survive them."""
        objective = self.runner.objective
        errors: list[Exception] = []
        objective.task_errors = errors if survives_task else None
        try:
            with self._watcher:
                yield errors
        finally:
            objective.task_errors = None

    def take_back(self) -> set[str]:
        """Undoes what passes have done, and returns the untracked tensors that they wrote to."""
        self.runner.model.gradients.abandon_pass()
        self.runner.discard(self._mode)
        parts = self.runner.objective.changed_tensors
        current = [(part, name, t) for part in parts for name, t in part.tensors().items()]
        written = self.written.keys() | set(map(id, self._snapshot.restore()))
        changed = set()
        for part, name, tensor in current:
            before = self._tensors.get(name, tensor)
            is_cache = before.shape != tensor.shape and part.may_be_cache(name)
            is_written = tensor is not before or id(before) in written
            if is_written and not is_cache and name not in part.rules:
                changed.add(name)
        return changed

    def run(
        self,
        batch: Batch,
        *variant: object,
        noise: float = 0.0,
        keeps_tensors: bool = False,
        survives_task: bool = False,
    ) -> Outcome:
        """Runs a batch, takes it back, and returns what it computed.

        Args:
            batch: The batch.
            variant: Gives the global generators another seed, on which nothing should depend.
            noise: The relative size of errors that are added to the output of every layer.
            keeps_tensors: Whether later rehearsals start from the tracked tensors' new values.
            survives_task: Whether an error of the task's is reported in the outcome, not raised.
        """
        runner = self.runner
        objective = runner.objective
        means = objective.means[batch.mode]
        # Other ranks would wait in vain for one that has left the task's collectives.
        survives_task &= not objective.task_needs_every_rank
        while True:
            outcome = Outcome()
            runner.begin(batch, *variant)
            with (
                self._watch(outcome, batch.loss_scale is None),
                self._add_noise(noise),
                self.passes(survives_task) as errors,
            ):
                result = runner.run(batch, is_trial=True)
            task_error = max(runner.mesh.all_gather_object(repr(errors[0]) if errors else ""))
            if task_error or not self.agree_on_weights(batch):
                break
            self.take_back()

        outcome.task_error = task_error
        self._read_results(outcome, batch, result)
        merged = self._read_tensors(outcome) if batch.mode == "train" else []
        changed = self.take_back()
        for tensor, value in merged if keeps_tensors else ():
            tensor.data.copy_(value)

        counts: list[Any] = [(key, *count) for key, count in means.trial_counts.items()]
        own = (changed, outcome.task_communicates, result.plain_metrics, means.signs, counts)
        for changed, communicates, plain, signs, counts in runner.mesh.all_gather_object(own):
            outcome.changed |= changed
            outcome.task_communicates |= communicates
            outcome.plain_metrics |= plain
            outcome.signs |= signs
            outcome.counts |= {key: TrialCount(*count) for key, *count in counts}
        compared = outcome.plain_metrics | {"loss"}
        outcome.values = {name: value for name, value in outcome.values.items() if name in compared}
        return outcome

    def _read_tensors(self, outcome: Outcome) -> list[tuple[Tensor, Tensor]]:
        """Notes how the tracked tensors have changed, and returns each with its new value."""
        merged = []
        for part in self.runner.objective.changed_tensors:
            part.merge()
            for name, tracked in part.tracked.items():
                by_rule = {
                    rule: sketch(change_between(tracked.initial, value))
                    for rule, value in tracked.results.items()
                }
                rounding = rounding_of(tracked.initial)
                outcome.tensors[name] = TensorChange(by_rule, rounding, tracked.is_split)
                merged.append((tracked.original, next(iter(tracked.results.values()))))
        return merged

    def agree_on_weights(self, batch: Batch) -> bool:
        """Tells all stages what the last one has found, and returns whether it was misweighted."""
        means = self.runner.objective.means[batch.mode]
        own = (means.was_misweighted, means.counts_in_advance)
        was_misweighted, in_advance = zip(*self.runner.mesh.all_gather_object(own), strict=True)
        means.counts_in_advance = any(in_advance)
        return any(was_misweighted)

    def _read_results(self, outcome: Outcome, batch: Batch, result: BatchResult) -> None:
        mesh = self.runner.mesh
        model = self.runner.model
        result.metrics.drop_objects()
        outcome.values = result.metrics.compute_and_reset(mesh)
        if batch.loss_scale is None:
            return
        divisor = sum(mesh.all_gather_object(result.loss_count.read())) * float(batch.loss_scale)
        for name, parameter in model.parameters.items():
            table = model.tables.rows.get(name)
            gradient = parameter.grad if table is None else table.gradient
            if gradient is not None:
                outcome.gradients[name] = sketch(gradient) / (divisor or math.inf)

    @contextlib.contextmanager
    def _watch(self, outcome: Outcome, sketches_outputs: bool) -> Iterator[None]:
        """Records the model's outputs, and whether the user's code calls a collective."""

        def see_output(result: ForwardResult) -> None:
            all_leaves, _ = joining.flatten(result.output, len(result.micro.positions), True)
            leaves = [leaf for leaf in all_leaves if isinstance(leaf, Tensor)]
            outcome.output_bytes += sum(leaf.numel() * leaf.element_size() for leaf in leaves)
            outcome.model_returns_loss |= any(x.is_floating_point() and not x.ndim for x in leaves)
            positions = result.micro.positions
            rows = (x for x in leaves if x.is_floating_point() and x.shape[:1] == (len(positions),))
            first = next(rows, None)
            if sketches_outputs and first is not None:
                first = lazy.inputs_behind(first)
            if sketches_outputs and first is not None and first.layout == torch.strided:
                for position, row in zip(positions, first, strict=True):
                    outcome.outputs[position] = torch.cat([_size_of(row), sketch(row)])

        def watched(collective: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                caller = sys._getframe(1).f_globals.get("__name__", "")
                is_engine = caller.startswith(("oarlock.", "torch.distributed."))
                outcome.task_communicates |= not is_engine or ".nn." in caller
                return collective(*args, **kwargs)

            return call

        objective = self.runner.objective
        objective.output_observer = see_output
        try:
            with Patches(Patch(dist, name, watched(getattr(dist, name))) for name in _COLLECTIVES):
                yield
        finally:
            objective.output_observer = None

    @contextlib.contextmanager
    def _add_noise(self, size: float) -> Iterator[None]:
        """Disturbs the output of every layer, as a different order of operations might."""

        def disturb(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(disturb, value))
            if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_nested:
                return value
            # The error is a function of the value, so that a recomputation repeats it.
            exact = value.detach().to(torch.promote_types(value.dtype, torch.float32))
            relative = max(size, torch.finfo(value.dtype).eps / 2)
            error = (exact * (exact * 12345.678).sin() * relative).nan_to_num(0, 0, 0)
            return value + error.to(value.dtype)

        roots = [self.runner.model.module, *self._companions] if size else []
        with contextlib.ExitStack() as hooks:
            for module in (module for root in roots for module in root.modules()):
                # The children that other pipeline stages hold count too.
                has_children = bool(compat.submodule_dict(module))
                is_layer = not has_children or list(module.parameters(recurse=False))
                if is_layer and not isinstance(module, torch.jit.ScriptModule):
                    hook = module.register_forward_hook(lambda _, __, output: disturb(output))
                    hooks.enter_context(hook)
            yield


def _size_of(tensor: Tensor) -> Tensor:
    return torch.tensor([tensor.numel()], dtype=torch.float64, device="cpu")
