"""Expert parallel: a layer's experts are spread over ranks, and balanced once a step.

Starts to gather sharded experts a block ahead of their use.

FSDP alone gathers a unit in the forward pass when the host reaches it, and counts on the host being
ahead of the device. Routing makes the host wait just before the experts, so there it never is. In
the backward pass FSDP looks one unit ahead, and a block needs its experts almost at once.
"""

from collections.abc import Mapping
from typing import Any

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


def find_moe_layers(model: nn.Module) -> dict[str, MixtureOfExperts]:
    return {path: m for path, m in model.named_modules() if isinstance(m, MixtureOfExperts)}


def require_experts(model: nn.Module, degree: int) -> None:
    if degree > 1 and not find_moe_layers(model):
        raise InputError(
            "mesh.expert: the model has no experts to spread. They are those of layers like this:\n"
            "    self.feed_forward = oarlock.nn.MixtureOfExperts(width, hidden, experts=8)"
        )


def check_expert_parallel(model: nn.Module, degree: int, split_modules: list[str]) -> None:
    layers = find_moe_layers(model)
    counts = {layer.count for layer in layers.values()}
    if any(count % degree for count in counts):
        working = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        raise InputError(
            f"mesh.expert={degree} does not divide {join_names(sorted(counts))} experts. "
            f"Use one of these degrees: {join_names(working, 10)}."
        )
    if inside := [path for path in split_modules if path.rpartition(".")[0] in layers]:
        raise InputError(
            f"plan: '{inside[0]}' is part of a mixture of experts, which splits itself."
        )


def set_tensor_group(model: nn.Module, tensor_team: GroupInfo, places: ActivationSharding) -> None:
    for layer in find_moe_layers(model).values():
        layer.tensor_group = tensor_team
        layer.sharding = places


def apply_expert_parallel(model: nn.Module, team: GroupInfo, distribute: Distribute) -> None:
    for layer in find_moe_layers(model).values():
        layer.group = team
        for name, whole in list(layer.experts.named_parameters()):
            mine = whole.detach().chunk(team.size)[team.rank].clone()
            split = nn.Parameter(distribute(mine, whole.shape, 0), whole.requires_grad)
            layer.experts.register_parameter(name, split)


def _no_load(layer: MixtureOfExperts) -> Tensor:
    return torch.zeros_like(layer.routing_bias, dtype=torch.long)


class ExpertLoadBalancer:
    """The ranks of a stage have different tokens, so their loads add up to the global batch's."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._layers = find_moe_layers(model)
        self._group = None
        if mesh.layout.stage_ranks > 1 and any(mesh.all_gather_object(bool(self._layers))):
            self._group = mesh.new_group(*STAGE_AXES)

    def begin_step(self) -> None:
        for layer in self._layers.values():
            # Compiled code would have one more version for a load of None.
            layer.load = _no_load(layer)

    def finish_step(self) -> dict[str, Tensor]:
        """Returns this rank's own loads."""
        mine = {
            path: _no_load(layer) if layer.load is None else layer.load
            for path, layer in self._layers.items()
        }
        if mine:
            loads = torch.cat(list(mine.values()))
            if self._group is not None:
                dist.all_reduce(loads, group=self._group)
            layers = self._layers.values()
            for layer, load in zip(layers, loads.split([m.count for m in layers]), strict=True):
                layer.load = load
                layer.balance()
        return mine


class ExpertPrefetch:
    """It follows the order in which blocks really run, which is the same on all sharded ranks."""

    def __init__(
        self, root: Any, blocks: Mapping[str, Any], experts: Mapping[str, Any], keep_gathered: bool
    ) -> None:
        """All are FSDP units. Experts outside any block are left to FSDP."""
        self._keep_gathered = keep_gathered
        self._inside: dict[Any, list[Any]] = {block: [] for block in blocks.values()}
        self._unused: set[Any] = set()
        self._previous: list[Any] = []
        for path, unit in experts.items():
            if around := [outer for outer in blocks if path.startswith(f"{outer}.")]:
                self._inside[blocks[max(around, key=len)]].append(unit)
                unit.register_forward_pre_hook(self._enter_experts)
        for block, inside in self._inside.items():
            block.set_modules_to_forward_prefetch(inside)
            block.register_forward_pre_hook(self._enter_block)
            block.register_forward_hook(self._leave_block)
        root.register_forward_hook(self._leave_root)

    def _enter_block(self, block: Any, *_: Any) -> None:
        self._unused.update(self._inside[block])

    @compat.disable_dynamo
    def _enter_experts(self, unit: Any, *_: Any) -> None:
        self._unused.discard(unit)

    def _leave_block(self, block: Any, *_: Any) -> None:
        inside = self._inside[block]
        for unit in inside:
            if unit in self._unused:
                # FSDP would keep the unfinished gather, and use it after the weights had changed.
                self._unused.remove(unit)
                unit.unshard()
                if not self._keep_gathered:
                    unit.reshard()
        if not compat.is_in_backward():  # A recomputation is no part of the order.
            block.set_modules_to_backward_prefetch(inside[::-1] + self._previous)
            self._previous = [block, *inside[::-1]]

    def _leave_root(self, root: Any, *_: Any) -> None:
        root.set_modules_to_backward_prefetch(self._previous)
        self._previous = []
