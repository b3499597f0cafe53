"""Computes `log.statistics`: the norm, mean, deviation and maximum of weights and gradients.

Each rank measures the shards that it holds, and the ranks' sums are then added up. So the result is
the same on any layout, and no tensor is gathered.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oarlock import compat
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.engine.building.model import ParallelModel
from oarlock.settings import patterns

Moments = tuple[float, ...]
"""The number of elements, their sum, the sum of their squares, and their largest magnitude."""

ModuleMoments = dict[tuple[str, str], Moments]
"""Moments by kind, which is `weights` or `gradients`, and by the module's path."""

_MAX_ELEMENTS_IN_FP64 = 1 << 24


class TensorStatistics:
    """Measures the weights and gradients of the modules whose paths match `module_patterns`."""

    def __init__(self, module_patterns: list[str], model: ParallelModel, mesh: Mesh) -> None:
        self._model = model
        self._gradient_sums: dict[str, Tensor] = {}
        names_by_path = _parameter_names_by_path(model)
        chosen_paths = patterns.select(module_patterns, names_by_path, "log.statistics")
        self._names_by_path = {path: names_by_path[path] for path in chosen_paths}
        chosen_names = {name for names in self._names_by_path.values() for name in names}
        offsets = {
            name: tuple(piece.offsets for piece in local_shard(parameter).pieces)
            for name, parameter in model.parameters.items()
            if name in chosen_names
        }
        # Of the ranks that hold the same shard, only the first measures it.
        earlier_ranks = mesh.all_gather_object(offsets)[: mesh.rank]
        self._local_names = [
            name
            for name in offsets
            if all(theirs.get(name) != offsets[name] for theirs in earlier_ranks)
        ]

    def measure_gradients(self) -> None:
        """Computes each gradient's sums on the device. The optimizer calls this before it steps."""
        tables = self._model.tables.rows
        parameters = self._model.parameters
        # The gradient of an `oarlock.nn.Table` holds only the rows that were looked up. The other
        # rows are zero, and add nothing to the sums.
        gradients = {
            name: tables[name].gradient if name in tables else parameters[name].grad
            for name in self._local_names
        }
        self._gradient_sums = _sum_each(gradients)

    def measure(self) -> ModuleMoments:
        """Returns this rank's moments of the weights, and of the gradients last measured."""
        self._model.gradients.reshard()
        parameters = self._model.parameters
        weights = {name: compat.local_tensor(parameters[name]) for name in self._local_names}
        sums_by_kind = {"weights": _sum_each(weights), "gradients": self._gradient_sums}
        self._gradient_sums = {}

        # The sums are stacked, so that each device is waited for only once.
        sums_by_device: dict[torch.device, dict[tuple[str, str], Tensor]] = {}
        for kind, sums_by_name in sums_by_kind.items():
            for name, sums in sums_by_name.items():
                sums_by_device.setdefault(sums.device, {})[kind, name] = sums
        parameter_moments: dict[tuple[str, str], Moments] = {}
        for on_device in sums_by_device.values():
            rows = torch.stack(list(on_device.values())).tolist()
            for (kind, name), row in zip(on_device, rows, strict=True):
                count = weights[name].numel() * (2 if weights[name].is_complex() else 1)
                parameter_moments[kind, name] = (count, *row)

        module_moments: ModuleMoments = {}
        for kind in sums_by_kind:
            for path, names in self._names_by_path.items():
                keys = [(kind, name) for name in names if (kind, name) in parameter_moments]
                if keys:
                    module_moments[kind, path] = _merge([parameter_moments[key] for key in keys])
        return module_moments

    def summarize(self, ranks: Sequence[ModuleMoments], clipped_by: float) -> dict[str, float]:
        """Merges all ranks' moments into entries for a record, such as `weights/head/norm`.

        The gradients were measured after clipping had divided them by `clipped_by`. Their entries
        are multiplied by it again, and so describe the gradients before clipping.
        """
        entries: dict[str, float] = {}
        for kind, factor in (("weights", 1.0), ("gradients", clipped_by)):
            for path in self._names_by_path:
                parts = [moments[kind, path] for moments in ranks if (kind, path) in moments]
                count, total, squares, largest = _merge(parts or [(0, 0, 0, 0)])
                if not count:
                    continue
                mean = total / count
                std = math.sqrt(max(squares / count - mean * mean, 0))
                values = {"norm": math.sqrt(squares), "mean": mean, "std": std, "max": largest}
                for name, value in values.items():
                    entries[f"{kind}/{path}/{name}"] = value * factor
        return entries


def _parameter_names_by_path(model: ParallelModel) -> dict[str, dict[str, None]]:
    """Returns the names of the parameters at or below each module path.

    The inner dicts serve as ordered sets, so a tied parameter counts once under each path.
    """
    names_by_path: dict[str, dict[str, None]] = {}
    for alias, name in model.state.names.items():
        if name in model.parameter_sizes:
            segments = alias.split(".")
            for length in range(1, len(segments) + 1):
                names_by_path.setdefault(".".join(segments[:length]), {})[name] = None
    return names_by_path


@torch.no_grad()
def _sum_each(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {
        name: _sums_of(compat.local_tensor(tensor))
        for name, tensor in tensors.items()
        if tensor is not None
    }


def _sums_of(tensor: Tensor) -> Tensor:
    """Returns a tensor's sum, sum of squares and largest magnitude, in fp64 on its device."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    sums = flat.new_zeros(3, dtype=torch.float64)
    if not len(flat):
        return sums
    # The tensor is summed in pieces, because an fp64 copy of a large one might not fit in memory.
    for piece in flat.split(_MAX_ELEMENTS_IN_FP64):
        exact = piece.to(torch.float64, copy=True)
        total = sums[0] + exact.sum()
        squares = sums[1] + exact.dot(exact)
        largest = sums[2].maximum(exact.abs_().max())
        sums = torch.stack([total, squares, largest])
    return sums


def _merge(parts: Sequence[Moments]) -> Moments:
    """Returns the moments of all the parts' elements together."""
    counts, totals, squares, largests = zip(*parts, strict=True)
    largest = math.nan if any(map(math.isnan, largests)) else max(largests)
    return sum(counts), sum(totals), sum(squares), largest
