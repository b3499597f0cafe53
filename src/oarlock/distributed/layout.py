"""Works out how many ranks each axis of parallelism has, and where each rank lies on the axes.

This is arithmetic alone. `mesh.Mesh` creates the process groups that a `Layout` describes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.errors import InputError
from oarlock.settings import schema

# A family of axes is one way to arrange all ranks in a grid. Each family is listed from the
# outermost axis to the innermost, whose ranks are consecutive and so share a host.
AXES = ("pipeline", "replicate", "shard", "context", "tensor")
STAGE_AXES = AXES[1:]
# The other two families arrange the same ranks for experts and for embedding tables. They keep the
# pipeline axis, and divide the ranks within a pipeline stage differently.
EXPERT_AXES = ("pipeline", "expert_replicate", "expert_shard", "expert")
TABLE_AXES = ("pipeline", "table")


@dataclass(frozen=True)
class Layout:
    """The number of ranks along each axis of parallelism.

    The job's size is the product of all degrees but `expert`, which reuses the ranks of a stage.
    """

    replicate: int = 1
    shard: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1

    @staticmethod
    def ranks_needed(config: schema.MeshConfig) -> int:
        """Returns the smallest number of ranks on which the `mesh` settings can run."""
        stage_ranks = math.prod(_minimum_degree(getattr(config, axis)) for axis in STAGE_AXES)
        return config.pipeline * math.lcm(stage_ranks, config.expert)

    @classmethod
    def fit(cls, config: schema.MeshConfig, ranks: int) -> "Layout":
        """Returns the layout that the `mesh` settings give on this many ranks.

        Spare ranks go to `replicate`, or to `shard` if that is "all". If the settings fix the
        degree of that axis too, the number of ranks has to match exactly.
        """
        degrees = {axis: _minimum_degree(getattr(config, axis)) for axis in AXES}
        spare_axis = "shard" if config.shard == "all" else "replicate"
        product = math.prod(degrees.values())
        needed = cls.ranks_needed(config)
        is_exact = degrees[spare_axis] > 1
        if is_exact and product != needed:
            raise InputError(
                f"mesh.expert={config.expert} reuses the ranks of a pipeline stage, so it has to "
                f"divide their number, {product // config.pipeline}."
            )
        if ranks % needed or (is_exact and ranks != needed):
            asked = ", ".join(f"mesh.{axis}={n}" for axis, n in config if _minimum_degree(n) > 1)
            raise InputError(
                f"{asked} needs {'' if is_exact else 'a multiple of '}{needed} ranks, but the job "
                f"has {ranks}. Start {needed} with --nproc or torchrun, or change the mesh."
            )
        degrees[spare_axis] = degrees[spare_axis] * ranks // product
        return cls(**degrees, expert=config.expert)

    @classmethod
    def shrink_config(cls, config: schema.MeshConfig, ranks: int) -> schema.MeshConfig:
        """Returns the nearest `mesh` settings that fit on fewer ranks.

        It lowers `replicate` first, and then `shard`. With `replicate=2` and `shard=4`, 4 ranks
        keep `shard=4`, and 2 ranks get `shard=2`. The settings come back unchanged if they fit
        already, or if nothing smaller does.
        """
        if ranks % cls.ranks_needed(config) == 0:
            return config
        shard_degrees: Sequence[int | str]
        if config.shard == "all":
            shard_degrees = ["all"]
        else:
            shard_degrees = range(min(_minimum_degree(config.shard), ranks), 0, -1)
        for shard in shard_degrees:
            smaller = config.model_copy(update={"replicate": None, "shard": shard})
            if ranks % cls.ranks_needed(smaller) == 0:
                return smaller
        return config

    @property
    def ranks(self) -> int:
        """The number of ranks in the job."""
        return math.prod(getattr(self, axis) for axis in AXES)

    @property
    def data_ranks(self) -> int:
        """The degree of data parallelism, which is the number of parts that a batch is cut into."""
        return self.replicate * self.shard

    @property
    def copies(self) -> int:
        """The number of a stage's ranks that share a part of the batch, and compute its loss."""
        return self.tensor * self.context

    @property
    def stage_ranks(self) -> int:
        """The number of ranks that run each pipeline stage."""
        return self.ranks // self.pipeline

    @property
    def table(self) -> int:
        """The number of ranks over which an embedding table's rows are spread."""
        return self.stage_ranks

    @property
    def expert_shard(self) -> int:
        """The number of ranks over which FSDP shards each expert.

        Spreading the experts uses up part of `shard`. With `shard=8` and `expert=2`, each expert is
        also sharded over 4 ranks.
        """
        remaining = self.shard // math.gcd(self.shard, self.expert)
        return math.gcd(self.stage_ranks // self.expert, remaining)

    @property
    def expert_replicate(self) -> int:
        """The number of copies of each expert."""
        return self.stage_ranks // self.expert // self.expert_shard

    def coordinates(self, rank: int, family: tuple[str, ...] = AXES) -> dict[str, int]:
        """Returns the rank's index along each axis of the family."""
        coordinates = {}
        for axis in reversed(family):
            rank, coordinates[axis] = divmod(rank, getattr(self, axis))
        return coordinates

    def groups(self, axes: tuple[str, ...]) -> list[list[int]]:
        """Partitions all ranks into groups whose members differ only along these axes.

        With `shard=2` and `tensor=2`, the groups along `tensor` are `[[0, 1], [2, 3]]`, and the
        groups along `shard` are `[[0, 2], [1, 3]]`.
        """
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.ranks):
            coordinates = self.coordinates(rank, axis_family(axes))
            fixed = tuple(index for axis, index in coordinates.items() if axis not in axes)
            groups.setdefault(fixed, []).append(rank)
        return list(groups.values())

    def __str__(self) -> str:
        axes = [f"{axis} {getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1]
        experts = f", expert {self.expert}" if self.expert > 1 else ""
        return f"{self.ranks} ranks ({' x '.join(axes)}{experts})" if axes else "1 rank"


def _minimum_degree(degree: int | str | None) -> int:
    """Returns the degree, or 1 where the settings leave it open with `null` or "all"."""
    return degree if isinstance(degree, int) else 1


def axis_family(axes: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the first family of axes that contains all the given ones."""
    return next(family for family in (AXES, EXPERT_AXES, TABLE_AXES) if set(axes) <= set(family))
