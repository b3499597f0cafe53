"""Expert parallelism (`mesh.expert`): each rank holds some experts of each mixture of experts.

This module splits the weights by expert, both in `oarlock.nn.MixtureOfExperts` and in the models of
`transformers` (see `library_experts`). `nn.token_dispatch` then sends each token to the ranks that
hold its experts, and gets the results back, with all-to-alls.

The expert axis adds no ranks to the job. It regroups the ranks of a pipeline stage, and FSDP may
shard the experts further. With `shard=8` and `expert=2`, each expert is also sharded over 4 ranks.

`ExpertLoadBalancer` evens out the routing once a step, and `ExpertPrefetch` gathers sharded experts
ahead of their use.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, join_names
from oarlock.nn.experts import MixtureOfExperts
from oarlock.nn.token_dispatch import ExpertGroup
from oarlock.parallel import library_experts
from oarlock.parallel.splitting.weights import Distribute, slots_by_parameter
from oarlock.settings.patterns import wildcard_indices

FsdpUnit: TypeAlias = Any
"""A user's module after `fully_shard`, which adds the methods of `FSDPModule` at run time."""


class ExpertStack(NamedTuple):
    """A module that holds the experts of one layer, with their weights stacked on dimension 0."""

    module: nn.Module
    experts: int
    weights: list[str]
    """The names of the stacked parameters, within the module."""


def find_moe_layers(model: nn.Module) -> dict[str, MixtureOfExperts]:
    """Returns the model's `oarlock.nn.MixtureOfExperts` layers, by path."""
    return {path: m for path, m in model.named_modules() if isinstance(m, MixtureOfExperts)}


def find_expert_stacks(model: nn.Module) -> dict[str, ExpertStack]:
    """Returns the modules that the expert axis splits, by path."""
    stacks = {}
    module: Any
    for path, module in model.named_modules():
        if isinstance(module, MixtureOfExperts):
            weights = [name for name, _ in module.experts.named_parameters()]
            stack = ExpertStack(module.experts, module.count, weights)
            stacks[f"{path}.experts".lstrip(".")] = stack
        elif library_experts.is_library_experts(module):
            weights = library_experts.stacked_weights(module)
            stacks[path] = ExpertStack(module, module.num_experts, weights)
    return stacks


def find_expert_weights(model: nn.Module) -> set[nn.Parameter]:
    """Returns the parameters that the expert axis splits."""
    stacks = find_expert_stacks(model).values()
    return {stack.module.get_parameter(name) for stack in stacks for name in stack.weights}


def require_experts(model: nn.Module, degree: int) -> None:
    """Raises if the expert axis is in use but would split nothing."""
    if degree == 1 or find_expert_stacks(model):
        return
    supported = (
        "mesh.expert spreads the experts of transformers that use ALL_EXPERTS_FUNCTIONS, and those "
        "of layers like this:\n"
        "    self.feed_forward = oarlock.nn.MixtureOfExperts(width, hidden, experts=8)"
    )
    for path, module in model.named_modules():
        is_named_experts = "experts" in f"{path} {type(module).__name__}".lower()
        if is_named_experts and next(module.parameters(), None) is not None:
            if isinstance(module, nn.ModuleList | nn.ModuleDict):
                cause = "the model's own code calls them one by one, each with only its own tokens"
            else:
                cause = f"Oarlock does not know how a {type(module).__name__} takes its tokens"
            raise InputError(
                f"mesh.expert cannot spread the experts of {path or 'the model'}, because {cause}. "
                f"Use mesh.shard={degree}, which leaves a rank as small a part of their weights.\n"
                + supported
            )
    raise InputError(f"mesh.expert: the model has no experts to spread.\n{supported}")


def check_expert_parallel(model: nn.Module, degree: int) -> None:
    """Raises unless every layer's experts can be divided among `degree` ranks."""
    stacks = find_expert_stacks(model) if degree > 1 else {}
    for path, stack in stacks.items():
        if library_experts.is_library_experts(stack.module):
            parent = model.get_submodule(path.rpartition(".")[0])
            cause = library_experts.why_unsplittable(stack.module, parent)
            if cause:
                raise InputError(f"mesh.expert cannot spread the experts of {path}: {cause}.")
    counts = {stack.experts for stack in stacks.values()}
    if any(count % degree for count in counts):
        degrees = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        raise InputError(
            f"mesh.expert={degree} does not divide {join_names(sorted(counts))} experts. "
            f"Use one of these degrees: {join_names(degrees, 10)}."
        )


def describe_split(model: nn.Module, degree: int) -> str | None:
    """Says in a line what the expert axis splits, if anything. The model must still be whole."""
    stacks = find_expert_stacks(model) if degree > 1 else {}
    if not stacks:
        return None
    counts = sorted({stack.experts for stack in stacks.values()})
    held = join_names([f"{count // degree} of {count}" for count in counts])
    paths = join_names(list(dict.fromkeys(map(wildcard_indices, stacks))))
    split = sum(weight.numel() for weight in find_expert_weights(model))
    total = sum(parameter.numel() for parameter in model.parameters())
    return f"{held} on each rank, in {paths}; they are {split / total:.0%} of the parameters"


def apply_expert_parallel(model: nn.Module, group: GroupInfo, distribute: Distribute) -> None:
    """Keeps only this rank's experts in each mixture of experts."""
    for path, stack in find_expert_stacks(model).items():
        ranks = ExpertGroup(group.size, group.rank, group.name, path)
        if library_experts.is_library_experts(stack.module):
            vars(stack.module)["forward"] = library_experts.SpreadForward(stack.module, ranks)
        else:
            vars(model.get_submodule(path.rpartition(".")[0]))["group"] = ranks
    # A tied weight has several slots. Each whole weight is freed as soon as it has been replaced.
    stacked = find_expert_weights(model)
    slots = {weight: own for weight, own in slots_by_parameter(model).items() if weight in stacked}
    del stacked
    while slots:
        whole, holders = slots.popitem()
        shard = whole.detach().chunk(group.size)[group.rank].clone()
        parameter = nn.Parameter(distribute(shard, whole.shape, 0), whole.requires_grad)
        for module, name in holders:
            module.register_parameter(name, parameter)


def _zero_load(layer: MixtureOfExperts) -> Tensor:
    return torch.zeros_like(layer.routing_bias, dtype=torch.long)


class ExpertLoadBalancer:
    """Adjusts the routing bias of each mixture of experts once a step, to even out the loads.

    An expert's load is the number of tokens routed to it. The ranks of a pipeline stage route
    different tokens, so the sum of their loads is the load of the global batch, on any layout.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._layers = find_moe_layers(model)
        self._group = None
        if mesh.layout.stage_ranks > 1 and any(mesh.all_gather_object(bool(self._layers))):
            self._group = mesh.new_group(*STAGE_AXES)

    def begin_step(self) -> None:
        """Sets the loads to zero."""
        for layer in self._layers.values():
            # Zeros and not None, because compiled code would be compiled again for None.
            layer.load = _zero_load(layer)

    def finish_step(self) -> dict[str, Tensor]:
        """Balances each layer by the loads of all ranks. Returns this rank's own loads, by path."""
        if not self._layers:
            return {}
        local_loads = {
            path: _zero_load(layer) if layer.load is None else layer.load
            for path, layer in self._layers.items()
        }
        loads = torch.cat(list(local_loads.values()))
        if self._group is not None:
            dist.all_reduce(loads, group=self._group)
        counts = [layer.count for layer in self._layers.values()]
        for layer, load in zip(self._layers.values(), loads.split(counts), strict=True):
            layer.load = load
            layer.balance()
        return local_loads


class ExpertPrefetch:
    """Has FSDP start to gather sharded experts a block ahead of their use.

    In the forward pass, FSDP starts to gather a unit when the host reaches it. That overlaps with
    computation only if the host is running ahead of the device, but routing makes the host wait for
    the device just before the experts. In the backward pass FSDP prefetches one unit, which is too
    little, because a block needs its experts almost as soon as it starts.

    The constructor adds hooks that follow the order in which the blocks really run. That order is
    the same on all of FSDP's ranks. Experts outside any block are left to FSDP.

    Args:
        blocks: The units that are blocks, by path.
        experts: The units that are experts, by path.
        keep_gathered: Whether weights stay gathered between the forward and the backward pass.
    """

    def __init__(
        self,
        root: FsdpUnit,
        blocks: Mapping[str, FsdpUnit],
        experts: Mapping[str, FsdpUnit],
        keep_gathered: bool,
    ) -> None:
        self._keep_gathered = keep_gathered
        self._experts_in: dict[FsdpUnit, list[FsdpUnit]] = {block: [] for block in blocks.values()}
        # The experts whose gather has started, but which have not run yet.
        self._not_yet_run: set[FsdpUnit] = set()
        # The block that ran last, and its experts. The block that runs next will prefetch them
        # during its backward pass.
        self._previous_units: list[FsdpUnit] = []
        for path, unit in experts.items():
            enclosing = [outer for outer in blocks if path.startswith(f"{outer}.")]
            if enclosing:
                innermost = blocks[max(enclosing, key=len)]
                self._experts_in[innermost].append(unit)
                unit.register_forward_pre_hook(self._enter_experts)
        for block, block_experts in self._experts_in.items():
            block.set_modules_to_forward_prefetch(block_experts)
            block.register_forward_pre_hook(self._enter_block)
            block.register_forward_hook(self._leave_block)
        root.register_forward_hook(self._leave_root)

    def _enter_block(self, block: FsdpUnit, *_: object) -> None:
        self._not_yet_run.update(self._experts_in[block])

    @compat.disable_dynamo
    def _enter_experts(self, unit: FsdpUnit, *_: object) -> None:
        self._not_yet_run.discard(unit)

    def _leave_block(self, block: FsdpUnit, *_: object) -> None:
        """Finishes the gathers of experts that did not run, and sets up the backward prefetch."""
        experts = self._experts_in[block]
        for unit in experts:
            if unit in self._not_yet_run:
                # FSDP would keep the unfinished gather, and use it after the weights had changed.
                self._not_yet_run.remove(unit)
                unit.unshard()
                if not self._keep_gathered:
                    unit.reshard()
        if not compat.is_in_backward():  # A recomputation is not part of the forward order.
            block.set_modules_to_backward_prefetch(experts[::-1] + self._previous_units)
            self._previous_units = [block, *experts[::-1]]

    def _leave_root(self, root: FsdpUnit, *_: object) -> None:
        root.set_modules_to_backward_prefetch(self._previous_units)
        self._previous_units = []
