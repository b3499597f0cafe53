"""Builds the model, and lays it out on the mesh.

The order is fixed, because each transformation relies on those before it:

1. Construct the user's module, as one process would.
2. Attach LoRA's adapters, and freeze what is not trained.
3. Check that the model can take the layout, and trace it to cut it into pipeline stages.
4. Split its layers over the tensor, context and expert axes.
5. Wrap its blocks for activation recomputation and `torch.compile`.
6. Shard the embedding tables, and then the other parameters with FSDP.

`build_model` does the first two, and the constructor of `ParallelModel` does the rest.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.checkpoint.model_state import ModelState, canonical_names
from oarlock.cpu.memory import limit_kernel_caches
from oarlock.data.loader import MicroBatch
from oarlock.distributed.devices import COMPUTE_DTYPES, upcast_dtypes
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.engine.building import huggingface
from oarlock.engine.building.construct import (
    construct_model,
    move_attributes,
    move_from_accelerators,
    prepare_for_training,
    sync_initial_weights,
)
from oarlock.engine.building.flops import device_peak_flops
from oarlock.engine.building.inputs import ModelInputs
from oarlock.engine.building.lora import LoraOptions, apply_lora
from oarlock.engine.building.task_gradients import GradientSyncWithTask
from oarlock.engine.building.task_parameters import TaskParameters
from oarlock.errors import InputError, OarlockError, join_names
from oarlock.logits.layers import OutputLayers
from oarlock.nn import lora
from oarlock.nn.loss import LinearCrossEntropy
from oarlock.optim.groups import build_param_groups, find_updated_parameters
from oarlock.parallel import expert_parallel, meta, sharded_init, trial
from oarlock.parallel.batch_norm.sync import BatchNormSync
from oarlock.parallel.compile_and_recompute import BlockCompiler, Recomputation, wrap_blocks
from oarlock.parallel.gradients import GradientSync
from oarlock.parallel.pipeline.cuts import barred_starts, link_costs, partition_chain
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.parallel.pipeline.stages import PipelineStages
from oarlock.parallel.pipeline.tracing import ChainTrace, trace_model
from oarlock.parallel.plan import ResolvedPlan, resolve_plan
from oarlock.parallel.splitting.axes import SplitAxes
from oarlock.parallel.splitting.tokens import check_sequence_fields
from oarlock.parallel.splitting.trial import SplitPlan, SplitRequest, find_split
from oarlock.parallel.tables import EmbeddingTables, find_tables, match_table_settings
from oarlock.random.keys import RngScope
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.parallel.fsdp import ShardedDataParallel

_CPU = torch.device("cpu")


class ParameterSize(NamedTuple):
    """The number of elements of a parameter before any split, and whether it is trained."""

    numel: int
    is_trained: bool


def weights_dtype(settings: Settings) -> torch.dtype:
    """Returns the dtype of the master weights, which is fp32 under mixed precision too."""
    return torch.float64 if settings.precision == "fp64" else torch.float32


class ParallelModel:
    """The user's module laid out on the mesh, with the objects that keep its ranks in step.

    All ranks construct it together, and it changes the module in place.

    Args:
        module: The model as one process would have it, before any sharding or splitting.
        settings: The settings of the run, or those that were derived for a companion.
        mesh: The parallel layout, this rank's coordinates in it, and the process groups.
        sample: A small batch to try the model on. Only the tensor, pipeline and context axes
            need one.
        meta_copy: A copy of the whole model on the meta device, on which `MetricsLogger` counts
            FLOPs. A companion has one under a pipeline, for the trace of the main model.
        task: The task's own parameters, which are trained with the model's. A companion has none,
            and is not cut into pipeline stages.
        companions: The `meta_copy` of each companion, which the model's `forward` may call.

    Attributes:
        dtype: The dtype of the master weights.
        compute_dtype: The dtype for autocast, or None if the run uses none.
        plan: Which modules are blocks, which are split by columns or by rows, and so on.
        stages: The pipeline's stages, or None without a pipeline.
        split: The tensor and context axes, or None if the layout has neither.
        recomputation: Which blocks are recomputed.
        output_layers: The layers whose logits are computed only if a use needs them.
        compiler: What compiles the blocks, or None if they run eagerly.
        parameters: This rank's parameters, under the names that they have in the whole model, and
            then the task's.
        dense_parameters: `parameters` without the task's and those of `oarlock.nn.Table` layers.
        parameter_sizes: The size of every parameter of the whole model and of the task.
        expert_split: A line on what the expert axis has split, or None.
        updated: For each update, the names of the parameters and tables that it trains.
        parameter_groups: For each update, its parameter groups, of the whole model and the task.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: Settings,
        mesh: Mesh,
        sample: MicroBatch | None,
        meta_copy: nn.Module | None = None,
        task: TaskParameters | None = None,
        companions: Mapping[str, nn.Module] | None = None,
    ) -> None:
        self._companions = companions or {}
        self._is_pipelined = mesh.layout.pipeline > 1 and task is not None
        self._settings = settings
        self._mesh = mesh
        self._sample = sample
        self.module = module
        self.meta_copy = meta_copy
        self.device = mesh.device
        self.dtype = weights_dtype(settings)
        self.compute_dtype = COMPUTE_DTYPES.get(settings.precision)
        self._is_companion = task is None
        self._expert_group = mesh.group_info("expert")
        layout = mesh.layout

        # Check the layout. The tensor, pipeline and context axes try the model in a forked process,
        # which cannot use a GPU.
        is_tried = max(layout.tensor, layout.pipeline, layout.context) > 1
        needs_cpu = is_tried or settings.sharding.offload
        tensor_attributes = move_from_accelerators(module, _CPU if needs_cpu else mesh.device)
        with mesh.sync_errors():
            self.inputs = ModelInputs(module)
            self.plan = resolve_plan(module, settings.plan)
            self.inputs.trial_update = next(iter(settings.updates), None)
            in_task = task.all if task else None
            self.updated = find_updated_parameters(module, settings, in_task)
            with self._hide_tables():
                self.parameter_groups = build_param_groups(module, settings, self.updated, in_task)
            table_settings = match_table_settings(module, settings)
            given_chain = self.plan.chain
            trace = self._trace_model() if self._is_pipelined else None
            if trace is not None:
                self.plan = replace(self.plan, chain=trace.chain)
            expert_parallel.check_expert_parallel(module, layout.expert)
            split = None
            if layout.copies > 1:
                assert sample is not None
                split = self.find_split(sample, layout.tensor, layout.context)
            self.stages = None if trace is None else self._plan_stages(trace, given_chain)
        move_attributes(tensor_attributes, mesh.device)
        self.split = None if split is None else SplitAxes(module, self.plan, split, mesh)

        # Record what has to be known of the whole model, while it is still whole.
        self.state = ModelState(module, settings.init_from.path if settings.init_from else None)
        named_parameters = module.named_parameters(remove_duplicate=False)
        named_buffers = module.named_buffers(remove_duplicate=False)
        self._canonical_names = canonical_names([*named_parameters, *named_buffers])
        self.parameter_sizes = {
            name: ParameterSize(parameter.numel(), parameter.requires_grad)
            for name, parameter in module.named_parameters()
        }
        self.expert_split = expert_parallel.describe_split(module, layout.expert)
        if mesh.size > 1:
            sync_initial_weights(module, mesh)
        self.batch_norms = BatchNormSync(module, mesh, settings)
        blocks = self._blocks_to_wrap() if settings.compile or settings.recompute else []
        # This comes before other ranks' pipeline stages are removed from the module, so that each
        # stage derives the same random keys as the whole model would.
        self.scope = RngScope(module, blocks, mesh.device)

        # Split, wrap and shard.
        with mesh.sync_errors():
            self._apply_model_parallelism()
        upcast = upcast_dtypes(settings, mesh.device) if settings.compile else None
        self.compiler = None if upcast is None else BlockCompiler(upcast, layout.copies > 1)
        self.is_compiled_whole = settings.compile and blocks == [""]
        local_blocks = self._on_this_rank(blocks)
        count = len(local_blocks)
        is_fixed = settings.recompute in (True, "selective")
        self.recomputation = Recomputation(
            count, count * is_fixed, settings.recompute == "selective"
        )
        wrap_blocks(module, local_blocks, self.scope, self.compiler, self.recomputation)
        self.output_layers = self._find_output_layers(blocks)
        self._adapt_huggingface_models()
        self.tables = EmbeddingTables(module, table_settings, mesh, self.dtype)
        if self.stages:
            self.tables.check_each_on_one_stage(mesh)
        with self._hide_tables():
            fsdp = self._apply_fsdp()
            self._fsdp = fsdp
            self._move_to_device(fsdp)
        if fsdp is not None and settings.layout_independent:
            huggingface.hide_fsdp(module)

        # Index the parameters that this rank is left with.
        self.parameters = {
            self._canonical_names[name]: parameter for name, parameter in module.named_parameters()
        }
        if self.split is not None:
            self.split.attach(self.parameters, fsdp.weight_sources() if fsdp else {})
        self._frozen = [(name, p) for name, p in self.parameters.items() if not p.requires_grad]
        self._row_masks = self._make_row_masks(lora.trained_rows(module))
        self.state.record_initial_buffers()
        self.dense_parameters = {
            name: p for name, p in self.parameters.items() if name not in self.tables.rows
        }
        if task is None:
            self.gradients = GradientSync(self.dense_parameters, mesh, fsdp, self.tables)
        else:
            self._add_task_parameters(task)
            self.gradients = GradientSyncWithTask(
                self.dense_parameters, mesh, fsdp, self.tables, task
            )
        self.balancer = expert_parallel.ExpertLoadBalancer(module, mesh)

    def _add_task_parameters(self, task: TaskParameters) -> None:
        """Lists the task's parameters after the model's, with the same values on all ranks."""
        if self._mesh.size > 1:
            task.sync_initial_values(self._mesh)
        self.parameters |= task.saved
        self._frozen += [(name, p) for name, p in task.all.items() if not p.requires_grad]
        for name, parameter in task.saved.items():
            self.parameter_sizes[name] = ParameterSize(parameter.numel(), parameter.requires_grad)

    def init_weights(self, to_be_loaded: Collection[str], in_tiles: bool) -> None:
        """Gives initial values to the tensors that were constructed on the meta device.

        Args:
            to_be_loaded: The names of the tensors that the caller will load, which need no values.
            in_tiles: Whether to initialise large tensors in tiles, each with its own seed, so that
                a rank computes only its shard (see `parallel.tiled_init`).
        """
        self.tables.init_weights(to_be_loaded)
        self.init_dense_weights(to_be_loaded, in_tiles)

    def init_dense_weights(self, to_be_loaded: Collection[str], in_tiles: bool) -> None:
        """Does the work of `init_weights` for everything but the embedding tables."""
        if all(name in to_be_loaded for name in self._uninitialised):
            return
        module = self.module
        names = self._canonical_names
        named_tensors = [*module.named_parameters(), *module.named_buffers()]
        tensors = {names[name]: tensor for name, tensor in named_tensors}
        empty = {name: tensors[name] for name in self._uninitialised}
        all_stages = self.stages.with_all_stages() if self.stages else contextlib.nullcontext()
        adapted_layers = (layer for layer in module.modules() if lora.adapter_of(layer))
        adapters = ((layer, name) for layer in adapted_layers for name in (lora.DOWN, lora.UP))
        seed = self._settings.seed
        with all_stages, meta.hide_parameters(adapters), self._hide_tables():
            not_reset = sharded_init.reset_parameters(module, names, empty, seed, in_tiles)
        missing = [name for name in not_reset if name not in to_be_loaded]
        if missing:
            raise InputError(
                f"meta_device: no reset_parameters method gives values to {join_names(missing)}. "
                "Add one to the module that holds each, load them with init_from, "
                "or build with meta_device=false."
            )

    def compile_for_any_length(self) -> None:
        """Has the blocks compiled once for all lengths, or not at all if that cannot be done."""
        if self.compiler is None:
            return
        self.compiler.is_dynamic = True
        layout = self._mesh.layout
        if layout.context > 1 or (layout.tensor > 1 and self.plan.sequence_parallel):
            self.compiler.give_up(
                "blocks with split tokens would be compiled again for each length. To compile "
                "them, pad all batches to one length."
            )

    def zero_frozen_row_gradients(self) -> None:
        """Zeroes the summed gradients of the embedding rows that LoRA leaves frozen."""
        for name, mask in self._row_masks.items():
            gradient = self.parameters[name].grad
            if gradient is not None:
                compat.local_tensor(gradient).mul_(mask)

    def gradient_of(self, name: str) -> Tensor | None:
        """Returns this rank's part of a parameter's gradient, as a dense tensor for inspection."""
        table_shard = self.tables.rows.get(name)
        return table_shard.dense_gradient() if table_shard else self.parameters[name].grad

    def inner_blocks(self) -> list[nn.Module]:
        """Returns this rank's blocks, or nothing if the whole model is the only block."""
        paths = self._on_this_rank(self._blocks_to_wrap())
        return [self.module.get_submodule(path) for path in paths if path]

    @contextlib.contextmanager
    def freezing(self, names: Collection[str]) -> Iterator[None]:
        """Freezes these parameters within a block, so that no gradient is computed for them."""
        own = (name for name in names if name in self.parameters and name not in self.tables.rows)
        frozen = [name for name in own if self.parameters[name].requires_grad]
        self._set_requires_grad(frozen, False)
        try:
            yield
        finally:
            self._set_requires_grad(frozen, True)

    def _set_requires_grad(self, names: list[str], requires_grad: bool) -> None:
        for name in names:
            self.parameters[name].requires_grad_(requires_grad)
        if names and self._fsdp is not None:
            self._fsdp.set_requires_grad(set(names), requires_grad)

    def check_still_frozen(self) -> None:
        """Raises an error if the user's code has unfrozen a parameter since the start."""
        thawed = [name for name, parameter in self._frozen if parameter.requires_grad]
        if thawed:
            raise OarlockError(
                f"{join_names(thawed)} was frozen at the start, and so is in no optimizer. To thaw "
                "it at a step, leave it trainable, and give it a parameter group with 'thaw: STEP'."
            )

    def close(self) -> None:
        """Removes the hooks that synchronise gradients and key random draws."""
        self.gradients.close()
        if self.split is not None:
            self.split.close()
        self.output_layers.close()
        self.scope.close()

    def _plan_stages(self, trace: ChainTrace, given_chain: list[str]) -> PipelineStages:
        """Decides where the pipeline is cut. No stage is removed from the module yet."""
        settings = self._settings
        mesh = self._mesh
        owners = PipelineSchedule.from_settings(settings.pipeline, mesh.layout.pipeline).owners
        costs = link_costs(trace, self._blocks_to_wrap() if settings.recompute is True else [])
        barred = barred_starts(trace, given_chain, settings.layout_independent)
        spans = partition_chain(trace.chain, costs, len(owners), settings.pipeline.cuts, barred)
        rank = mesh.coordinates["pipeline"]
        return PipelineStages(self.module, trace, spans, owners, rank, mesh.device)

    # The trial runs are methods so that the planner's subclass can cache their results.

    def find_split(self, sample: MicroBatch, tensor: int, context: int) -> SplitPlan:
        """Returns what tensor and context axes of these degrees would split."""
        module = self.module
        if context > 1 and not self._is_companion:
            check_sequence_fields(sample.batch, self._settings.plan.sequence_fields or [])
        # Some layers split their weights themselves, and TorchScript would not see a stand-in.
        own = {table.weight for table in find_tables(module).values()}
        for layer in expert_parallel.find_moe_layers(module).values():
            own.update(layer.experts.parameters())
        for scripted in filter(lambda m: isinstance(m, torch.jit.ScriptModule), module.modules()):
            own.update(scripted.parameters())
        if self._mesh.layout.expert > 1:
            own |= expert_parallel.find_expert_weights(module)
        left_whole = {name for name, parameter in module.named_parameters() if parameter in own}
        samples = len(sample.positions)
        request = SplitRequest(self.plan, tensor, context, samples, left_whole, self._is_companion)
        return find_split(module, request, self._trial_arguments(sample))

    def _trace_model(self) -> ChainTrace:
        assert self._sample is not None
        arguments = self._trial_arguments(self._sample)
        return trace_model(self.module, self.plan, arguments, self._companions)

    def _trial_arguments(self, sample: MicroBatch) -> trial.ArgumentsFactory:
        """Returns a function that gives the arguments for a trial call of `forward` on a device."""
        return functools.partial(
            self.inputs.trial_arguments, sample.batch, sample.positions, dtype=self.dtype
        )

    def _effective_plan(self) -> ResolvedPlan:
        """Returns the plan. Under a pipeline, it omits blocks and FSDP units outside the chain."""
        return self.plan.restricted_to_chain() if self._is_pipelined else self.plan

    def _blocks_to_wrap(self) -> list[str]:
        """Returns the paths of the modules that are each compiled and recomputed as a unit."""
        blocks = self._effective_plan().blocks
        if blocks:
            return blocks
        if self._is_pipelined:
            return list(dict.fromkeys(self.plan.chain))
        return [""]  # The whole model.

    def _on_this_rank(self, paths: list[str]) -> list[str]:
        """Returns the paths without those that belong to other ranks' pipeline stages."""
        return [path for path in paths if self.stages is None or self.stages.is_local(path)]

    def _hide_tables(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which `module.parameters()` leaves out the embedding tables."""
        tables = find_tables(self.module).values()
        return meta.hide_parameters((table, "weight") for table in tables)

    def _apply_model_parallelism(self) -> None:
        """Applies the pipeline, expert, tensor and context axes to the module."""
        if self.stages:
            self.stages.remove_other_stages()
        if self._expert_group.size > 1:
            make_dtensor = functools.partial(self._mesh.make_dtensor, "expert")
            expert_parallel.apply_expert_parallel(self.module, self._expert_group, make_dtensor)
        if self.split is not None:
            self.split.apply()

    def _find_output_layers(self, wrapped: list[str]) -> OutputLayers:
        """Returns the layers whose logits are put off. `wrapped` is compiled or recomputed."""
        plan = self._effective_plan()
        paths = {*wrapped, *plan.blocks, *filter(None, plan.units)}
        if self._is_companion:
            paths = {""}
        blocks = map(self.module.get_submodule, self._on_this_rank(list(paths)))
        return OutputLayers(self.module, list(blocks), (nn.Linear, LinearCrossEntropy))

    def _adapt_huggingface_models(self) -> None:
        """Turns off the features of `transformers` models that would go wrong in this run."""
        settings = self._settings
        layout = self._mesh.layout
        if settings.recompute:
            huggingface.disable_caches_in_training(self.module)
        if layout.ranks > layout.replicate or layout.expert > 1 or settings.sharding.offload:
            huggingface.disable_save_pretrained(self.module, "is split between ranks")
        elif settings.lora is not None:
            huggingface.disable_save_pretrained(self.module, "has Oarlock's adapters")

    def _apply_fsdp(self) -> "ShardedDataParallel | None":
        """Shards the parameters with FSDP, if the run shards or offloads them."""
        config = self._settings.sharding
        mesh = self._mesh
        if mesh.layout.shard == 1 and not config.offload:
            return None
        from oarlock.parallel.fsdp import ShardedDataParallel

        units = self._on_this_rank(self._effective_plan().units)
        experts = expert_parallel.find_expert_stacks(self.module) if mesh.layout.expert > 1 else {}
        return ShardedDataParallel(
            self.module,
            self._canonical_names,
            units,
            list(experts),
            mesh,
            config,
            self.compute_dtype,
            compares_writes=self._settings.layout_independent,
            is_pipelined=self._is_pipelined,
        )

    def _move_to_device(self, fsdp: "ShardedDataParallel | None") -> None:
        """Allocates the tensors that are on the meta device, and moves the others to the device."""
        device = self._mesh.device
        parameter_device = _CPU if self._settings.sharding.offload else device
        allocated = meta.allocate(self.module, parameter_device, device)
        self._uninitialised = [self._canonical_names[name] for name in allocated]
        if fsdp is None:
            self.module.to(device)
        else:
            fsdp.lazy_init()

    def _make_row_masks(self, trained_rows: Mapping[str, list[int]]) -> dict[str, Tensor]:
        """Returns a mask for each weight of which LoRA trains only some rows.

        A mask covers the rows of this rank's shard, with 1 for a trained row and 0 for a frozen
        one.
        """
        masks = {}
        for name in trained_rows.keys() & self.parameters.keys():
            shard = local_shard(self.parameters[name])
            mask = torch.zeros(shard.shape[0], *[1] * (len(shard.shape) - 1), device="cpu")
            mask[trained_rows[name]] = 1
            first_row = shard.pieces[0].offsets[0] if shard.pieces else 0
            masks[name] = mask[first_row : first_row + len(shard.local)].to(shard.local)
        return masks


# Takes the arguments of `ParallelModel`. The planner passes one that makes a subclass.
ModelFactory = Callable[..., ParallelModel]


def build_model(
    settings: Settings,
    mesh: Mesh,
    facts: Mapping[str, Any],
    sample: MicroBatch | None,
    prepare: Callable[[nn.Module], LoraOptions],
    find_task_parameters: Callable[[nn.Module], TaskParameters],
    companions: Mapping[str, ParallelModel],
    model_factory: ModelFactory = ParallelModel,
) -> ParallelModel:
    """Constructs the model that is to be trained, and lays it out on the mesh.

    Args:
        settings: The settings of the run.
        mesh: The parallel layout and its process groups. All ranks call this together.
        facts: What the training dataset publishes, for `${facts.name}` in the model's arguments.
        sample: A small batch to try the model on, as `Datasets.sample_batch` gives.
        prepare: A function that is called with the module right after its construction. It may
            change the module, and returns the options for `apply_lora`.
        find_task_parameters: Returns the parameters that the task has outside the module.
        companions: The run's companions.
        model_factory: Makes the `ParallelModel`.
    """
    with mesh.sync_errors():
        module = construct_model(settings, facts)
        apply_lora(module, settings, prepare(module))
        task = find_task_parameters(module)
        task.move_to(mesh.device, weights_dtype(settings))
        prepare_for_training(module, settings, task.all)
        if mesh.device.type == "cpu" and settings.data.collate is not None:
            limit_kernel_caches(module)
        expert_parallel.require_experts(module, mesh.layout.expert)
    meta_copy = None
    if mesh.is_main and device_peak_flops(settings, mesh.device):
        meta_copy = trial.try_meta_copy(module)
    copies = {n: other.meta_copy for n, other in companions.items() if other.meta_copy is not None}
    return model_factory(module, settings, mesh, sample, meta_copy, task, copies)
