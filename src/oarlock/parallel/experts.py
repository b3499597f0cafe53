"""Expert parallel: a layer's experts are spread over ranks, and balanced once a step."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock.errors import InputError, listing
from oarlock.mesh import Mesh
from oarlock.mesh.collectives import Team
from oarlock.mesh.layout import STAGE_AXES
from oarlock.nn.experts import MixtureOfExperts
from oarlock.parallel.tensor import Distribute
from oarlock.random.places import Places


def mixtures(model: nn.Module) -> dict[str, MixtureOfExperts]:
    return {path: m for path, m in model.named_modules() if isinstance(m, MixtureOfExperts)}


def require_experts(model: nn.Module, degree: int) -> None:
    if degree > 1 and not mixtures(model):
        raise InputError(
            "mesh.expert: the model has no experts to spread. They are those of layers like this:\n"
            "    self.feed_forward = oarlock.nn.MixtureOfExperts(width, hidden, experts=8)"
        )


def check_experts(model: nn.Module, degree: int, split_modules: list[str]) -> None:
    layers = mixtures(model)
    counts = {layer.count for layer in layers.values()}
    if any(count % degree for count in counts):
        working = [n for n in range(1, min(counts) + 1) if not any(count % n for count in counts)]
        raise InputError(
            f"mesh.expert={degree} does not divide {listing(sorted(counts))} experts. "
            f"Use one of these degrees: {listing(working, 10)}."
        )
    if inside := [path for path in split_modules if path.rpartition(".")[0] in layers]:
        raise InputError(
            f"plan: '{inside[0]}' is part of a mixture of experts, which splits itself."
        )


def share_tokens(model: nn.Module, tensor_team: Team, places: Places) -> None:
    for layer in mixtures(model).values():
        layer.tensor_team, layer.places = tensor_team, places


def split_experts(model: nn.Module, team: Team, distribute: Distribute) -> None:
    for layer in mixtures(model).values():
        layer.team = team
        for name, whole in list(layer.experts.named_parameters()):
            mine = whole.detach().chunk(team.size)[team.rank].clone()
            split = nn.Parameter(distribute(mine, whole.shape, 0), whole.requires_grad)
            layer.experts.register_parameter(name, split)


def _no_load(layer: MixtureOfExperts) -> Tensor:
    return torch.zeros_like(layer.routing_bias, dtype=torch.long)


class Balancer:
    """The ranks of a stage have different tokens, so their loads add up to the global batch's."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._layers = mixtures(model)
        self._group = None
        if mesh.layout.stage_ranks > 1 and any(mesh.gather(bool(self._layers))):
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
