"""Builds the model in one fixed order: construct, adapt, cut, split, recompute, compile, shard."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from oarlock import compat
from oarlock.engine.building import library
from oarlock.engine.building.adapting import adapt
from oarlock.engine.building.construct import (
    agree_on_weights,
    construct,
    move_attributes,
    move_from_accelerators,
    start_training,
)
from oarlock.engine.building.flops import peak_of
from oarlock.engine.building.inputs import Inputs
from oarlock.engine.stored.model_state import ModelState, first_names
from oarlock.errors import InputError, OarlockError, listing
from oarlock.mesh import Mesh
from oarlock.mesh.devices import COMPUTE_DTYPES, widened_types
from oarlock.mesh.parts import Segment, note_row_order, part_of
from oarlock.nn import lora
from oarlock.optim.groups import sort_into_groups
from oarlock.parallel import context, experts, meta, resets, sequence, tensor, trial
from oarlock.parallel.batch_norm import BatchNorms
from oarlock.parallel.blocks import Compiler, wrap_blocks
from oarlock.parallel.gradients import Gradients
from oarlock.parallel.pipeline.schedules import Schedule
from oarlock.parallel.pipeline.stages import Stages, costs_of, cut
from oarlock.parallel.plan import Plan, check_serves, resolve_plan
from oarlock.parallel.tables import Tables, entries_for, tables_in
from oarlock.random.dropout import KeyedDropout
from oarlock.random.places import Places
from oarlock.random.scope import Scope
from oarlock.settings import Settings

_HOST = torch.device("cpu")


def weights_dtype(settings: Settings) -> torch.dtype:
    return torch.float64 if settings.precision == "fp64" else torch.float32


def model_to_train(
    settings: Settings,
    mesh: Mesh,
    facts: Mapping[str, Any],
    sample: Any,
    prepare: Callable[[nn.Module], Mapping[str, Any]],
) -> "Model":
    """`prepare` may change the plain model, and returns what `adapt` has to know."""
    with mesh.together():
        module = construct(settings, facts)
        adapt(module, settings, prepare(module))
        start_training(module, settings)
        experts.require_experts(module, mesh.layout.expert)
    is_counted = mesh.is_main and peak_of(settings, mesh.device)
    return Model(module, settings, mesh, sample, trial.meta_twin(module) if is_counted else None)


class Model:
    """The user's module, laid out on the mesh."""

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        mesh: Mesh,
        sample: Any,
        twin: nn.Module | None = None,
    ) -> None:
        """`sample` is a small batch. Only the tensor, pipeline and context axes need one."""
        self._settings, self._mesh, self._sample, layout = settings, mesh, sample, mesh.layout
        self.module, self.device, self.dtype = module, mesh.device, weights_dtype(settings)
        self.compute_dtype = COMPUTE_DTYPES.get(settings.precision)
        self.teams = {axis: mesh.team(axis) for axis in ("tensor", "context", "expert")}
        self.twin = twin
        """The whole model without memory, on which the journal counts operations."""
        # The tensor and pipeline axes try the model in a fork, which cannot use a GPU.
        needs_host = layout.tensor > 1 or layout.pipeline > 1 or settings.sharding.offload
        attributes = move_from_accelerators(module, _HOST if needs_host else mesh.device)
        with mesh.together():
            self.inputs, self.plan = Inputs(module), resolve_plan(module, settings.plan)
            with self._without_tables():
                self.groups = sort_into_groups(module, settings)
            tables = entries_for(module, settings)
            self.stages = self._checked_stages()
        move_attributes(attributes, mesh.device)
        self.state = ModelState(module, settings.init_from.path if settings.init_from else None)
        tensors = module.named_parameters, module.named_buffers
        self._names = first_names(
            pair for named in tensors for pair in named(remove_duplicate=False)
        )
        self.sizes = {name: (p.numel(), p.requires_grad) for name, p in module.named_parameters()}
        if mesh.size > 1:
            agree_on_weights(module, mesh)
        self.batch_norms = BatchNorms(module, mesh, settings.sync_batch_norm)

        wrapped = self._blocks() if settings.compile or settings.recompute else []
        places = Places(*((mesh.place[a], getattr(layout, a)) for a in ("tensor", "context")))
        # Before the cut, so that every stage keys its draws as the whole model would.
        self.scope = Scope(module, wrapped, mesh.device, places)
        self.dropout = KeyedDropout(module, self.scope)
        with mesh.together():
            orders = self._split(places)
        compiler = Compiler(widened_types(settings, mesh.device)) if settings.compile else None
        wrap_blocks(module, self._here(wrapped), self.scope, compiler, settings.recompute)
        if settings.recompute:
            library.train_without_caches(module)
        if layout.ranks > layout.replicate or settings.sharding.offload:
            library.refuse_saving(module, "is split between ranks")
        elif settings.lora is not None:
            library.refuse_saving(module, "has Oarlock's adapters")
        self.tables = Tables(module, tables, mesh, self.dtype)
        with self._without_tables():
            shards = self._shard(self._here(self._usable_plan().units))
            self._allocate(shards)
        self.parameters = {self._names[name]: p for name, p in module.named_parameters()}
        """This rank's, under the names that they have in the whole model."""
        for name, segments in orders.items():
            if self._names[name] in self.parameters:
                note_row_order(self.parameters[self._names[name]], segments)
        self._frozen = [(n, p) for n, p in self.parameters.items() if not p.requires_grad]
        self._row_masks = dict(self._masks_of(lora.trained_rows(module)))
        self.state.note_start()
        self.dense = {n: p for n, p in self.parameters.items() if n not in self.tables.rows}
        self.gradients = Gradients(self.dense, mesh, shards, self.tables)
        self.balancer = experts.Balancer(module, mesh)

    def _masks_of(self, rows: Mapping[str, list[int]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name in rows.keys() & self.parameters.keys():
            part = part_of(self.parameters[name])
            whole = torch.zeros(part.shape[0], *[1] * (len(part.shape) - 1), device="cpu")
            whole[rows[name]] = 1
            first = part.pieces[0].offsets[0] if part.pieces else 0
            yield name, whole[first : first + len(part.local)].to(part.local)

    def keep_rows_frozen(self) -> None:
        """Zeroes the summed gradients of the embedding rows that LoRA leaves frozen."""
        for name, mask in self._row_masks.items():
            if (gradient := self.parameters[name].grad) is not None:
                compat.local(gradient).mul_(mask)

    def _usable_plan(self) -> Plan:
        return self.plan.within_chain() if self._mesh.layout.pipeline > 1 else self.plan

    def _blocks(self) -> list[str]:
        """What is compiled and recomputed at a time."""
        links = list(dict.fromkeys(self.plan.chain)) if self._mesh.layout.pipeline > 1 else [""]
        return self._usable_plan().blocks or links

    def _without_tables(self) -> contextlib.AbstractContextManager[None]:
        return meta.hidden((table, "weight") for table in tables_in(self.module).values())

    def _allocate(self, shards: Any) -> None:
        device = self._mesh.device
        home = _HOST if self._settings.sharding.offload else device
        self._unfilled = [self._names[name] for name in meta.allocate(self.module, home, device)]
        if shards is None:
            self.module.to(device)
        else:
            shards.settle()

    def gradient_of(self, name: str) -> torch.Tensor | None:
        """This rank's part, to look at."""
        rows = self.tables.rows.get(name)
        return rows.dense_gradient() if rows else self.parameters[name].grad

    def _here(self, paths: list[str]) -> list[str]:
        return [path for path in paths if self.stages is None or self.stages.has(path)]

    def _trial_arguments(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        batch = self._sample.batch
        if self._mesh.layout.context > 1:
            batch = context.split_batch(batch, self.plan.sequence_fields, self.teams["context"])
        return self.inputs.for_a_trial(batch, self._sample.positions, device, self.dtype)

    def _checked_stages(self) -> Stages | None:
        """Refuses a layout that the model cannot take."""
        module, plan, layout = self.module, self.plan, self._mesh.layout
        check_serves(module, plan, layout)
        experts.check_experts(module, layout.expert, plan.columns + plan.rows)
        if layout.context > 1:
            fields = plan.sequence_fields, self._settings.plan.sequence_fields or []
            context.check_serves(module, self._sample.batch, *fields, self.teams["context"])
        if layout.tensor > 1:
            self.plan = plan = trial.try_tensor_degree(
                module, plan, layout.tensor, self._trial_arguments
            )
        if layout.pipeline == 1:
            return None
        chains = trial.trace_chains(module, plan, self._trial_arguments)
        owners = Schedule.of(self._settings.pipeline, layout.pipeline).owners
        costs = costs_of(plan.chain, chains, self._blocks() if self._settings.recompute else [])
        cuts = self._settings.pipeline.cuts
        links = cut(plan.chain, costs, len(owners), cuts, plan.within_columns)
        return Stages(plan.chain, chains, links, owners, self._mesh.place["pipeline"])

    def _split(self, places: Places) -> dict[str, list[Segment]]:
        module, plan, mesh, teams = self.module, self.plan, self._mesh, self.teams
        if teams["tensor"].size > 1 and plan.sequence_parallel:
            sequence.split_sequences(module, plan, teams["tensor"], places)
        if self.stages:
            self.stages.keep_only_mine(module)
        context.split_attention(module, teams["context"], places)
        experts.share_tokens(module, teams["tensor"], places)
        if teams["expert"].size > 1:
            experts.split_experts(
                module, teams["expert"], functools.partial(mesh.distribute, "expert")
            )
        if teams["tensor"].size == 1:
            return {}
        here = {
            entry: self._here(getattr(plan, entry)) for entry in ("columns", "rows", "vocabulary")
        }
        plan = replace(
            plan, columns=here["columns"], rows=here["rows"], vocabulary=here["vocabulary"]
        )
        distribute = functools.partial(mesh.distribute, "tensor")
        return tensor.split_tensors(module, plan, teams["tensor"], places, distribute)

    def _shard(self, units: list[str]) -> Any:
        settings, mesh = self._settings, self._mesh
        if mesh.layout.shard == 1 and not settings.sharding.offload:
            return None
        from oarlock.parallel.shard import Shards

        spread = experts.mixtures(self.module) if mesh.layout.expert > 1 else {}
        paths = [f"{path}.experts".lstrip(".") for path in spread]
        return Shards(
            self.module, self._names, units, paths, mesh, settings.sharding, self.compute_dtype
        )

    def fill(self, to_be_loaded: Collection[str], in_tiles: bool) -> None:
        """Gives values to what was built on the meta device."""
        module, missing = self.module, []
        self.tables.fill(to_be_loaded)
        if any(name not in to_be_loaded for name in self._unfilled):
            tensors = {
                self._names[n]: t for n, t in (*module.named_parameters(), *module.named_buffers())
            }
            empty = {name: tensors[name] for name in self._unfilled}
            whole = self.stages.whole_for_a_moment() if self.stages else contextlib.nullcontext()
            adapted = (layer for layer in module.modules() if lora.adapter_of(layer))
            adapters = ((layer, name) for layer in adapted for name in (lora.DOWN, lora.UP))
            with whole, meta.hidden(adapters), self._without_tables():
                seed = self._settings.seed
                missing = resets.reset_parameters(module, self._names, empty, seed, in_tiles)
        if missing := [name for name in missing if name not in to_be_loaded]:
            raise InputError(
                f"meta_device: no reset_parameters method gives values to {listing(missing)}. "
                "Add one to the module that holds each, load them with init_from, "
                "or build with meta_device=false."
            )

    def refuse_thawing(self) -> None:
        if thawed := [name for name, parameter in self._frozen if parameter.requires_grad]:
            raise OarlockError(
                f"{listing(thawed)} was frozen at the start, and so is in no optimizer. To thaw "
                "it, give its group a schedule that starts at 0, or resume with another 'freeze'."
            )

    def close(self) -> None:
        self.gradients.close()
        self.scope.close()
