"""How many ranks each axis has."""

import math
from dataclasses import dataclass

from oarlock.errors import InputError
from oarlock.settings import schema

# From the outermost to the innermost, whose ranks are neighbours and so share a host.
AXES = ("pipeline", "replicate", "shard", "context", "tensor")
STAGE_AXES = AXES[1:]
# The same ranks, as the experts see them.
EXPERT_AXES = ("pipeline", "expert_replicate", "expert_shard", "expert")
# And as embedding tables do.
TABLE_AXES = ("pipeline", "table")


@dataclass(frozen=True)
class Layout:
    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1

    @staticmethod
    def ranks_needed(degrees: schema.MeshConfig) -> int:
        in_stage = math.prod(_least(getattr(degrees, axis)) for axis in STAGE_AXES)
        return degrees.pipeline * math.lcm(in_stage, degrees.expert)

    @classmethod
    def fit(cls, degrees: schema.MeshConfig, ranks: int) -> "Layout":
        """The layout on this many ranks, of which the spare ones replicate or shard."""
        given = {axis: _least(getattr(degrees, axis)) for axis in AXES}
        spare = "shard" if degrees.shard == "all" else "replicate"
        product = math.prod(given.values())
        needed = cls.ranks_needed(degrees)
        exact = given[spare] > 1
        if exact and product != needed:
            raise InputError(
                f"mesh.expert={degrees.expert} reuses the ranks of a pipeline stage, so it has to "
                f"divide their number, {product // degrees.pipeline}."
            )
        if ranks % needed or (exact and ranks != needed):
            asked = ", ".join(f"mesh.{axis}={n}" for axis, n in degrees if _least(n) > 1)
            raise InputError(
                f"{asked} needs {'' if exact else 'a multiple of '}{needed} ranks, but the job "
                f"has {ranks}. Start {needed} with --nproc or torchrun, or change the mesh."
            )
        return cls(**{**given, spare: given[spare] * ranks // product}, expert=degrees.expert)

    @classmethod
    def shrink_config(cls, degrees: schema.MeshConfig, ranks: int) -> schema.MeshConfig:
        """The nearest mesh for fewer ranks: fewer replicas first, and then fewer shards."""
        if ranks % cls.ranks_needed(degrees):
            fewer = range(min(_least(degrees.shard), ranks), 0, -1)
            for shard in ["all"] if degrees.shard == "all" else fewer:
                smaller = degrees.model_copy(update={"replicate": None, "shard": shard})
                if ranks % cls.ranks_needed(smaller) == 0:
                    return smaller
        return degrees

    @property
    def stage_ranks(self) -> int:
        return self.ranks // self.pipeline

    @property
    def table(self) -> int:
        return self.stage_ranks

    @property
    def expert_shard(self) -> int:
        """Experts are sharded by what is left of `shard`, once they are spread."""
        left = self.shard // math.gcd(self.shard, self.expert)
        return math.gcd(self.stage_ranks // self.expert, left)

    @property
    def expert_replicate(self) -> int:
        return self.stage_ranks // self.expert // self.expert_shard

    @property
    def ranks(self) -> int:
        return math.prod(getattr(self, axis) for axis in AXES)

    @property
    def data_ranks(self) -> int:
        """How many shares a batch is cut into."""
        return self.replicate * self.shard

    def coordinates(self, rank: int, family: tuple[str, ...] = AXES) -> dict[str, int]:
        place = {}
        for axis in reversed(family):
            rank, place[axis] = divmod(rank, getattr(self, axis))
        return place

    def groups(self, axes: tuple[str, ...]) -> list[list[int]]:
        """The sets of ranks that differ only along these axes."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.ranks):
            place = self.coordinates(rank, axis_family(axes))
            fixed = tuple(n for axis, n in place.items() if axis not in axes)
            groups.setdefault(fixed, []).append(rank)
        return list(groups.values())

    def __str__(self) -> str:
        axes = [f"{axis} {getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1]
        experts = f", expert {self.expert}" if self.expert > 1 else ""
        return f"{self.ranks} ranks ({' x '.join(axes)}{experts})" if axes else "1 rank"


def _least(degree: int | str | None) -> int:
    return degree if isinstance(degree, int) else 1


def axis_family(axes: tuple[str, ...]) -> tuple[str, ...]:
    return next(f for f in (AXES, EXPERT_AXES, TABLE_AXES) if set(axes) <= set(f))
