"""Gathers the outputs and batches of all ranks' micro-batches, for a task that couples samples.

A "pass" here is the forward pass of one micro-batch, and a "leaf" is a tensor or another single
item within a nested output or batch.

The gathered outputs are detached from the model, so the task's backward pass stops at them. Their
gradients are then summed over the ranks, and each row's gradient is handed back to the pass that
made the row. `engine.objective` drives this, and `engine.joining` says what can be joined.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from oarlock import compat
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import to_device
from oarlock.distributed import objects
from oarlock.distributed.collectives import all_gather
from oarlock.distributed.mesh import Mesh
from oarlock.engine import joining
from oarlock.engine.forward_backward import ForwardResult, Metrics, backward_root
from oarlock.errors import InputError, LayoutMismatch
from oarlock.metrics.values import LossTerm

Value = TypeVar("Value")

OutputGradients = dict[int, list[Tensor | None]]
"""For each of this rank's passes, by its first sample's position: each output leaf's gradient."""


class _PassSpec(NamedTuple):
    """What a rank tells the others about one pass's output, or one field of its batch.

    Attributes:
        start: The position of the pass's first sample.
        size: The number of real samples in the pass, which is 0 for a dummy micro-batch.
        leaves: A description of each leaf.
        lists: The leaves that are lists with an item for each sample, by their index among the
            leaves. They are sent here in full, whereas tensors are gathered afterwards.
    """

    start: int
    size: int
    leaves: list[joining.LeafSpec]
    lists: dict[int, Sequence[Any]]


@dataclass
class JoinedValue:
    """An output, or a field of the batch, for all samples of the global batch.

    Attributes:
        positions: The positions of those samples in the run.
        leaves: The joined leaves.
        per_sample: The indices of the leaves that have a row for each sample.
        structure: What `joining.unflatten` needs to put the leaves together.
        micro_batches: The micro-batches that this rank contributed.
    """

    positions: range
    leaves: list[Any]
    per_sample: set[int]
    structure: Any
    micro_batches: list[MicroBatch]

    def row_slice(self, start: int, size: int) -> slice:
        """Returns the rows that belong to `size` samples from the position `start`."""
        first = start - self.positions.start
        return slice(first, first + size)

    def select(self, positions: range) -> Any:
        """Returns the value for these samples, with tensors that the task may change in place."""
        rows = self.row_slice(positions.start, len(positions))
        selected = []
        for index, leaf in enumerate(self.leaves):
            part = leaf[rows] if index in self.per_sample else leaf
            selected.append(part.clone() if isinstance(part, Tensor) else part)
        return joining.unflatten(selected, self.structure)


class OutputGatherer:
    """Gathers outputs and batches over the data-parallel ranks, and hands gradients back.

    All those ranks call each method together.

    Attributes:
        size: The number of data-parallel ranks.
        rank: This rank's index among them.
    """

    def __init__(self, mesh: Mesh, dtype: torch.dtype) -> None:
        self.size = mesh.layout.data_ranks
        self.rank = mesh.data_rank
        self._device = mesh.device
        self._dtype = dtype
        if self.size > 1:
            self._host_group = mesh.new_host_group("replicate", "shard")
            self._group, self._group_info = mesh.new_group_with_info("replicate", "shard")
        self._micro_batches: list[MicroBatch] = []
        # The fields of the current batch that have been gathered. The key None is the whole batch.
        self._fields: dict[Hashable, JoinedValue] = {}

    def gather_outputs(self, results: list[ForwardResult], requires_grad: bool) -> JoinedValue:
        """Returns the model's outputs for the global batch, detached from the model."""
        outputs = [result.output for result in results]
        joined = self._join(outputs, [result.micro for result in results], field_name=None)
        if requires_grad:
            for leaf in joined.leaves:
                if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
                    leaf.requires_grad_()
        return joined

    def lazy_batch(self, micro_batches: list[MicroBatch], positions: range) -> Any:
        """Returns the batch for these positions, whose fields are gathered when they are read.

        This saves gathering the inputs, which are often large, for a task that reads only the
        labels. Gathering a field needs every rank, so each rank must call `serve_other_ranks` once
        its own task has returned.
        """
        self._micro_batches = micro_batches
        self._fields = {}

        def read_field(key: Hashable) -> Any:
            if key not in self._fields:
                self._gather_fields([key])
            return self._fields[key].select(positions)

        first = micro_batches[0]
        if isinstance(first.batch, Mapping):
            return _LazyMapping(list(first.batch), read_field)
        is_sequence = type(first.batch) in (list, tuple)
        if is_sequence and not joining.is_per_sample_list(first.batch, len(first.positions)):
            return _LazySequence(len(first.batch), read_field)
        return read_field(None)

    def serve_other_ranks(self) -> None:
        """Takes part in gathering fields for as long as the task on another rank reads new ones."""
        while self._gather_fields([]):
            pass

    def _gather_fields(self, keys: list[Hashable]) -> bool:
        """Gathers the fields that any rank asks for, and returns whether there were any."""
        wanted = dict.fromkeys(key for asked in self._all_gather_object(keys) for key in asked)
        for key in wanted:
            values = []
            for micro in self._micro_batches:
                value = micro.batch if key is None else micro.batch[key]
                values.append(to_device(value, self._device, self._dtype))
            field_name = "the batch" if key is None else f"batch[{key!r}]"
            self._fields[key] = self._join(values, self._micro_batches, field_name)
        return bool(wanted)

    @torch.no_grad()
    def _join(
        self, values: list[Any], micro_batches: list[MicroBatch], field_name: str | None
    ) -> JoinedValue:
        """Joins `values`, one for each of this rank's passes, with those of all other ranks.

        `field_name` names the batch's field for error messages. It is None for the model's outputs.
        """
        own_leaves = []
        own_specs = []
        for value, micro in zip(values, micro_batches, strict=True):
            samples = len(micro.positions)
            leaves, structure = joining.flatten(value, samples, is_output=field_name is None)
            lists = {
                index: leaf[: micro.size]
                for index, leaf in enumerate(leaves)
                if type(leaf) in (list, tuple)
            }
            leaf_specs = [joining.LeafSpec.of(leaf, samples) for leaf in leaves]
            own_leaves.append(leaves)
            own_specs.append(_PassSpec(micro.start, micro.size, leaf_specs, lists))

        specs_by_rank = self._all_gather_object(own_specs)
        specs = [spec for rank_specs in specs_by_rank for spec in rank_specs]
        rank_sizes = [sum(spec.size for spec in rank_specs) for rank_specs in specs_by_rank]
        what = field_name or "the model's output"
        if len({len(spec.leaves) for spec in specs}) > 1:
            descriptions = [f"{len(spec.leaves)} parts" for spec in specs]
            raise InputError(joining.why_unjoinable(what, descriptions))

        joined_leaves = []
        per_sample = set()
        for index, leaf in enumerate(own_leaves[0]):
            leaf_specs = [spec.leaves[index] for spec in specs]
            if joining.can_concatenate(leaf_specs):
                per_sample.add(index)
                if isinstance(leaf, Tensor):
                    passes = zip(own_leaves, own_specs, strict=True)
                    own_rows = torch.cat([leaves[index][: spec.size] for leaves, spec in passes])
                    leaf = self._all_gather_rows(own_rows, rank_sizes)
                else:
                    leaf = type(leaf)(item for spec in specs for item in spec.lists[index])
            elif not joining.is_same_everywhere(leaf_specs):
                descriptions = [spec.description for spec in leaf_specs]
                leaf = joining.UnjoinableValue(joining.why_unjoinable(what, descriptions))
            joined_leaves.append(leaf.detach() if isinstance(leaf, Tensor) else leaf)
        positions = range(specs[0].start, specs[0].start + sum(rank_sizes))
        return JoinedValue(positions, joined_leaves, per_sample, structure, micro_batches)

    def _all_gather_object(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        what = "What the task reads from other ranks"
        return objects.all_gather_object(value, self._host_group, what)

    def _all_gather_rows(self, rows: Tensor, rank_sizes: list[int]) -> Tensor:
        """Concatenates all ranks' rows. The all-gather needs equal sizes, so they are padded."""
        if self.size == 1:
            return rows
        padded = F.pad(rows, [0, 0] * (rows.ndim - 1) + [0, max(rank_sizes) - len(rows)])
        parts = all_gather(padded, 0, self._group_info).chunk(self.size)
        return torch.cat([part[:size] for part, size in zip(parts, rank_sizes, strict=True)])

    def scatter_gradients(self, outputs: JoinedValue) -> OutputGradients:
        """Sums the outputs' gradients over the ranks, and returns those of this rank's passes."""
        self._fields = {}
        gradients = [leaf.grad if isinstance(leaf, Tensor) else None for leaf in outputs.leaves]
        has_gradient = self._all_gather_object([gradient is not None for gradient in gradients])
        for index, leaf in enumerate(outputs.leaves):
            if self.size > 1 and any(flags[index] for flags in has_gradient):
                total = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.contiguous()
                dist.all_reduce(total, group=self._group)
                gradients[index] = total

        def part_for(micro: MicroBatch, index: int) -> Tensor | None:
            gradient = gradients[index]
            if gradient is None:
                return None
            if index in outputs.per_sample:
                return gradient[outputs.row_slice(micro.start, micro.size)]
            # Every pass on every rank made this same value. Its gradient must count once, so it
            # goes to the first pass of the global batch, and the other passes get zeros.
            return gradient * (micro.start == outputs.positions.start)

        return {
            micro.start: [part_for(micro, index) for index in range(len(gradients))]
            for micro in outputs.micro_batches
        }


class _LazyMapping(Mapping[Hashable, Any]):
    """A batch with named fields, each of which is gathered when it is read."""

    def __init__(self, names: list[Hashable], read_field: Callable[[Hashable], Any]) -> None:
        self._names = names
        self._read_field = read_field

    def __getitem__(self, name: Hashable) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._read_field(name)

    def __getattr__(self, name: str) -> Any:
        """Reads a field as an attribute, as a tokenizer's batch allows."""
        if name.startswith("_") or name not in self._names:
            raise AttributeError(name)
        return self._read_field(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _LazySequence(Sequence[Any]):
    """A batch that is a list of fields, each of which is gathered when it is read."""

    def __init__(self, length: int, read_field: Callable[[Hashable], Any]) -> None:
        self._indices = range(length)
        self._read_field = read_field

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self._read_field(each) for each in self._indices[index]]
        return self._read_field(self._indices[index])

    def __len__(self) -> int:
        return len(self._indices)


class _InjectGradients(torch.autograd.Function):
    """A scalar whose backward pass gives its inputs gradients that were computed beforehand."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def surrogate_loss(result: ForwardResult, gradients: OutputGradients, trains_task: bool) -> Tensor:
    """Returns a scalar whose backward pass gives this pass's outputs their known gradients."""
    leaves, _ = joining.flatten(result.output, len(result.micro.positions), is_output=True)
    outputs = []
    output_gradients = []
    for leaf, gradient in zip(leaves, gradients[result.micro.start], strict=True):
        if gradient is not None and leaf.requires_grad:
            outputs.append(leaf)
            output_gradients.append(gradient)
    if not outputs and trains_task:  # The model is frozen, and the task has its gradients already.
        return torch.zeros((), device="cpu", requires_grad=True)
    if not outputs:
        return backward_root(1.0, None)  # This raises: the loss depends on no parameter.
    return _InjectGradients.apply(output_gradients, *outputs)


def refuse_use_of_activations(metrics: Metrics, first_node: int) -> None:
    """Refuses a loss whose graph has a node of the model's, which is older than `first_node`.

    The gathered outputs are detached, so the task has then read a tensor that a module has kept.
    That tensor is from one pass, and its gradient would be lost.
    """
    totals = [value.total for name, value in metrics.items() if _is_loss(name, value)]
    pending = [total.grad_fn for total in totals if isinstance(total, Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [successor for successor, _ in node.next_functions]
        # Autocast keeps its cast of a weight for later uses.
        if compat.node_sequence_number(node) < first_node and node.name() != "ToCopyBackward0":
            raise LayoutMismatch(
                "task: it has to be called on the whole batch, but its loss uses a tensor that the "
                "model has kept from one pass, and not returned. Have forward return that tensor, "
                "or add 'layout_independent: false'.",
                "task",
            )


def _is_loss(name: str, value: object) -> bool:
    return name == "loss" or isinstance(value, LossTerm)
