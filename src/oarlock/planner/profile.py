"""Measures what one pass of the unsplit model costs, for each link of its chain.

A *link* is a module at whose first call a pipeline can be cut. The cost model scales
these costs to any layout. The costs of a link are a `Counter`, which has these keys:

| Key | What it counts |
|---|---|
| `cost_key("forward", ...)`, `cost_key("backward", ...)` | FLOPs for each sample |
| `cost_key("forward calls", ...)`, `cost_key("backward calls", ...)` | Operators |
| `cost_key("activations", ...)` | Bytes saved for the backward pass, for each sample |
| `cost_key("weight copies", ...)` | Bytes saved that are made from weights, as by autocast |
| `cost_key("costly results", ...)` | Bytes that selective recomputation keeps |
| `"block inputs"` | Bytes of the blocks' inputs, which are all that a recomputed block saves |
| `"tensor traffic"` | Bytes that the tensor axis would gather or reduce |
| `"keys and values"` | Bytes that the context axis would gather |
| `"dispatched tokens"` | Bytes that the expert axis would send to experts |
| `"table rows"` | Bytes that are looked up in tables |
| `"output"` | Bytes that a pipeline would send on, if it were cut after this link |

The last six rows are also in bytes for each sample. Each of them but `"output"` has a second key,
such as `"tensor traffic calls"`, which counts the module calls that those bytes came from.
"""

import bisect
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import tracing
from oarlock.nn import Attention, MixtureOfExperts, Table
from oarlock.parallel.expert_parallel import find_expert_weights
from oarlock.parallel.library_experts import is_library_experts, routed_arguments
from oarlock.parallel.pipeline.links import find_links
from oarlock.parallel.splitting.weight_plan import WeightPlan
from oarlock.patching import patch
from oarlock.planner.dry_run_trainer import DryRunTrainer
from oarlock.shape_only.memory import MemoryUsage, ModelLocation
from oarlock.shape_only.mode import ShapeOnlyMode


def cost_key(quantity: str, in_block: bool, is_split: bool) -> str:
    """Returns a key of a link's costs, such as "forward inside split".

    A quantity is counted under four keys, because layouts scale the four amounts differently.
    `in_block` selects what arises within the modules of `plan.blocks`, which may be recomputed.
    `is_split` selects what tensor parallelism would divide among its ranks.
    """
    return f"{quantity} {'inside' if in_block else 'outside'} {'split' if is_split else 'whole'}"


class WeightInfo(NamedTuple):
    """What the cost model has to know about one parameter."""

    nbytes: int
    is_trained: bool
    split_by: Literal["tensor", "expert", "none"]
    """The axis of the mesh that would split it, apart from sharding."""
    links: frozenset[int]
    """The links that hold it. It is empty for a weight outside the chain, which all stages have."""
    unit: str
    """The path of the module that FSDP gathers it with, or "" for the root."""


@dataclass
class OtherMemory:
    """The bytes that stay on a device besides the model's dense parameters and their state."""

    replicated: int = 0
    """Buffers, and replicated tables with their optimizer state. Every rank has a full copy."""
    sharded_tables: int = 0
    """Sharded tables, with their optimizer state."""
    table_state: int = 0
    """The tables' optimizer state. It is already included in `replicated` and `sharded_tables`."""
    companions: int = 0


@dataclass
class ModelProfile:
    """The costs of one pass of the unsplit model."""

    links: list[Counter[str]]
    """The costs of each link, by the keys that the module's docstring lists."""
    weights: list[WeightInfo]
    largest_block: Counter[str]
    """The bytes that the most memory-hungry block saves for its backward pass: its activations for
    each sample, and its copies of weights, such as autocast's casts. `cost_key` gives the keys."""
    working_bytes: float
    """The pass's peak of activations, less those saved for the backward pass, for each sample."""
    state_ratio: float
    """The bytes of optimizer state and of the EMA, for each byte of trained weights."""
    other_memory: OtherMemory


class ModelProfiler:
    """Attributes each operator and each saved tensor of a dry run to a place in the model.

    Take one step of one pass within `record`, and then call `summarise`. `split` has the weights
    that the tensor axis would split.

    Attributes:
        chain: The links that the pass has called, in order.
    """

    def __init__(
        self, trainer: DryRunTrainer, mode: ShapeOnlyMode, split: WeightPlan, has_host: bool
    ) -> None:
        self._trainer = trainer
        self._mode = mode
        self._has_host = has_host
        self._tracker = trainer.tracker
        self._model = trainer.model.module
        self._split = split
        self._plan = replace(trainer.model.plan, **_layers_by_role(self._model, split))
        self._is_in_own_attention = False
        self._samples = trainer.data.batch_split.size
        self.chain: list[str] = []
        self._link_paths = set(self._plan.chain or find_links(self._model, self._plan))
        self._links: list[Any] = [Counter()]
        # Each location that the forward pass has visited, and the sequence number of the first
        # autograd node that it made there. In the backward pass, the running node's number then
        # tells which location the work belongs to.
        self._locations = [ModelLocation()]
        self._first_nodes = [0]
        # Two indices into the tracker's history: when a hooked module was last entered, and when
        # the backward pass began.
        self._last_module_entry = 0
        self._backward_start: int | None = None
        # The indices at which the results of the blocks' products were allocated.
        self._costly_results: list[int] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Hooks the modules that the plan names, and counts the operators that run."""
        plan = self._plan
        planned = {*self._link_paths, *plan.blocks, *plan.columns, *plan.rows, *plan.vocabulary}
        with contextlib.ExitStack() as undo:
            for path, module in self._model.named_modules():
                is_own_layer = isinstance(module, Attention | MixtureOfExperts | Table)
                if path in planned or is_own_layer or is_library_experts(module):
                    before = functools.partial(self._before_module, path)
                    after = functools.partial(self._after_module, path)
                    undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    undo.enter_context(module.register_forward_hook(after))
            attend = functools.partial(self._attend, F.scaled_dot_product_attention)
            functools.update_wrapper(attend, F.scaled_dot_product_attention)
            undo.enter_context(patch(F, scaled_dot_product_attention=attend))
            undo.callback(setattr, self._mode, "on_operator", self._mode.on_operator)
            self._mode.on_operator = self._count_operator
            self._tracker.location = self._location
            yield

    def summarise(self, memory: MemoryUsage) -> ModelProfile:
        """Returns the profile. `memory` is what the recorded step took."""
        blocks: dict[str, Counter[str]] = {}
        saved_bytes = 0
        # What is alive when the backward pass starts is what the forward pass has saved.
        for allocation, size in self._tracker.live_at(self._backward_start or 0).items():
            location = allocation.location
            if location is None or allocation.kind != "activations":
                continue
            saved_bytes += size
            if allocation.is_from_weights:
                cost = {_key_at(location, "weight copies"): float(size)}
            else:
                cost = {_key_at(location, "activations"): size / self._samples}
            self._links[location.link].update(cost)
            if location.block is not None:
                blocks.setdefault(location.block, Counter()).update(cost)
        for allocation, size in (self._tracker.changes[index] for index in self._costly_results):
            if allocation.location is not None and size > 0:
                key = _key_at(allocation.location, "costly results")
                self._links[allocation.location.link][key] += size / self._samples
        weights = list(self._describe_weights())
        other_memory = self._measure_other_memory()
        trained_bytes = sum(weight.nbytes for weight in weights if weight.is_trained)
        return ModelProfile(
            self._links,
            weights,
            largest_block=max(blocks.values(), key=Counter.total, default=Counter()),
            working_bytes=max(0, memory.activations - saved_bytes) / self._samples,
            state_ratio=(memory.optimizer - other_memory.table_state) / max(1, trained_bytes),
            other_memory=other_memory,
        )

    @property
    def _location(self) -> ModelLocation:
        """Where the forward pass is."""
        return self._locations[-1]

    def _move_to(self, location: ModelLocation) -> None:
        if not compat.is_in_backward():  # A module may be recomputed there.
            self._locations.append(location)
            self._first_nodes.append(tracing.next_sequence_number())
            self._tracker.location = location

    def _count_operator(self, flops: float) -> None:
        node = tracing.running_sequence_number()
        if node is not None:
            direction = "backward"
            self._backward_start = self._backward_start or self._tracker.now()
            # `AccumulateGrad` nodes have the highest sequence number of all, so their work is
            # attributed to the last location.
            location = self._locations[bisect.bisect_right(self._first_nodes, node) - 1]
        elif self._backward_start:
            return  # This is the optimizer's update.
        else:
            direction = "forward"
            location = self._location
            if flops and location.block is not None:
                self._costly_results.append(self._tracker.now())
        costs = self._links[location.link]
        costs[_key_at(location, direction)] += flops / self._samples
        costs[_key_at(location._replace(is_split=False), f"{direction} calls")] += 1

    def _count_bytes(self, key: str, size: float) -> None:
        costs = self._links[self._location.link]
        costs[key] += size / self._samples
        costs[f"{key} calls"] += 1

    def _before_module(
        self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        plan = self._plan
        self._last_module_entry = self._tracker.now()
        if path in self._link_paths and path not in self.chain:
            if self.chain:
                self._links.append(Counter())
            self._move_to(self._location._replace(link=len(self.chain)))
            self.chain.append(path)
        if path in plan.blocks:
            self._move_to(self._location._replace(block=path))
            self._count_bytes("block inputs", _float_bytes((args, kwargs)))
        if path in (*plan.columns, *plan.rows, *plan.vocabulary):
            self._move_to(self._location._replace(is_split=True))
        if isinstance(module, MixtureOfExperts):
            self._move_to(self._location._replace(is_split=True))
            self._count_bytes("dispatched tokens", _float_bytes((args, kwargs)) * module.top_k)
        if is_library_experts(module):
            tokens, chosen, _ = routed_arguments(module, args, kwargs)
            self._count_bytes("dispatched tokens", tokens.nbytes * chosen.shape[1])
        if isinstance(module, Attention):
            self._count_bytes("keys and values", _float_bytes([*args, *kwargs.values()][1:3]))
            self._is_in_own_attention = True

    def _attend(self, attend: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not self._is_in_own_attention and not compat.is_in_backward():
            self._count_bytes("keys and values", _float_bytes([*args, *kwargs.values()][1:3]))
        return attend(*args, **kwargs)

    def _after_module(self, path: str, module: nn.Module, _args: object, output: Any) -> None:
        plan = self._plan
        self._is_in_own_attention &= not isinstance(module, Attention)
        is_embedding = path in plan.vocabulary and isinstance(module, nn.Embedding)
        is_reduced = is_embedding or path in plan.rows
        # The logits of an output layer stay split through the loss.
        if is_embedding or (path in (*plan.columns, *plan.vocabulary) and not is_reduced):
            self._mark_unsplit_tensors(output, is_output_whole=is_embedding)
        if is_reduced or isinstance(module, MixtureOfExperts):
            self._move_to(self._location._replace(is_split=False))
            # An all-reduce sends twice as much as an all-gather.
            self._count_bytes("tensor traffic", _float_bytes(output) * (2 if is_reduced else 1))
        if isinstance(module, Table):
            self._count_bytes("table rows", _float_bytes(output))
        if path in plan.blocks:
            self._move_to(self._location._replace(block=None))
        if path in self.chain:
            self._links[self.chain.index(path)]["output"] = _float_bytes(output) // self._samples

    def _mark_unsplit_tensors(self, output: Any, is_output_whole: bool) -> None:
        """Marks which new tensors of the layer that just ran every tensor rank would have in full.

        For an embedding (`is_output_whole`), that is only its output. For a column-parallel
        layer, it is every tensor except its output, such as autocast's copy of its input.
        """
        if not isinstance(output, Tensor):
            return
        output_allocation = self._mode.allocation_of(output)
        for allocation, _ in self._tracker.changes[self._last_module_entry :]:
            is_whole = (allocation is output_allocation) == is_output_whole
            if is_whole and allocation.location and not allocation.is_from_weights:
                allocation.location = allocation.location._replace(is_split=False)

    def _describe_weights(self) -> Iterator[WeightInfo]:
        names_of: dict[Tensor, list[str]] = {}  # A tied weight has several.
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            names_of.setdefault(parameter, []).append(name)
        experts = find_expert_weights(self._model)
        for parameter in self._trainer.model.dense_parameters.values():
            names = names_of[parameter]
            links = frozenset(
                index
                for index, link in enumerate(self.chain)
                if any(name.startswith(f"{link}.") for name in names)
            )
            units = {self._unit_of(name) for name in names}
            unit = units.pop() if len(units) == 1 else ""
            split_by: Literal["tensor", "expert", "none"] = "none"
            if parameter in experts:
                split_by = "expert"
            elif names[0] in self._split:
                split_by = "tensor"
            yield WeightInfo(parameter.nbytes, parameter.requires_grad, split_by, links, unit)

    def _unit_of(self, name: str) -> str:
        """Returns the path of the FSDP unit that holds a parameter, or "" for the root."""
        return next((unit for unit in self._plan.units if name.startswith(f"{unit}.")), "")

    def _measure_other_memory(self) -> OtherMemory:
        trainer = self._trainer
        tables = trainer.model.tables
        companions = trainer.companions.models.values()
        memory = OtherMemory()
        for name, shard in tables.rows.items():
            config = tables.entries[name]
            if config.on_host and self._has_host:
                continue
            own = (each.tables[name] for each in trainer.optimizers.values() if name in each.tables)
            states = [state for table in own for state in table.state_dict()["tensors"].values()]
            state_bytes = sum(state.local.nbytes for state in states)
            memory.table_state += state_bytes
            if config.replicate:
                memory.replicated += shard.local.nbytes + state_bytes
            else:
                memory.sharded_tables += shard.local.nbytes + state_bytes
        for model in (trainer.model, *companions):
            memory.replicated += sum(buffer.nbytes for buffer in model.module.buffers())
        for model in companions:
            memory.companions += sum(parameter.nbytes for parameter in model.module.parameters())
        return memory


def _layers_by_role(model: nn.Module, split: WeightPlan) -> dict[str, Any]:
    """Returns the modules that hold the split weights, as a plan would list them."""
    roles = {model.get_parameter(name): weight.role for name, weight in split.items()}
    layers: dict[str, list[str]] = {"columns": [], "rows": [], "vocabulary": []}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in roles:
            layers[roles[parameter]].append(name.rpartition(".")[0])
    # A module such as `nn.MultiheadAttention` applies its child's weight itself.
    parents = (path.rpartition(".")[0] for path in layers["rows"])
    layers["rows"] += [path for path in parents if path in layers["columns"]]
    return layers


def _key_at(location: ModelLocation, quantity: str) -> str:
    return cost_key(quantity, location.block is not None, location.is_split)


def _float_bytes(value: object) -> int:
    """Returns the size of the floating-point tensors in a nested value."""
    tensors = (leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor))
    return sum(tensor.nbytes for tensor in tensors if tensor.is_floating_point())
