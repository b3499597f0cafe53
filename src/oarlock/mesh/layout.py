"""How many ranks each axis has."""

import math
from dataclasses import dataclass

from oarlock.errors import InputError
from oarlock.settings import schema

# From the outermost to the innermost, whose ranks are neighbours and so share a host.
AXES = ("pipeline", "replicate", "shard", "context", "tensor")


@dataclass(frozen=True)
class Layout:
    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1

    @staticmethod
    def ranks_needed(degrees: schema.Mesh) -> int:
        return math.prod(getattr(degrees, axis) or 1 for axis in AXES)

    @classmethod
    def fit(cls, degrees: schema.Mesh, ranks: int) -> "Layout":
        """The layout on this many ranks, of which the spare ones replicate."""
        for axis in ("tensor", "pipeline", "context", "expert"):
            if getattr(degrees, axis) > 1:
                raise InputError(
                    f"mesh.{axis}: this version of Oarlock has no {axis} axis. "
                    "Use mesh.replicate and mesh.shard."
                )
        given = {axis: getattr(degrees, axis) or 1 for axis in AXES}
        needed = math.prod(given.values())
        exact = (degrees.replicate or 1) > 1
        if ranks % needed or (exact and ranks != needed):
            product = " x ".join(f"mesh.{axis}={n}" for axis, n in given.items() if n > 1)
            raise InputError(
                f"{product} needs {'' if exact else 'a multiple of '}{needed} ranks, but the job "
                f"has {ranks}. Start {needed} with --nproc or torchrun, or change the mesh."
            )
        return cls(**{**given, "replicate": given["replicate"] * ranks // needed})

    @property
    def ranks(self) -> int:
        return math.prod(getattr(self, axis) for axis in AXES)

    @property
    def data_ranks(self) -> int:
        """How many shares a batch is cut into."""
        return self.replicate * self.shard

    def coordinates(self, rank: int) -> dict[str, int]:
        place = {}
        for axis in reversed(AXES):
            rank, place[axis] = divmod(rank, getattr(self, axis))
        return place

    def groups(self, axes: tuple[str, ...]) -> list[list[int]]:
        """The sets of ranks that differ only along these axes."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.ranks):
            fixed = tuple(n for axis, n in self.coordinates(rank).items() if axis not in axes)
            groups.setdefault(fixed, []).append(rank)
        return list(groups.values())

    def __str__(self) -> str:
        axes = [f"{axis} {getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1]
        return f"{self.ranks} ranks ({' x '.join(axes)})" if axes else "1 rank"
