"""Lays a model's `oarlock.nn.Table` layers out over the ranks.

FSDP and the gradient buckets leave these embedding tables alone. Each rank of a pipeline stage
holds a contiguous range of every table's rows, or all of them if the table is replicated. This
module finds the tables and places their rows. `table_lookup` fetches rows from other ranks.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from oarlock import compat
from oarlock.cpu.memory import empty_for_lookups
from oarlock.distributed.devices import DTYPES
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.nn.table import Table
from oarlock.parallel.meta import UnbuiltParameter
from oarlock.parallel.table_lookup import LookupRouter, TableShard
from oarlock.settings import Settings, patterns, schema

log = logging.getLogger(__name__)

# A table with more elements than this is never whole on one rank, not even in its constructor.
MOST_VALUES_BUILT_WHOLE = 1 << 24


@contextlib.contextmanager
def defer_large_tables(every: bool) -> Iterator[None]:
    """Keeps the large tables that are constructed within a `with` block on the meta device.

    With `every`, as under `meta_device=true`, small tables stay there too. Each rank later draws
    its own rows, in `EmbeddingTables.init_weights`.
    """
    deferred = []

    def on_register(module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if not isinstance(module, Table):
            return
        if every or parameter.numel() > MOST_VALUES_BUILT_WHOLE:
            module._is_deferred = True
            if parameter.is_meta:
                parameter.__class__ = UnbuiltParameter
                deferred.append(module)

    with register_module_parameter_registration_hook(on_register):
        yield
    for table in deferred:
        table.weight.__class__ = nn.Parameter


def find_tables(model: nn.Module) -> dict[str, Table]:
    """Returns the model's tables by their paths."""
    return {path: module for path, module in model.named_modules() if isinstance(module, Table)}


def check_tables_untied(model: nn.Module) -> None:
    """Refuses a table whose weight is also the parameter of another module."""
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for path, table in find_tables(model).items():
        if uses[table.weight] > 1:
            raise InputError(
                f"model: the weight of the table {path} is tied to another layer's. "
                "Use the table itself in both places."
            )


def match_table_settings(
    model: nn.Module, settings: Settings
) -> dict[Table, tuple[str, schema.TableConfig]]:
    """Returns each table's path and its settings.

    The settings are the first entry of `settings.tables` that matches the table, or the defaults if
    no entry does.
    """
    tables = find_tables(model)
    configs: dict[str, schema.TableConfig] = {}
    for number, config in enumerate(settings.tables):
        if not tables:
            raise InputError("tables: the model has no oarlock.nn.Table.")
        matched = patterns.select(config.match or ["**"], tables, f"tables.{number}.match", True)
        new_paths = [path for path in matched if path not in configs]
        if not new_paths:
            raise InputError(f"tables.{number} is empty: what it matches is in an earlier entry.")
        configs |= dict.fromkeys(new_paths, config)
    return {
        table: (path, configs.get(path, schema.TableConfig())) for path, table in tables.items()
    }


class EmbeddingTables:
    """This rank's shards of the model's tables. All ranks construct it together.

    Args:
        model: The model, which under a pipeline has only this rank's stages.
        entries: What `match_table_settings` returned for the whole model.
        mesh: The mesh, whose `table` axis divides the rows.
        dtype: The dtype of the model's master weights.

    Attributes:
        rows: This rank's shard of each table in this rank's stages, by the name of the weight.
        entries: The settings of every table in the whole model, by the name of its weight.
    """

    def __init__(
        self,
        model: nn.Module,
        entries: dict[Table, tuple[str, schema.TableConfig]],
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> None:
        self.rows: dict[str, TableShard] = {}
        self.entries = {_weight_name(path): config for path, config in entries.values()}
        self._uninitialised: list[str] = []
        if not entries:
            return
        self._router = LookupRouter(mesh.group_info("table"), mesh.device)
        local_modules = set(model.modules())
        for table, (path, config) in entries.items():
            if table not in local_modules:
                continue
            name = _weight_name(path)
            is_sharded = mesh.layout.table > 1 and not config.replicate
            self.rows[name] = TableShard(path, table, self._router, is_sharded, dtype)
            if table.weight.is_meta:
                self._uninitialised.append(name)
            _replace_weight_with_shard(self.rows[name], config, mesh)

    def check_each_on_one_stage(self, mesh: Mesh) -> None:
        """Refuses a table that several ranks of a pipeline hold. All ranks call this together."""
        if not self.entries:
            return
        by_stage = dict(mesh.all_gather_object((mesh.coordinates["pipeline"], list(self.rows))))
        stage_counts = Counter(name for names in by_stage.values() for name in names)
        for name, count in stage_counts.items():
            if count > 1:
                raise InputError(
                    f"mesh.pipeline: the table {name.removesuffix('.weight')} is on several "
                    "stages. Call it in the first batch, and from only one of the model's parts."
                )

    @property
    def are_sharded(self) -> bool:
        """Whether the lookups in any of this rank's tables involve other ranks."""
        return any(shard.is_sharded for shard in self.rows.values())

    def init_weights(self, to_be_loaded: Collection[str]) -> None:
        """Draws this rank's rows of each deferred table, unless the caller will load them."""
        for name in self._uninitialised:
            if name not in to_be_loaded:
                log.info("Each rank draws its own rows of %s, from the table's init_std.", name)
                shard = self.rows[name]
                shard.table._init_rows(shard.local, shard.row_range.start)

    def set_lookup_listener(self, listener: Callable[[str], None]) -> None:
        """Has `listener` called with a table's name before each lookup in a sharded table."""
        if self.rows:
            self._router.on_lookup = listener

    def begin_step(self) -> None:
        """Clears the gradients of the last step."""
        for shard in self.rows.values():
            shard.begin_step()

    def end_pass(self) -> None:
        """Raises if another rank is still waiting for a lookup. All ranks of a stage call this."""
        if self.are_sharded:
            self._router.end_pass()

    def finish_step(self) -> None:
        """Sends the gradients of the rows that were looked up to the ranks that own them."""
        self.end_pass()
        for shard in self.rows.values():
            shard.finish_step()


def _weight_name(path: str) -> str:
    return f"{path}.weight".lstrip(".")


def _replace_weight_with_shard(shard: TableShard, config: schema.TableConfig, mesh: Mesh) -> None:
    """Leaves the table with only this rank's rows, and has its lookups go through the shard."""
    table = shard.table
    full = table.weight
    device = torch.device("cpu") if config.on_host else mesh.device
    dtype = DTYPES.get(config.precision or "", full.dtype)
    if full.is_meta:
        local = empty_for_lookups((len(shard.row_range), table.width), device=device, dtype=dtype)
    else:
        rows = full.detach()[shard.row_range.start : shard.row_range.stop]
        local = rows.to(device=device, dtype=dtype, copy=shard.is_sharded)
    if shard.is_sharded:
        # Making the DTensor directly would move rows that belong on the host to the mesh's device.
        template = mesh.make_dtensor("table", local.to("meta"), full.shape, 0)
        local = compat.dtensor_like(template, local)
    parameters, _ = compat.parameter_and_buffer_dicts(table)
    parameters["weight"] = nn.Parameter(local, full.requires_grad)
    table._fetch = shard.fetch
