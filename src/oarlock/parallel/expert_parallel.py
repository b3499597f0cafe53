"""Expert parallelism (`mesh.expert`): each rank holds some experts of each mixture of experts.

This module splits the weights of `oarlock.nn.MixtureOfExperts` by expert. The layer itself then
sends each token to the ranks that hold its experts, and gets the results back, with all-to-alls.
The expert axis adds no ranks to the job. It regroups the ranks of a pipeline stage, and FSDP may
shard the experts further. With `shard=8` and `expert=2`, each expert is also sharded over 4 ranks.

`ExpertLoadBalancer` evens out the routing once a step, and `ExpertPrefetch` gathers sharded experts
ahead of their use.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.layout import STAGE_AXES
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, join_names
from oarlock.nn.experts import MixtureOfExperts
from oarlock.parallel.tensor_parallel import Distribute
from oarlock.random.activation_sharding import ActivationSharding

FsdpUnit: TypeAlias = Any
"""A user's module after `fully_shard`, which adds the methods of `FSDPModule` at run time."""


def find_moe_layers(model: nn.Module) -> dict[str, MixtureOfExperts]:
    """Returns the model's mixtures of experts, by path."""
    return {path: m for path, m in model.named_modules() if isinstance(m, MixtureOfExperts)}


def require_experts(model: nn.Module, degree: int) -> None:
    """Raises if the expert axis is in use but the model has no mixture of experts."""
    if degree > 1 and not find_moe_layers(model):
        raise InputError(
            "mesh.expert: the model has no experts to spread. They are those of layers like this:\n"
            "    self.feed_forward = oarlock.nn.MixtureOfExperts(width, hidden, experts=8)"
        )


def check_expert_parallel(model: nn.Module, degree: int, split_modules: list[str]) -> None:
    """Raises unless every layer's experts divide among `degree` ranks.

    It also raises if one of `split_modules`, the layers that the plan lists for tensor
    parallelism, is part of a mixture of experts.
    """
    layers = find_moe_layers(model)
    counts = {layer.count for layer in layers.values()}
    if any(count % degree for count in counts):
        degrees = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        raise InputError(
            f"mesh.expert={degree} does not divide {join_names(sorted(counts))} experts. "
            f"Use one of these degrees: {join_names(degrees, 10)}."
        )
    for path in split_modules:
        if path.rpartition(".")[0] in layers:
            raise InputError(
                f"plan: '{path}' is part of a mixture of experts, which splits itself."
            )


def set_tensor_group(model: nn.Module, group: GroupInfo, sharding: ActivationSharding) -> None:
    """Gives each mixture of experts the tensor-parallel ranks, which divide up its tokens."""
    for layer in find_moe_layers(model).values():
        layer.tensor_group = group
        layer.sharding = sharding


def apply_expert_parallel(model: nn.Module, group: GroupInfo, distribute: Distribute) -> None:
    """Keeps only this rank's experts in each mixture of experts."""
    for layer in find_moe_layers(model).values():
        layer.group = group
        for name, whole in list(layer.experts.named_parameters()):
            shard = whole.detach().chunk(group.size)[group.rank].clone()
            parameter = nn.Parameter(distribute(shard, whole.shape, 0), whole.requires_grad)
            layer.experts.register_parameter(name, parameter)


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
