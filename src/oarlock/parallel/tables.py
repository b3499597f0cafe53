"""Lays a model's embedding tables out: each rank of a stage holds a run of every table's rows."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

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

MOST_VALUES_BUILT_WHOLE = 1 << 24


@contextlib.contextmanager
def deferring_tables(every: bool) -> Iterator[None]:
    """Large tables are constructed without memory. With `every`, the whole model is."""
    unbuilt = []

    def defer(module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        if isinstance(module, Table) and (every or parameter.numel() > MOST_VALUES_BUILT_WHOLE):
            module._is_deferred = True
            if parameter.is_meta:
                parameter.__class__ = UnbuiltParameter
                unbuilt.append(module)

    with register_module_parameter_registration_hook(defer):
        yield
    for table in unbuilt:
        table.weight.__class__ = nn.Parameter


def find_tables(model: nn.Module) -> dict[str, Table]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Table)}


def check_tables(model: nn.Module) -> None:
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for path, table in find_tables(model).items():
        if holders[table.weight] > 1:
            raise InputError(
                f"model: the weight of the table {path} is tied to another layer's. "
                "Use the table itself in both places."
            )


def match_table_settings(
    model: nn.Module, settings: Settings
) -> dict[Table, tuple[str, schema.TableConfig]]:
    """Each table's path, and the first entry that matches it."""
    paths = find_tables(model)
    found = dict[str, schema.TableConfig]()
    for number, entry in enumerate(settings.tables):
        if not paths:
            raise InputError("tables: the model has no oarlock.nn.Table.")
        matched = patterns.select(entry.match or ["**"], paths, f"tables.{number}.match", True)
        if not (new := [path for path in matched if path not in found]):
            raise InputError(f"tables.{number} is empty: what it matches is in an earlier entry.")
        found |= dict.fromkeys(new, entry)
    return {table: (path, found.get(path, schema.TableConfig())) for path, table in paths.items()}


class EmbeddingTables:
    """All ranks make it together, from the whole model's `entries` and their stage's `model`."""

    def __init__(
        self,
        model: nn.Module,
        entries: dict[Table, tuple[str, schema.TableConfig]],
        mesh: Mesh,
        dtype: torch.dtype,
    ) -> None:
        self.rows: dict[str, TableShard] = {}
        """This stage's, by the name of the weight."""
        self.entries = {f"{path}.weight".lstrip("."): entry for path, entry in entries.values()}
        self._unfilled: list[str] = []
        if not entries:
            return
        self._router = LookupRouter(mesh.group_info("table"), mesh.device)
        here = set(model.modules())
        for (table, (path, entry)), name in zip(entries.items(), self.entries, strict=True):
            if table in here:
                is_sharded = mesh.layout.table > 1 and not entry.replicate
                self.rows[name] = rows = TableShard(path, table, self._router, is_sharded, dtype)
                self._unfilled += [name] if table.weight.is_meta else []
                _place(rows, entry, mesh)
        stages = dict(mesh.all_gather_object((mesh.coordinates["pipeline"], list(self.rows))))
        for name, count in Counter(name for names in stages.values() for name in names).items():
            if count > 1:
                raise InputError(
                    f"mesh.pipeline: the table {name.removesuffix('.weight')} is on several "
                    "stages. Put it within one module of plan.chain."
                )

    @property
    def are_sharded(self) -> bool:
        return any(rows.is_sharded for rows in self.rows.values())

    def fill(self, to_be_loaded: Collection[str]) -> None:
        for name in self._unfilled:
            if name not in to_be_loaded:
                log.info("Each rank draws its own rows of %s, from the table's init_std.", name)
                self.rows[name].table._fill(self.rows[name].local, self.rows[name].mine.start)

    def begin_step(self) -> None:
        for rows in self.rows.values():
            rows.begin_step()

    def set_lookup_listener(self, listener: Callable[[str], None]) -> None:
        if self.rows:
            self._router.announce = listener

    def end_pass(self) -> None:
        """Stops the run if another rank is still waiting for a lookup."""
        if self.are_sharded:
            self._router.end_pass()

    def finish_step(self) -> None:
        self.end_pass()
        for rows in self.rows.values():
            rows.finish_step()


def _place(rows: TableShard, entry: schema.TableConfig, mesh: Mesh) -> None:
    table = rows.table
    whole = rows.table.weight
    how: dict[str, Any] = {
        "device": "cpu" if entry.on_host else mesh.device,
        "dtype": DTYPES.get(entry.precision or "", whole.dtype),
    }
    if whole.is_meta:
        mine = empty_for_lookups((len(rows.mine), table.width), **how)
    else:
        mine = whole.detach()[rows.mine.start : rows.mine.stop].to(**how, copy=rows.is_sharded)
    if rows.is_sharded:
        outline = mesh.make_dtensor("table", mine.to("meta"), whole.shape, 0)
        mine = compat.dtensor_like(outline, mine)
    compat.parameter_and_buffer_dicts(table)[0]["weight"] = nn.Parameter(mine, whole.requires_grad)
    table._fetch = rows.fetch
