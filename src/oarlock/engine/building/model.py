"""Builds the model in one fixed order: construct, adapt, cut, split, recompute, compile, shard."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from oarlock import compat
from oarlock.checkpoint.model_state import ModelState, canonical_names
from oarlock.distributed.devices import COMPUTE_DTYPES, upcast_dtypes
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import RowSegment, local_shard, set_row_order
from oarlock.engine.building import huggingface
from oarlock.engine.building.construct import (
    agree_on_weights,
    construct_model,
    move_attributes,
    move_from_accelerators,
    start_training,
)
from oarlock.engine.building.flops import device_peak_flops
from oarlock.engine.building.inputs import ModelInputs
from oarlock.engine.building.lora import adapt
from oarlock.errors import InputError, OarlockError, join_names
from oarlock.nn import lora
from oarlock.optim.groups import build_param_groups
from oarlock.parallel import (
    context_parallel,
    expert_parallel,
    meta,
    sequence_parallel,
    sharded_init,
    tensor_parallel,
    trial,
)
from oarlock.parallel.batch_norm import BatchNormSync
from oarlock.parallel.compile_and_recompute import BlockCompiler, wrap_blocks
from oarlock.parallel.gradients import GradientSync
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.parallel.pipeline.stages import PipelineStages, link_costs, partition_chain
from oarlock.parallel.plan import ResolvedPlan, check_plan_covers_layout, resolve_plan
from oarlock.parallel.tables import EmbeddingTables, find_tables, match_table_settings
from oarlock.random.activation_sharding import ActivationSharding
from oarlock.random.dropout import KeyedDropout
from oarlock.random.keys import RngScope
from oarlock.settings import Settings

_HOST = torch.device("cpu")


def weights_dtype(settings: Settings) -> torch.dtype:
    return torch.float64 if settings.precision == "fp64" else torch.float32


def build_model(
    settings: Settings,
    mesh: Mesh,
    facts: Mapping[str, Any],
    sample: Any,
    prepare: Callable[[nn.Module], Mapping[str, Any]],
) -> "ParallelModel":
    """`prepare` may change the plain model, and returns what `adapt` has to know."""
    with mesh.sync_errors():
        module = construct_model(settings, facts)
        adapt(module, settings, prepare(module))
        start_training(module, settings)
        expert_parallel.require_experts(module, mesh.layout.expert)
    is_counted = mesh.is_main and device_peak_flops(settings, mesh.device)
    return ParallelModel(
        module, settings, mesh, sample, trial.try_meta_copy(module) if is_counted else None
    )


class ParallelModel:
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
        self._settings = settings
        self._mesh = mesh
        self._sample = sample
        layout = mesh.layout
        self.module = module
        self.device = mesh.device
        self.dtype = weights_dtype(settings)
        self.compute_dtype = COMPUTE_DTYPES.get(settings.precision)
        self.axis_groups = {axis: mesh.group_info(axis) for axis in ("tensor", "context", "expert")}
        self.meta_copy = twin
        """The whole model without memory, on which the journal counts operations."""
        # The tensor and pipeline axes try the model in a fork, which cannot use a GPU.
        needs_host = layout.tensor > 1 or layout.pipeline > 1 or settings.sharding.offload
        attributes = move_from_accelerators(module, _HOST if needs_host else mesh.device)
        with mesh.sync_errors():
            self.inputs = ModelInputs(module)
            self.plan = resolve_plan(module, settings.plan)
            with self._without_tables():
                self.parameter_groups = build_param_groups(module, settings)
            tables = match_table_settings(module, settings)
            self.stages = self._checked_stages()
        move_attributes(attributes, mesh.device)
        self.state = ModelState(module, settings.init_from.path if settings.init_from else None)
        tensors = module.named_parameters, module.named_buffers
        self._names = canonical_names(
            pair for named in tensors for pair in named(remove_duplicate=False)
        )
        self.parameter_sizes = {
            name: (p.numel(), p.requires_grad) for name, p in module.named_parameters()
        }
        if mesh.size > 1:
            agree_on_weights(module, mesh)
        self.batch_norms = BatchNormSync(module, mesh, settings.sync_batch_norm)

        wrapped = self._blocks() if settings.compile or settings.recompute else []
        places = ActivationSharding(
            *((mesh.coordinates[a], getattr(layout, a)) for a in ("tensor", "context"))
        )
        # Before the cut, so that every stage keys its draws as the whole model would.
        self.scope = RngScope(module, wrapped, mesh.device, places)
        self.dropout = KeyedDropout(module, self.scope)
        with mesh.sync_errors():
            orders = self._split(places)
        compiler = BlockCompiler(upcast_dtypes(settings, mesh.device)) if settings.compile else None
        wrap_blocks(module, self._here(wrapped), self.scope, compiler, settings.recompute)
        if settings.recompute:
            huggingface.train_without_caches(module)
        if layout.ranks > layout.replicate or settings.sharding.offload:
            huggingface.refuse_saving(module, "is split between ranks")
        elif settings.lora is not None:
            huggingface.refuse_saving(module, "has Oarlock's adapters")
        self.tables = EmbeddingTables(module, tables, mesh, self.dtype)
        with self._without_tables():
            shards = self._shard(self._here(self._usable_plan().units))
            self._allocate(shards)
        self.parameters = {self._names[name]: p for name, p in module.named_parameters()}
        """This rank's, under the names that they have in the whole model."""
        for name, segments in orders.items():
            if self._names[name] in self.parameters:
                set_row_order(self.parameters[self._names[name]], segments)
        self._frozen = [(n, p) for n, p in self.parameters.items() if not p.requires_grad]
        self._row_masks = dict(self._masks_of(lora.trained_rows(module)))
        self.state.record_initial_buffers()
        self.dense_parameters = {
            n: p for n, p in self.parameters.items() if n not in self.tables.rows
        }
        self.gradients = GradientSync(self.dense_parameters, mesh, shards, self.tables)
        self.balancer = expert_parallel.ExpertLoadBalancer(module, mesh)

    def _masks_of(self, rows: Mapping[str, list[int]]) -> Iterator[tuple[str, torch.Tensor]]:
        for name in rows.keys() & self.parameters.keys():
            part = local_shard(self.parameters[name])
            whole = torch.zeros(part.shape[0], *[1] * (len(part.shape) - 1), device="cpu")
            whole[rows[name]] = 1
            first = part.pieces[0].offsets[0] if part.pieces else 0
            yield name, whole[first : first + len(part.local)].to(part.local)

    def zero_frozen_row_gradients(self) -> None:
        """Zeroes the summed gradients of the embedding rows that LoRA leaves frozen."""
        for name, mask in self._row_masks.items():
            if (gradient := self.parameters[name].grad) is not None:
                compat.local_tensor(gradient).mul_(mask)

    def _usable_plan(self) -> ResolvedPlan:
        return self.plan.restricted_to_chain() if self._mesh.layout.pipeline > 1 else self.plan

    def _blocks(self) -> list[str]:
        """What is compiled and recomputed at a time."""
        links = list(dict.fromkeys(self.plan.chain)) if self._mesh.layout.pipeline > 1 else [""]
        return self._usable_plan().blocks or links

    def _without_tables(self) -> contextlib.AbstractContextManager[None]:
        return meta.hide_parameters(
            (table, "weight") for table in find_tables(self.module).values()
        )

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
        return [path for path in paths if self.stages is None or self.stages.is_local(path)]

    def _trial_arguments(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        batch = self._sample.batch
        if self._mesh.layout.context > 1:
            batch = context_parallel.split_batch(
                batch, self.plan.sequence_fields, self.axis_groups["context"]
            )
        return self.inputs.trial_arguments(batch, self._sample.positions, device, self.dtype)

    def _checked_stages(self) -> PipelineStages | None:
        """Refuses a layout that the model cannot take."""
        module = self.module
        plan = self.plan
        layout = self._mesh.layout
        check_plan_covers_layout(module, plan, layout)
        expert_parallel.check_expert_parallel(module, layout.expert, plan.columns + plan.rows)
        if layout.context > 1:
            fields = plan.sequence_fields, self._settings.plan.sequence_fields or []
            context_parallel.check_context_parallel(
                module, self._sample.batch, *fields, self.axis_groups["context"]
            )
        if layout.tensor > 1:
            self.plan = plan = trial.try_tensor_degree(
                module, plan, layout.tensor, self._trial_arguments
            )
        if layout.pipeline == 1:
            return None
        chains = trial.trace_chains(module, plan, self._trial_arguments)
        owners = PipelineSchedule.from_settings(self._settings.pipeline, layout.pipeline).owners
        costs = link_costs(plan.chain, chains, self._blocks() if self._settings.recompute else [])
        cuts = self._settings.pipeline.cuts
        links = partition_chain(plan.chain, costs, len(owners), cuts, plan.within_columns)
        return PipelineStages(plan.chain, chains, links, owners, self._mesh.coordinates["pipeline"])

    def _split(self, places: ActivationSharding) -> dict[str, list[RowSegment]]:
        module = self.module
        plan = self.plan
        mesh = self._mesh
        teams = self.axis_groups
        if teams["tensor"].size > 1 and plan.sequence_parallel:
            sequence_parallel.apply_sequence_parallel(module, plan, teams["tensor"], places)
        if self.stages:
            self.stages.remove_other_stages(module)
        context_parallel.apply_context_parallel(module, teams["context"], places)
        expert_parallel.set_tensor_group(module, teams["tensor"], places)
        if teams["expert"].size > 1:
            expert_parallel.apply_expert_parallel(
                module, teams["expert"], functools.partial(mesh.make_dtensor, "expert")
            )
        if teams["tensor"].size == 1:
            return {}
        here = {
            entry: self._here(getattr(plan, entry)) for entry in ("columns", "rows", "vocabulary")
        }
        plan = replace(
            plan, columns=here["columns"], rows=here["rows"], vocabulary=here["vocabulary"]
        )
        distribute = functools.partial(mesh.make_dtensor, "tensor")
        return tensor_parallel.apply_tensor_parallel(
            module, plan, teams["tensor"], places, distribute
        )

    def _shard(self, units: list[str]) -> Any:
        settings = self._settings
        mesh = self._mesh
        if mesh.layout.shard == 1 and not settings.sharding.offload:
            return None
        from oarlock.parallel.fsdp import ShardedDataParallel

        spread = expert_parallel.find_moe_layers(self.module) if mesh.layout.expert > 1 else {}
        paths = [f"{path}.experts".lstrip(".") for path in spread]
        return ShardedDataParallel(
            self.module, self._names, units, paths, mesh, settings.sharding, self.compute_dtype
        )

    def init_weights(self, to_be_loaded: Collection[str], in_tiles: bool) -> None:
        """Gives values to what was built on the meta device."""
        module = self.module
        missing = []
        self.tables.fill(to_be_loaded)
        if any(name not in to_be_loaded for name in self._unfilled):
            tensors = {
                self._names[n]: t for n, t in (*module.named_parameters(), *module.named_buffers())
            }
            empty = {name: tensors[name] for name in self._unfilled}
            whole = self.stages.with_all_stages() if self.stages else contextlib.nullcontext()
            adapted = (layer for layer in module.modules() if lora.adapter_of(layer))
            adapters = ((layer, name) for layer in adapted for name in (lora.DOWN, lora.UP))
            with whole, meta.hide_parameters(adapters), self._without_tables():
                seed = self._settings.seed
                missing = sharded_init.reset_parameters(module, self._names, empty, seed, in_tiles)
        if missing := [name for name in missing if name not in to_be_loaded]:
            raise InputError(
                f"meta_device: no reset_parameters method gives values to {join_names(missing)}. "
                "Add one to the module that holds each, load them with init_from, "
                "or build with meta_device=false."
            )

    def check_still_frozen(self) -> None:
        if thawed := [name for name, parameter in self._frozen if parameter.requires_grad]:
            raise OarlockError(
                f"{join_names(thawed)} was frozen at the start, and so is in no optimizer. To thaw "
                "it, give its group a schedule that starts at 0, or resume with another 'freeze'."
            )

    def close(self) -> None:
        self.gradients.close()
        self.scope.close()
