"""The size and spread of chosen modules' weights and gradients, on any layout."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oarlock import compat
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.engine.building.model import ParallelModel
from oarlock.settings import patterns

# For a kind and a module: a count of elements, their sum, that of their squares, and the largest.
Moments = dict[tuple[str, str], tuple[float, ...]]

_MOST_WIDENED = 1 << 24


def _moments(tensor: Tensor) -> Tensor:
    """In pieces, because a copy in fp64 of a large table would not fit."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    found = flat.new_zeros(3, dtype=torch.float64)
    for piece in flat.split(_MOST_WIDENED) if len(flat) else ():
        exact = piece.to(torch.float64, copy=True)
        sums = found[0] + exact.sum(), found[1] + exact.dot(exact)
        found = torch.stack([*sums, found[2].maximum(exact.abs_().max())])
    return found


def _joined(parts: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    counts, sums, squares, largest = zip(*parts, strict=True)
    most = math.nan if any(map(math.isnan, largest)) else max(largest)
    return sum(counts), sum(sums), sum(squares), most


class TensorStatistics:
    def __init__(self, wanted: list[str], model: ParallelModel, mesh: Mesh) -> None:
        self._model = model
        self._gradients: dict[str, Tensor] = {}
        members: dict[str, dict[str, None]] = {}
        for alias, name in model.state.names.items():
            parts = alias.split(".")
            for length in range(1, len(parts) + 1) if name in model.parameter_sizes else ():
                members.setdefault(".".join(parts[:length]), {})[name] = None
        self._members = {p: members[p] for p in patterns.select(wanted, members, "log.statistics")}
        chosen = {name for names in self._members.values() for name in names}
        places = {
            name: tuple(piece.offsets for piece in local_shard(parameter).pieces)
            for name, parameter in model.parameters.items()
            if name in chosen
        }
        # Of the ranks that hold the same part, the first measures it.
        earlier = mesh.all_gather_object(places)[: mesh.rank]
        self._mine = [n for n, at in places.items() if all(t.get(n) != at for t in earlier)]

    def note_gradients(self) -> None:
        # A table's gradient has only the rows that were used. The others are zero.
        rows = self._model.tables.rows
        parameters = self._model.parameters
        self._gradients = self._on_device(
            {n: rows[n].gradient if n in rows else parameters[n].grad for n in self._mine}
        )

    @torch.no_grad()
    def _on_device(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        return {
            name: _moments(compat.local_tensor(t)) for name, t in tensors.items() if t is not None
        }

    def measure(self) -> Moments:
        """This rank's part, with the gradients last noted. It waits for each device once."""
        self._model.gradients.reshard()
        weights = {name: compat.local_tensor(self._model.parameters[name]) for name in self._mine}
        counts = {name: w.numel() * (2 if w.is_complex() else 1) for name, w in weights.items()}
        found: dict[torch.device, dict[tuple[str, str], Tensor]] = {}
        for kind, some in (("weights", self._on_device(weights)), ("gradients", self._gradients)):
            for name, moments in some.items():
                found.setdefault(moments.device, {})[kind, name] = moments
        read = {
            key: (counts[key[1]], *values)
            for some in found.values()
            for key, values in zip(some, torch.stack([*some.values()]).tolist(), strict=True)
        }
        return {
            (kind, path): _joined(parts)
            for kind in ("weights", "gradients")
            for path, names in self._members.items()
            if (parts := [read[kind, name] for name in names if (kind, name) in read])
        }

    def figures(self, measured: Sequence[Moments], clipped_by: float) -> dict[str, float]:
        """From every rank's part. Those of gradients are as they were before clipping."""
        figures: dict[str, float] = {}
        for kind, factor in (("weights", 1.0), ("gradients", clipped_by)):
            for path in self._members:
                parts = [theirs[kind, path] for theirs in measured if (kind, path) in theirs]
                count, total, squares, largest = _joined(parts or [(0, 0, 0, 0)])
                if count:
                    mean = total / count
                    spread = math.sqrt(max(squares / count - mean * mean, 0))
                    own = {"norm": math.sqrt(squares), "mean": mean, "std": spread, "max": largest}
                    figures |= {f"{kind}/{path}/{n}": value * factor for n, value in own.items()}
        return figures
