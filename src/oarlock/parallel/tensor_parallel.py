"""Tensor parallelism (`mesh.tensor`): linear layers are split between ranks, as in Megatron-LM.

The plan lists the layers to split:

- A `columns` layer is split by its output features. It reads the whole input, and each rank
  computes a part of the output, such as some of the attention heads.
- A `rows` layer is split by its input features. It reads that split activation, and an all-reduce
  sums the ranks' partial outputs.
- A `vocabulary` layer is an embedding or an output layer, and is split along the vocabulary.

The code from a `columns` layer to the next `rows` layer, such as an attention or a feed-forward
network, is called a *stretch*. It runs unchanged on the split activations, without communication.

A split weight is a DTensor, so that FSDP and checkpoints know its whole shape. But the layers
compute on plain local tensors. They record in an `ActivationSharding` how the activations are
split, which dropout reads to draw the same masks as in one process.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import (
    GroupInfo,
    all_gather,
    all_gather_uneven,
    all_reduce,
    reduce_scatter,
)
from oarlock.distributed.shards import RowSegment
from oarlock.errors import InputError, join_names
from oarlock.nn import lora
from oarlock.nn.loss import LinearCrossEntropy
from oarlock.parallel.plan import ResolvedPlan
from oarlock.random.activation_sharding import ActivationSharding

Distribute = Callable[[Tensor, torch.Size, int], Tensor]
"""Makes a parameter's data from this rank's shard, the whole shape and the split dimension."""


class _ParallelLayer(nn.Module):
    """The base of the split layers. Each applies its own LoRA adapter, if it has one."""

    tensor_group: GroupInfo
    sharding: ActivationSharding
    applies_adapter = True

    def _adapter_input(self, x: Tensor, is_split: bool) -> Tensor | None:
        """Returns the input after the adapter's dropout, or None if the layer has no adapter.

        `is_split` says whether `x` has only this rank's features. Dropout normally infers that from
        `self.sharding`, which may describe another tensor here. So `self.sharding` is overridden
        during the call, and dropout draws the mask that it would draw in one process.
        """
        adapter = lora.adapter_of(self)
        if adapter is None:
            return None
        sharding = self.sharding
        column_output_ndim = sharding.column_output_ndim
        dropout_assumed_unsplit = sharding.dropout_assumed_unsplit
        sharding.column_output_ndim = x.ndim if is_split else 0
        x = adapter.apply_dropout(self, x)
        sharding.column_output_ndim = column_output_ndim
        sharding.dropout_assumed_unsplit = dropout_assumed_unsplit
        return x

    def _add_adapter(
        self, output: Tensor, adapter_input: Tensor | None, gather_sequence: bool = False
    ) -> Tensor:
        """Adds the adapter's output to the layer's output, if the layer has an adapter.

        `gather_sequence` says that `adapter_input` has only this rank's part of the sequence.
        """
        if adapter_input is None:
            return output
        adapter = lora.adapter_of(self)
        if adapter is None:
            return output
        low_rank = adapter.down(self, adapter_input)
        if gather_sequence:
            low_rank = all_gather(low_rank, 1, self.tensor_group)
        return output + adapter.up(self, low_rank)

    def _is_sequence_split(self) -> bool:
        """Returns whether sequence parallelism has left this rank only a part of the sequence."""
        return self.sharding.in_sequence_parallel_block and not self.sharding.is_sequence_gathered


class ColumnParallelLinear(nn.Linear, _ParallelLayer):
    """A linear layer whose output features are split over the tensor ranks."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns this rank's output features, for the whole sequence."""
        adapter_input = self._adapter_input(input, is_split=False)
        self.sharding.column_output_ndim = input.ndim
        self.sharding.dropout_assumed_unsplit = False
        gather_sequence = self._is_sequence_split()
        if gather_sequence:
            input = self._gather_sequence(input)
        output = F.linear(input, compat.to_local(self.weight), compat.to_local(self.bias))
        return self._add_adapter(output, adapter_input, gather_sequence)

    def _gather_sequence(self, x: Tensor) -> Tensor:
        """All-gathers the sequence, or reuses the last gather if it was of the same tensor.

        So the projections of the queries, the keys and the values share one all-gather.
        """
        version = 0 if torch.compiler.is_compiling() else compat.version_of(x)
        if self.sharding.last_gather is not None:
            last_input, last_version, gathered = self.sharding.last_gather
            if last_input is x and last_version == version:
                return gathered
        gathered = all_gather(x, 1, self.tensor_group)
        self.sharding.last_gather = (x, version, gathered)
        return gathered


class RowParallelLinear(nn.Linear, _ParallelLayer):
    """A linear layer whose input features are split over the tensor ranks."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns the sum of the ranks' partial outputs.

        The input may have only this rank's features, or all of them. Under sequence parallelism,
        the output has only this rank's part of the sequence.
        """
        sharding = self.sharding
        is_split = bool(sharding.column_output_ndim) or input.shape[-1] != self.in_features
        adapter_input = self._adapter_input(input, is_split)
        if not is_split:
            input = self._local_features(input)
            if adapter_input is not None:
                adapter_input = self._local_features(adapter_input)
        elif not sharding.column_output_ndim and sharding.dropout_assumed_unsplit:
            raise InputError(
                "plan.rows: dropout comes between two rows modules whose columns both came before, "
                "so it is not known whether its input is split. Finish one stretch first."
            )
        sharding.column_output_ndim = 0
        sharding.is_sequence_gathered = False
        sharding.last_gather = None
        partial = self._add_adapter(F.linear(input, compat.to_local(self.weight)), adapter_input)
        if sharding.in_sequence_parallel_block:
            output = reduce_scatter(partial, 1, self.tensor_group)
        else:
            output = all_reduce(partial, self.tensor_group)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _local_features(self, x: Tensor) -> Tensor:
        """Takes this rank's features from an unsplit input, after gathering any split sequence."""
        if self._is_sequence_split():
            x = all_gather(x, 1, self.tensor_group)
        return x.chunk(self.tensor_group.size, -1)[self.tensor_group.rank]


class VocabParallelLinear(nn.Linear, _ParallelLayer):
    """An output layer that holds some entries of the vocabulary."""

    def forward(self, input: Tensor) -> Tensor:
        """Returns the logits of the whole vocabulary, gathered from all ranks."""
        logits = F.linear(input, compat.to_local(self.weight), compat.to_local(self.bias))
        logits = self._add_adapter(logits, self._adapter_input(input, is_split=False))
        return all_gather_uneven(logits, -1, self.out_features, self.tensor_group)


class VocabParallelEmbedding(nn.Embedding, _ParallelLayer):
    """An embedding that holds some entries of the vocabulary."""

    def forward(self, input: Tensor) -> Tensor:
        """Looks up the ids in this rank's range, gives other ids zeros, and sums over the ranks."""
        local_ids = self.tensor_group.shard_range(self.num_embeddings)
        # An id that no rank has is not masked, so its lookup still fails.
        is_valid = (input >= 0) & (input < self.num_embeddings)
        is_elsewhere = is_valid & ((input < local_ids.start) | (input >= local_ids.stop))
        padding_idx = None
        if self.padding_idx is not None and self.padding_idx in local_ids:
            padding_idx = self.padding_idx - local_ids.start
        ids = (input - local_ids.start).masked_fill(is_elsewhere, 0)
        rows = F.embedding(ids, compat.to_local(self.weight), padding_idx)
        return all_reduce(rows.masked_fill(is_elsewhere.unsqueeze(-1), 0), self.tensor_group)


_PARALLEL_LINEARS: dict[str, type] = {
    "columns": ColumnParallelLinear,
    "rows": RowParallelLinear,
    "vocabulary": VocabParallelLinear,
}


class _PlannedLayer(NamedTuple):
    """A layer that the plan splits.

    Attributes:
        entry: The list of the plan that names it: "columns", "rows" or "vocabulary".
        parallel_class: The class that it becomes, or None if its own class can run split.
    """

    entry: str
    parallel_class: type | None


class _SplitParameter(NamedTuple):
    """A parameter that has been split, which any layer that is tied to it has to reuse.

    Attributes:
        path: The first layer that was found to hold the parameter.
        dim: The dimension that was split.
        parts: That layer's entry in `plan.parts`, if it is a fused layer.
    """

    parameter: nn.Parameter
    path: str
    dim: int
    parts: list[int] | None


def apply_tensor_parallel(
    model: nn.Module,
    plan: ResolvedPlan,
    group: GroupInfo,
    sharding: ActivationSharding,
    distribute: Distribute,
) -> dict[str, list[RowSegment]]:
    """Splits the layers that the plan lists, in place. Tied weights stay tied.

    The rows of a fused matrix (see `plan.parts`) are reordered so that each rank's rows are
    together. Returns that new order for each such parameter, by name.
    """
    split: dict[Tensor, _SplitParameter] = {}
    row_orders: dict[str, list[RowSegment]] = {}
    for path, (entry, parallel_class) in _planned_layers(model, plan).items():
        layer: Any = model.get_submodule(path)
        if parallel_class is not None and isinstance(layer, parallel_class):
            continue  # The layer has two paths, and was split under the other one.
        dim = 1 if entry == "rows" else 0
        # These parameters do not have the dimension of features that is being split.
        stays_whole = ("bias", lora.UP) if entry == "rows" else (lora.DOWN,)
        parts = plan.parts.get(path)
        for name, whole in list(layer.named_parameters(recurse=False)):
            if name in stays_whole:
                continue
            segments = _fused_row_order(len(whole), parts, group.size) if parts else None
            if whole not in split:
                parameter = _split_parameter(whole, dim, segments, group, distribute)
                split[whole] = _SplitParameter(parameter, path, dim, parts)
            first = split[whole]
            if (first.dim, first.parts) != (dim, parts):
                raise InputError(f"plan: {first.path} and {path} are tied, but split differently.")
            layer.register_parameter(name, first.parameter)
            if segments:
                row_orders[f"{path}.{name}"] = segments
        if parallel_class is not None:
            layer.__class__ = _combine_classes(parallel_class, layer.__class__)
        layer.tensor_group = group
        layer.sharding = sharding
    for name, parameter in model.named_parameters():
        if parameter in split:
            raise InputError(
                f"plan: {name} is tied to {split[parameter].path}, which is split. "
                "List both under plan.vocabulary, or neither."
            )
    return row_orders


def why_indivisible(model: nn.Module, plan: ResolvedPlan, degree: int) -> str | None:
    """Returns why the plan's layers cannot be split among `degree` ranks, or None if they can."""
    for path, (entry, _) in _planned_layers(model, plan).items():
        weight = model.get_submodule(path).get_parameter("weight")
        length = weight.shape[1 if entry == "rows" else 0]
        if entry == "vocabulary":
            # A vocabulary may split unevenly, as long as the last rank gets some of it.
            if not GroupInfo(degree, degree - 1).shard_range(length):
                return f"the {length} entries of {path} leave a rank with none"
            continue
        parts = plan.parts.get(path, [1])
        if any(length * part % (sum(parts) * degree) for part in parts):
            in_parts = f", in parts of {join_names(parts)}," if len(parts) > 1 else ""
            return f"the {length} features of {path}{in_parts} do not divide by {degree}"
        if entry == "columns" and len(parts) == 1:
            heads = _transformers_head_count(model, path)
            if heads % degree:
                return f"the {heads} heads of {path} do not divide by {degree}"
    return None


def _planned_layers(model: nn.Module, plan: ResolvedPlan) -> dict[str, _PlannedLayer]:
    """Returns the layers to split, by path. Raises if the plan lists one that cannot be split."""
    layers: dict[str, _PlannedLayer] = {}
    for entry in ("columns", "rows", "vocabulary"):
        for path in getattr(plan, entry):
            if path in layers:
                raise InputError(f"plan.{entry}: '{path}' is under plan.{layers[path].entry} too.")
            parallel_class = _parallel_class(model.get_submodule(path), path, entry)
            layers[path] = _PlannedLayer(entry, parallel_class)
    return layers


def _parallel_class(layer: nn.Module, path: str, entry: str) -> type | None:
    """Returns the class that a layer becomes, or None if its own class can run split."""
    has_weight = "weight" in dict(layer.named_parameters())
    if isinstance(layer, nn.Linear | nn.Embedding) and not has_weight:
        raise InputError(
            f"plan.{entry}: the weight of '{path}' is computed, as weight_norm's is, "
            "and so cannot be split."
        )
    if type(layer).forward is nn.Linear.forward:
        return _PARALLEL_LINEARS[entry]
    if entry == "vocabulary":
        if isinstance(layer, LinearCrossEntropy):
            return None
        if _is_plain_embedding(layer):
            return VocabParallelEmbedding
    expected = "a plain nn.Embedding or nn.Linear" if entry == "vocabulary" else "an nn.Linear"
    raise InputError(f"plan.{entry}: '{path}' is a {type(layer).__name__}, not {expected}.")


def _is_plain_embedding(layer: nn.Module) -> bool:
    has_plain_forward = type(layer).forward is nn.Embedding.forward
    return has_plain_forward and layer.max_norm is None and not layer.scale_grad_by_freq


def _transformers_head_count(model: nn.Module, path: str) -> int:
    """Returns the head count of a query, key or value projection in `transformers`, or else 0.

    `parallel.trial` cannot run that library's attention on the meta device, so it would not notice
    a head count that does not divide among the ranks.
    """
    attention = model.get_submodule(path.rpartition(".")[0])
    head_size = getattr(attention, "head_dim", None)
    if not isinstance(head_size, int) or not path.endswith((".q_proj", ".k_proj", ".v_proj")):
        return 0
    heads, remainder = divmod(len(model.get_parameter(f"{path}.weight")), head_size)
    return 0 if remainder else heads


def _fused_row_order(length: int, parts: list[int], degree: int) -> list[RowSegment]:
    """Returns an order for a fused matrix's rows in which each rank's rows are together.

    A fused matrix stacks several projections, whose relative sizes are in `parts`, and every rank
    needs a slice of each. For example, [Q, K, V] on two ranks is stored as
    [Q0, K0, V0, Q1, K1, V1].
    """
    sizes = [length * part // sum(parts) for part in parts]
    starts = list(itertools.accumulate(sizes, initial=0))
    segments = []
    stored = 0
    for rank in range(degree):
        for start, size in zip(starts, sizes, strict=False):
            segments.append(RowSegment(stored, start + rank * size // degree, size // degree))
            stored += size // degree
    return segments


def _split_parameter(
    whole: nn.Parameter,
    dim: int,
    segments: list[RowSegment] | None,
    group: GroupInfo,
    distribute: Distribute,
) -> nn.Parameter:
    """Returns a parameter with this rank's shard of `whole`, after reordering it by `segments`."""
    values = whole.detach()
    if segments:
        values = torch.cat([values[s.start : s.start + s.length] for s in segments])
    span = group.shard_range(whole.shape[dim])
    shard = values.narrow(dim, span.start, len(span)).clone(memory_format=torch.contiguous_format)
    return nn.Parameter(distribute(shard, whole.shape, dim), whole.requires_grad)


@functools.cache
def _combine_classes(parallel_class: type, original: type) -> type:
    """Returns a class with the `forward` of `parallel_class` that is still a kind of `original`."""
    if issubclass(parallel_class, original):
        return parallel_class
    return type(original.__name__, (parallel_class, original), {})
