"""The size and spread of chosen modules' weights and gradients, on any layout."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock import compat
from oarlock.engine.model import Model
from oarlock.mesh import Mesh
from oarlock.mesh.parts import part_of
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


class Statistics:
    def __init__(self, wanted: list[str], model: Model, mesh: Mesh) -> None:
        self._model = model
        members: dict[str, dict[str, None]] = {}
        for alias, name in model.state.names.items():
            parts = alias.split(".")
            for length in range(1, len(parts) + 1) if name in model.sizes else ():
                members.setdefault(".".join(parts[:length]), {})[name] = None
        self._members = {p: members[p] for p in patterns.select(wanted, members, "log.statistics")}
        chosen = {name for names in self._members.values() for name in names}
        places = {
            name: tuple(piece.offsets for piece in part_of(parameter).pieces)
            for name, parameter in model.parameters.items()
            if name in chosen
        }
        # Of the ranks that hold the same part, the first measures it.
        earlier = mesh.gather(places)[: mesh.rank]
        self._mine = [n for n, at in places.items() if all(t.get(n) != at for t in earlier)]

    @torch.no_grad()
    def measure(self) -> Moments:
        """This rank's part. It waits for each device once."""
        model = self._model
        model.gradients.release()
        found: dict[torch.device, dict[tuple[str, str], Tensor]] = {}
        counts = {}
        for name in self._mine:
            weight, rows = compat.local(model.parameters[name]), model.tables.rows.get(name)
            # A table's gradient has only the rows that were used. The others are zero.
            gradient = rows.gradient if rows else model.parameters[name].grad
            counts[name] = weight.numel() * (2 if weight.is_complex() else 1)
            for kind, tensor in (("weights", weight), ("gradients", gradient)):
                if tensor is not None:
                    moments = _moments(compat.local(tensor))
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
