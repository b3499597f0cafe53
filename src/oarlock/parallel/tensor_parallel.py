"""Tensor parallel. Split weights are DTensors; the layers compute on plain, local tensors."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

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

# From this rank's part, the whole's shape and the dimension that is split, to the parameter's data.
Distribute = Callable[[Tensor, torch.Size, int], Tensor]


class _Split(nn.Module):
    group: GroupInfo
    sharding: ActivationSharding
    applies_adapter = True

    def _adapters_input(self, x: Tensor, is_split: bool) -> Tensor | None:
        """With the mask that it has in one process, whatever stretch was last opened."""
        if (adapter := lora.adapter_of(self)) is None:
            return None
        before = self.sharding.column_output_ndim, self.sharding.dropout_assumed_unsplit
        self.sharding.column_output_ndim = x.ndim if is_split else 0
        x = adapter.apply_dropout(self, x)
        self.sharding.column_output_ndim, self.sharding.dropout_assumed_unsplit = before
        return x

    def _adapted(self, output: Tensor, x: Tensor | None, joins: bool = False) -> Tensor:
        if x is None or (adapter := lora.adapter_of(self)) is None:
            return output
        low = adapter.down(self, x)
        return output + adapter.up(self, all_gather(low, 1, self.group) if joins else low)


class ColumnParallelLinear(nn.Linear, _Split):
    def forward(self, input: Tensor) -> Tensor:
        aside = self._adapters_input(input, is_split=False)
        self.sharding.column_output_ndim = input.ndim
        self.sharding.dropout_assumed_unsplit = False
        if (
            joins := self.sharding.in_sequence_parallel_block
            and not self.sharding.is_sequence_gathered
        ):
            input = self._whole_sequence(input)
        output = F.linear(input, compat.to_local(self.weight), compat.to_local(self.bias))
        return self._adapted(output, aside, joins)

    def _whole_sequence(self, x: Tensor) -> Tensor:
        """Queries, keys and values share one gather."""
        last = self.sharding.last_gather
        version = 0 if torch.compiler.is_compiling() else compat.version_of(x)
        if last is None or last[0] is not x or last[1] != version:
            last = self.sharding.last_gather = x, version, all_gather(x, 1, self.group)
        return last[2]


class RowParallelLinear(nn.Linear, _Split):
    def forward(self, input: Tensor) -> Tensor:
        places = self.sharding
        team = self.group
        is_split = bool(places.column_output_ndim) or input.shape[-1] != self.in_features
        aside = self._adapters_input(input, is_split)
        if not is_split:
            input = self._share(input)
            aside = None if aside is None else self._share(aside)
        elif not places.column_output_ndim and places.dropout_assumed_unsplit:
            raise InputError(
                "plan.rows: dropout comes between two rows modules whose columns both came before, "
                "so it is not known whether its input is split. Finish one stretch first."
            )
        places.column_output_ndim = 0
        places.is_sequence_gathered = False
        places.last_gather = None
        partial = self._adapted(F.linear(input, compat.to_local(self.weight)), aside)
        output = (
            reduce_scatter(partial, 1, team)
            if places.in_sequence_parallel_block
            else all_reduce(partial, team)
        )
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _share(self, x: Tensor) -> Tensor:
        if self.sharding.in_sequence_parallel_block and not self.sharding.is_sequence_gathered:
            x = all_gather(x, 1, self.group)
        return x.chunk(self.group.size, -1)[self.group.rank]


class VocabParallelLinear(nn.Linear, _Split):
    def forward(self, input: Tensor) -> Tensor:
        mine = F.linear(input, compat.to_local(self.weight), compat.to_local(self.bias))
        mine = self._adapted(mine, self._adapters_input(input, is_split=False))
        return all_gather_uneven(mine, -1, self.out_features, self.group)


class VocabParallelEmbedding(nn.Embedding, _Split):
    def forward(self, input: Tensor) -> Tensor:
        share = self.group.shard_range(self.num_embeddings)
        # An id that no rank has stays as it is, and so still fails.
        is_valid = (input >= 0) & (input < self.num_embeddings)
        elsewhere = is_valid & ((input < share.start) | (input >= share.stop))
        padding = self.padding_idx
        padding = padding - share.start if padding is not None and padding in share else None
        ids = (input - share.start).masked_fill(elsewhere, 0)
        rows = F.embedding(ids, compat.to_local(self.weight), padding)
        return all_reduce(rows.masked_fill(elsewhere.unsqueeze(-1), 0), self.group)


def _kinds(model: nn.Module, plan: ResolvedPlan) -> dict[str, tuple[str, type | None]]:
    """Each split module's entry in the plan, and the class that it becomes."""
    kinds: dict[str, tuple[str, type | None]] = {}
    for entry in ("columns", "rows", "vocabulary"):
        for path in getattr(plan, entry):
            module = model.get_submodule(path)
            is_vocabulary = entry == "vocabulary"
            if path in kinds:
                raise InputError(f"plan.{entry}: '{path}' is under plan.{kinds[path][0]} too.")
            if isinstance(module, nn.Linear | nn.Embedding) and "weight" not in dict(
                module.named_parameters()
            ):
                raise InputError(
                    f"plan.{entry}: the weight of '{path}' is computed, as weight_norm's is, "
                    "and so cannot be split."
                )
            if type(module).forward is nn.Linear.forward:
                kinds[path] = (
                    entry,
                    {
                        "columns": ColumnParallelLinear,
                        "rows": RowParallelLinear,
                        "vocabulary": VocabParallelLinear,
                    }[entry],
                )
            elif is_vocabulary and isinstance(module, LinearCrossEntropy):
                kinds[path] = entry, None
            elif is_vocabulary and _is_plain_table(module):
                kinds[path] = entry, VocabParallelEmbedding
            else:
                takes = "a plain nn.Embedding or nn.Linear" if is_vocabulary else "an nn.Linear"
                raise InputError(
                    f"plan.{entry}: '{path}' is a {type(module).__name__}, not {takes}."
                )
    return kinds


def _is_plain_table(module: Any) -> bool:
    is_table = type(module).forward is nn.Embedding.forward
    return is_table and module.max_norm is None and not module.scale_grad_by_freq


def why_indivisible(model: nn.Module, plan: ResolvedPlan, degree: int) -> str | None:
    """Why the weights cannot be split this many ways."""
    for path, (entry, _) in _kinds(model, plan).items():
        weight = model.get_submodule(path).get_parameter("weight")
        length = weight.shape[entry == "rows"]
        if entry == "vocabulary":
            if not GroupInfo(degree, degree - 1).shard_range(length):
                return f"the {length} entries of {path} leave a rank with none"
            continue
        parts = plan.parts.get(path, [1])
        if any(length * part % (sum(parts) * degree) for part in parts):
            inside = f", in parts of {join_names(parts)}," if len(parts) > 1 else ""
            return f"the {length} features of {path}{inside} do not divide by {degree}"
        heads = _heads(model, path) if entry == "columns" and len(parts) == 1 else 0
        if heads % degree:
            return f"the {heads} heads of {path} do not divide by {degree}"
    return None


def _heads(model: nn.Module, path: str) -> int:
    """Of a projection in the attention of `transformers`, which no trial can run. Otherwise 0."""
    attention = model.get_submodule(path.rpartition(".")[0])
    size = getattr(attention, "head_dim", None)
    if not isinstance(size, int) or not path.endswith((".q_proj", ".k_proj", ".v_proj")):
        return 0
    heads, rest = divmod(len(model.get_parameter(f"{path}.weight")), size)
    return 0 if rest else heads


def _segments(length: int, parts: list[int], degree: int) -> list[RowSegment]:
    """A fused matrix is stored with each rank's rows together: its share of every part."""
    lengths = [length * part // sum(parts) for part in parts]
    starts = itertools.accumulate(lengths, initial=0)
    runs = [
        (start + rank * size // degree, size // degree)
        for start, size in zip(starts, lengths, strict=False)
        for rank in range(degree)
    ]
    runs = [run for rank in range(degree) for run in runs[rank::degree]]
    stored = itertools.accumulate((size for _, size in runs), initial=0)
    return [
        RowSegment(place, start, size) for place, (start, size) in zip(stored, runs, strict=False)
    ]


def apply_tensor_parallel(
    model: nn.Module,
    plan: ResolvedPlan,
    team: GroupInfo,
    sharding: ActivationSharding,
    distribute: Distribute,
) -> dict[str, list[RowSegment]]:
    """Returns, by name, the order of the rows of those parameters whose rows it has reordered."""
    done: dict[Tensor, tuple[Any, str, nn.Parameter]] = {}
    orders: dict[str, list[RowSegment]] = {}
    for path, (entry, kind) in _kinds(model, plan).items():
        module: Any = model.get_submodule(path)
        if kind is not None and isinstance(module, kind):  # It has two paths.
            continue
        dim = int(entry == "rows")
        parts = plan.parts.get(path)
        for name, whole in list(module.named_parameters(recurse=False)):
            if name in (("bias", lora.UP) if dim else (lora.DOWN,)):
                continue
            segments = _segments(len(whole), parts, team.size) if parts else None
            if whole not in done:
                done[whole] = (dim, parts), path, _split(whole, dim, segments, team, distribute)
            if done[whole][0] != (dim, parts):
                raise InputError(
                    f"plan: {done[whole][1]} and {path} are tied, but split differently."
                )
            module.register_parameter(name, done[whole][2])
            orders |= {f"{path}.{name}": segments} if segments else {}
        if kind is not None:
            module.__class__ = _with_forward_of(kind, module.__class__)
        module.group = team
        module.sharding = sharding
    for name, parameter in model.named_parameters():
        if parameter in done:
            raise InputError(
                f"plan: {name} is tied to {done[parameter][1]}, which is split. "
                "List both under plan.vocabulary, or neither."
            )
    return orders


def _split(
    whole: nn.Parameter,
    dim: int,
    segments: list[RowSegment] | None,
    team: GroupInfo,
    distribute: Distribute,
) -> nn.Parameter:
    values = whole.detach()
    if segments:
        values = torch.cat([values[s.start : s.start + s.length] for s in segments])
    share = team.shard_range(whole.shape[dim])
    mine = values.narrow(dim, share.start, len(share)).clone(memory_format=torch.contiguous_format)
    return nn.Parameter(distribute(mine, whole.shape, dim), whole.requires_grad)


@functools.cache
def _with_forward_of(kind: type, original: type) -> type:
    return kind if issubclass(kind, original) else type(original.__name__, (kind, original), {})
