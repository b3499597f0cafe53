"""Joins the outputs and batches of all ranks' passes, and hands the gradients back to each."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from oarlock.engine.forward_backward import ForwardResult, backward_root
from oarlock.errors import InputError

log = logging.getLogger(__name__)


class _Outline(NamedTuple):
    """Of what one pass has."""

    start: int
    size: int
    forms: list[joining.LeafSpec]
    lists: dict[int, Any]


@dataclass
class JoinedValue:
    positions: range
    leaves: list[Any]
    with_rows: set[int]
    structure: Any
    micro_batches: list[MicroBatch]
    """This rank's."""

    def rows(self, number: int, whole: Any, start: int, size: int) -> Any:
        first = start - self.positions.start
        return whole[first : first + size] if number in self.with_rows else whole

    def at(self, positions: range) -> Any:
        parts = (
            self.rows(*leaf, positions.start, len(positions)) for leaf in enumerate(self.leaves)
        )
        # Copies, which the task may change in place.
        copies = [part.clone() if isinstance(part, Tensor) else part for part in parts]
        return compat.tree_unflatten(copies, self.structure)


class OutputGatherer:
    """Over the ranks that have different samples. They call each method together."""

    def __init__(self, mesh: Mesh, dtype: torch.dtype) -> None:
        self.size = mesh.layout.data_ranks
        self.rank = mesh.data_rank
        self._device = mesh.device
        self._dtype = dtype
        if self.size > 1:
            self._host = mesh.new_host_group("replicate", "shard")
            self._group, self._team = mesh.new_group_with_info("replicate", "shard")
        self._has_warned = False
        self._pass_sizes = set[int]()
        self._micro_batches: list[MicroBatch] = []
        self._fields: dict[Any, JoinedValue] = {}

    def _from_all(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        return objects.all_gather_object(value, self._host, "What the task reads from other ranks")

    def outputs(self, done: list[ForwardResult], differentiable: bool) -> JoinedValue:
        joined = self._join([d.output for d in done], [d.micro for d in done], None)
        for leaf in joined.leaves if differentiable else ():
            if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
                leaf.requires_grad_()
        return joined

    @torch.no_grad()
    def _join(
        self, values: list[Any], micro_batches: list[MicroBatch], field: str | None
    ) -> JoinedValue:
        """Of the batch's `field`, or without one of the model's outputs."""
        passes = []
        mine = []
        for value, micro in zip(values, micro_batches, strict=True):
            leaves, structure = joining.flattened(value, len(micro.positions), field is None)
            forms = [joining.LeafSpec.of(leaf, len(micro.positions)) for leaf in leaves]
            lists = {n: x[: micro.size] for n, x in enumerate(leaves) if type(x) in (list, tuple)}
            passes.append(leaves)
            mine.append(_Outline(micro.start, micro.size, forms, lists))
        ranks: list[list[_Outline]] = self._from_all(mine)
        outlines = [o for theirs in ranks for o in theirs]
        what = field or "the model's output"
        if len({len(outline.forms) for outline in outlines}) > 1:
            raise InputError(joining.refusal(what, [f"{len(o.forms)} parts" for o in outlines]))
        sizes = [sum(outline.size for outline in theirs) for theirs in ranks]
        leaves = []
        with_rows = set()
        for number, leaf in enumerate(passes[0]):
            forms = [outline.forms[number] for outline in outlines]
            if joining.has_rows(forms):
                with_rows.add(number)
                if isinstance(leaf, Tensor):
                    rows = [p[number][: o.size] for p, o in zip(passes, mine, strict=True)]
                    leaf = self._rows_of_all(torch.cat(rows), sizes)
                else:
                    leaf = type(leaf)(
                        item for outline in outlines for item in outline.lists[number]
                    )
            elif not joining.is_shared(forms):
                leaf = joining.UnjoinableValue(
                    joining.refusal(what, [form.shown for form in forms])
                )
            leaves.append(leaf.detach() if isinstance(leaf, Tensor) else leaf)
        self._pass_sizes = {max(outline.size, 1) for outline in outlines}
        positions = range(outlines[0].start, outlines[0].start + sum(sizes))
        return JoinedValue(positions, leaves, with_rows, structure, micro_batches)

    def _rows_of_all(self, rows: Tensor, sizes: list[int]) -> Tensor:
        if self.size == 1:
            return rows
        padded = F.pad(rows, [0, 0] * (rows.ndim - 1) + [0, max(sizes) - len(rows)])
        parts = all_gather(padded, 0, self._team).chunk(self.size)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def batch(self, micro_batches: list[MicroBatch], positions: range) -> Any:
        """A field is gathered when the task reads it, because the inputs are often large."""
        self._micro_batches = micro_batches
        self._fields = {}
        first = micro_batches[0].batch

        def field(key: Any) -> Any:
            if key not in self._fields:
                self._serve([key])
            return self._fields[key].at(positions)

        if isinstance(first, Mapping):
            return _LazyMapping(list(first), field)
        if type(first) in (list, tuple) and not joining.is_per_sample(
            first, len(micro_batches[0].positions)
        ):
            return _LazySequence(len(first), field)
        return field(None)

    def _serve(self, keys: list[Any]) -> bool:
        """Gathers what any rank asks for. Returns whether any did."""
        wanted = dict.fromkeys(key for theirs in self._from_all(keys) for key in theirs)
        for key in wanted:
            values = [m.batch if key is None else m.batch[key] for m in self._micro_batches]
            values = [to_device(value, self._device, self._dtype) for value in values]
            what = "the batch" if key is None else f"batch[{key!r}]"
            self._fields[key] = self._join(values, self._micro_batches, what)
        return bool(wanted)

    def settle(self) -> None:
        """After a call of the task: serves the ranks on which it is still reading fields."""
        while self._serve([]):
            pass

    def gradients(self, joined: JoinedValue) -> dict[int, list[Tensor | None]]:
        """By the first position of each of this rank's passes, that of each leaf of its output."""
        self._fields = {}
        found = [leaf.grad if isinstance(leaf, Tensor) else None for leaf in joined.leaves]
        flags = self._from_all([gradient is not None for gradient in found])
        for number, leaf in enumerate(joined.leaves):
            if self.size > 1 and any(theirs[number] for theirs in flags):
                mine = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.contiguous()
                dist.all_reduce(mine, group=self._group)
                found[number] = mine

        self._warn_of_squares([found[number] for number in sorted(joined.with_rows)])

        def share(number: int, gradient: Tensor | None, micro: MicroBatch) -> Tensor | None:
            if gradient is None:
                return None
            if number in joined.with_rows:
                return joined.rows(number, gradient, micro.start, micro.size)
            return gradient * (micro.start == joined.positions.start)  # It counts once.

        return {m.start: [share(*g, m) for g in enumerate(found)] for m in joined.micro_batches}

    def _warn_of_squares(self, used: list[Tensor | None]) -> None:
        """Where all passes have one size, a shape cannot show which dimensions are the samples'."""
        size, *others = self._pass_sizes
        squares = [x for x in used if x is not None and size > 1 and size in x.shape[1:]]
        if squares and not others and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The task uses an output of shape %s, from passes of %d samples. If it compares "
                "those with each other, as CLIP's logits do, it misses the samples of other "
                "passes: compare them in the task.",
                *([size, *squares[0].shape[1:]], size),
            )


class _LazyMapping(Mapping[Any, Any]):
    def __init__(self, names: list[Any], field: Any) -> None:
        self._names = names
        self._field = field

    def __getitem__(self, name: Any) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._field(name)

    def __getattr__(self, name: str) -> Any:
        """As a tokenizer's batch allows."""
        if name.startswith("_") or name not in self._names:
            raise AttributeError(name)
        return self._field(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _LazySequence(Sequence[Any]):
    def __init__(self, length: int, field: Any) -> None:
        self._numbers = range(length)
        self._field = field

    def __getitem__(self, index: Any) -> Any:
        chosen = self._numbers[index]
        return list(map(self._field, chosen)) if isinstance(index, slice) else self._field(chosen)

    def __len__(self) -> int:
        return len(self._numbers)


class _Given(torch.autograd.Function):
    """A scalar whose backward pass gives its inputs the gradients that were found before."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients


def given_gradients(done: ForwardResult, gradients: Mapping[int, list[Tensor | None]]) -> Tensor:
    """The tensor from which this pass's backward starts."""
    leaves, _ = joining.flattened(done.output, len(done.micro.positions), is_output=True)
    pairs = zip(leaves, gradients[done.micro.start], strict=True)
    used = [(leaf, given) for leaf, given in pairs if given is not None and leaf.requires_grad]
    if not used:
        return backward_root(1.0, None)
    return _Given.apply([given for _, given in used], *(leaf for leaf, _ in used))
