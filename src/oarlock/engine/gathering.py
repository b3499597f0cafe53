"""Joins the outputs and batches of all ranks' passes, and hands the gradients back to each."""

import functools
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
from oarlock.engine.passes import Pass, backward_root
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.mesh.collectives import gathered


def _is_per_sample(value: Any, samples: int) -> bool:
    """Whether it is a list with an item for each sample, as of texts, and not a list of fields."""
    if type(value) not in (list, tuple) or len(value) != samples:
        return False
    tensors = [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor)]
    return not tensors or any(tensor.ndim and len(tensor) != samples for tensor in tensors)


def _flattened(value: Any, micro: MicroBatch) -> tuple[list[Any], Any]:
    return compat.tree_flatten(
        value, functools.partial(_is_per_sample, samples=len(micro.positions))
    )


class _Outline(NamedTuple):
    """Of what one pass has."""

    start: int
    size: int
    forms: list[str]
    lists: dict[int, Any]
    problem: str | None


@dataclass
class Joined:
    positions: range
    leaves: list[Any]
    structure: Any
    micro_batches: list[MicroBatch]
    """This rank's."""

    def rows(self, leaf: Any, start: int, size: int) -> Any:
        has_rows = leaf.ndim if isinstance(leaf, Tensor) else type(leaf) in (list, tuple)
        first = start - self.positions.start
        return leaf[first : first + size] if has_rows else leaf

    def at(self, positions: range) -> Any:
        leaves = [self.rows(leaf, positions.start, len(positions)) for leaf in self.leaves]
        return compat.tree_unflatten(leaves, self.structure)


class Gathering:
    """Over the ranks that have different samples. They call each method together."""

    def __init__(self, mesh: Mesh, dtype: torch.dtype) -> None:
        self.size, self.rank = mesh.layout.data_ranks, mesh.data_rank
        self._device, self._dtype = mesh.device, dtype
        if self.size > 1:
            self._host = mesh.new_host_group("replicate", "shard")
            self._group, self._team = mesh.new_team("replicate", "shard")
        self._has_compared = False
        self._micro_batches: list[MicroBatch] = []
        self._fields: dict[Any, Joined] = {}

    def _from_all(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host)
        return values

    def outputs(self, done: list[Pass], differentiable: bool) -> Joined:
        joined = self._join([d.output for d in done], [d.micro for d in done], "the model's output")
        self._has_compared = True
        for leaf in joined.leaves if differentiable else ():
            if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex()):
                leaf.requires_grad_()
        return joined

    def _outline(self, leaves: list[Any], micro: MicroBatch) -> _Outline:
        forms, problem, samples = [], None, len(micro.positions)
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                forms.append(type(leaf).__name__)
                if not isinstance(leaf, list | tuple | str | int | float | None):
                    problem = f"has a {forms[-1]}. Use tensors, in dicts, lists or tuples"
            elif leaf.ndim:
                forms.append(f"{leaf.dtype}{['samples', *leaf.shape[1:]]}".replace("'", ""))
                if len(leaf) != samples:
                    problem = (
                        f"has shape {list(leaf.shape)} for {samples} samples. A tensor needs a "
                        "row for each sample, or no dimensions if it is the same for all"
                    )
            else:  # Reading it waits for the device, so that is done once.
                forms.append("a scalar" if self._has_compared else f"the scalar {leaf.item()}")
        lists = {n: x[: micro.size] for n, x in enumerate(leaves) if type(x) in (list, tuple)}
        return _Outline(micro.start, micro.size, forms, lists, problem)

    @torch.no_grad()
    def _join(self, values: list[Any], micro_batches: list[MicroBatch], what: str) -> Joined:
        flat = [_flattened(*pair) for pair in zip(values, micro_batches, strict=True)]
        mine = [self._outline(f[0], micro) for f, micro in zip(flat, micro_batches, strict=True)]
        ranks: list[list[_Outline]] = self._from_all(mine)
        outlines = [outline for theirs in ranks for outline in theirs]
        _refuse_mismatch(outlines, what)
        sizes = [sum(outline.size for outline in theirs) for theirs in ranks]
        leaves = []
        for number, leaf in enumerate(flat[0][0]):
            if number in mine[0].lists:
                leaf = type(leaf)(item for outline in outlines for item in outline.lists[number])
            elif isinstance(leaf, Tensor) and leaf.ndim:
                rows = [f[0][number][: m.size] for f, m in zip(flat, micro_batches, strict=True)]
                leaf = self._rows_of_all(torch.cat(rows), sizes)
            leaves.append(leaf.detach() if isinstance(leaf, Tensor) else leaf)
        start = outlines[0].start
        return Joined(range(start, start + sum(sizes)), leaves, flat[0][1], micro_batches)

    def _rows_of_all(self, rows: Tensor, sizes: list[int]) -> Tensor:
        if self.size == 1:
            return rows
        padded = F.pad(rows, [0, 0] * (rows.ndim - 1) + [0, max(sizes) - len(rows)])
        parts = gathered(padded, 0, self._team).chunk(self.size)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def batch(self, micro_batches: list[MicroBatch], positions: range) -> Any:
        """A field is gathered when the task reads it, because the inputs are often large."""
        self._micro_batches, self._fields = micro_batches, {}
        first = micro_batches[0].batch

        def field(key: Any) -> Any:
            if key not in self._fields:
                self._serve([key])
            return self._fields[key].at(positions)

        if isinstance(first, Mapping):
            return _LazyMapping(list(first), field)
        if type(first) in (list, tuple) and not _is_per_sample(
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

    def gradients(self, joined: Joined) -> dict[int, list[Tensor | None]]:
        """By the first position of each of this rank's passes, that of each leaf of its output."""
        self._fields = {}
        found = [getattr(leaf, "grad", None) for leaf in joined.leaves]
        flags = self._from_all([gradient is not None for gradient in found])
        for number, leaf in enumerate(joined.leaves):
            if self.size > 1 and any(theirs[number] for theirs in flags):
                mine = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.contiguous()
                dist.all_reduce(mine, group=self._group)
                found[number] = mine

        def share(gradient: Tensor | None, micro: MicroBatch) -> Tensor | None:
            if gradient is None or gradient.ndim:
                return joined.rows(gradient, micro.start, micro.size)
            return gradient * (micro.start == joined.positions.start)  # A scalar counts once.

        return {m.start: [share(gradient, m) for gradient in found] for m in joined.micro_batches}


def _refuse_mismatch(outlines: list[_Outline], what: str) -> None:
    first = outlines[0].forms
    problem = next(filter(None, (outline.problem for outline in outlines)), None)
    if other := next((outline.forms for outline in outlines if outline.forms != first), None):
        ours, theirs = next(
            (pair for pair in zip(first, other, strict=False) if pair[0] != pair[1]),
            (f"{len(first)} parts", f"{len(other)}"),
        )
        problem = problem or (
            f"has {ours} in one and {theirs} in another. Pad to a fixed length, or have forward "
            "return one value of a fixed shape for each sample"
        )
    if problem:
        raise InputError(
            f"task: coupled samples are joined from several passes, but {what} {problem}."
        )


class _LazyMapping(Mapping[Any, Any]):
    def __init__(self, names: list[Any], field: Any) -> None:
        self._names, self._field = names, field

    def __getitem__(self, name: Any) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._field(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _LazySequence(Sequence[Any]):
    def __init__(self, length: int, field: Any) -> None:
        self._numbers, self._field = range(length), field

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


def given_gradients(done: Pass, gradients: Mapping[int, list[Tensor | None]]) -> Tensor:
    """The tensor from which this pass's backward starts."""
    leaves, _ = _flattened(done.output, done.micro)
    pairs = zip(leaves, gradients[done.micro.start], strict=True)
    used = [(leaf, given) for leaf, given in pairs if given is not None and leaf.requires_grad]
    if not used:
        return backward_root(1.0, None)
    return _Given.apply([given for _, given in used], *(leaf for leaf, _ in used))
