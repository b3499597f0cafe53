"""Shows the `change_gradients` function whole gradients and weights, whatever the layout.

Every rank runs that function on the same values. A tensor is gathered into a copy when the function
first asks for it, and each rank then takes its own part of the result.
"""

from collections.abc import Iterator, Mapping, MutableMapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import gather_full_tensor, local_shard
from oarlock.errors import InputError


class ParameterCensus:
    """Knows every parameter of the whole model, and gathers one. All ranks use it together.

    Args:
        parameters: This rank's parameters.
        names: The names of all the parameters that may be asked for, in order.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], names: list[str], mesh: Mesh
    ) -> None:
        self.parameters = parameters
        self.names = names
        self._mesh = mesh
        self._pipeline = mesh.new_group("pipeline") if mesh.layout.pipeline > 1 else None
        own = {name: (list(p.shape), p.dtype) for name, p in parameters.items()}
        # For each parameter, the first stage that holds it, its shape and its dtype.
        self._homes: dict[str, tuple[int, list[int], torch.dtype]] = {}
        for stage, held in mesh.all_gather_object((mesh.coordinates["pipeline"], own)):
            for name, (shape, dtype) in held.items():
                self._homes.setdefault(name, (stage, shape, dtype))

    def with_gradients(self) -> set[str]:
        """Returns the names of the parameters that have a gradient, on any pipeline stage."""
        own = {name for name, p in self.parameters.items() if p.grad is not None}
        return own.union(*self._mesh.all_gather_object(own)) if self._pipeline else own

    def gather(self, name: str, local: Tensor | None) -> Tensor:
        """Returns a weight or a gradient whole, given this rank's part if it has one."""
        device = self._mesh.device
        stage, shape, dtype = self._homes[name]
        if local is None:
            whole = torch.empty(shape, dtype=dtype, device=device)
        else:
            whole = gather_full_tensor(local, self.parameters[name]).to(device)
        if self._pipeline is not None:
            dist.broadcast(whole, group=self._pipeline, group_src=stage)
        return whole


class WholeWeights(Mapping[str, Tensor]):
    """A copy of each weight by its name, which is made when it is asked for."""

    def __init__(self, census: ParameterCensus) -> None:
        self._census = census

    def __getitem__(self, name: str) -> Tensor:
        return self._census.gather(name, self._census.parameters.get(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._census.names)

    def __len__(self) -> int:
        return len(self._census.names)


class WholeGradients(MutableMapping[str, Tensor]):
    """Each gradient by its parameter's name. It can be changed in place, replaced or deleted.

    A gathered gradient is kept until it is replaced, or until `write_back`.
    """

    def __init__(self, census: ParameterCensus) -> None:
        present = census.with_gradients()
        self._census = census
        self._names = dict.fromkeys(name for name in census.names if name in present)
        self._gathered: dict[str, Tensor] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._gathered:
            parameter = self._census.parameters.get(name)
            local = None if parameter is None else parameter.grad
            self._gathered[name] = self._census.gather(name, local)
        return self._gathered[name]

    def __setitem__(self, name: str, whole: Tensor) -> None:
        if name not in self._names:
            raise InputError(f"change_gradients: {name} has no gradient in this update.")
        self._gathered.pop(name, None)
        parameter = self._census.parameters.get(name)
        if parameter is None or parameter.grad is None:
            return
        if not isinstance(whole, Tensor) or whole.shape != parameter.shape:
            raise InputError(
                f"change_gradients: the gradient of {name} has to be a tensor of shape "
                f"{list(parameter.shape)}. To leave the parameter out, delete its entry."
            )
        local_shard(parameter.grad, parameter).copy_from(whole)

    def __delitem__(self, name: str) -> None:
        del self._names[name]
        self._gathered.pop(name, None)
        if name in self._census.parameters:
            self._census.parameters[name].grad = None

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._names))

    def __len__(self) -> int:
        return len(self._names)

    def write_back(self) -> None:
        """Gives each rank its part of the gradients that may have been changed in place."""
        for name, whole in list(self._gathered.items()):
            self[name] = whole
