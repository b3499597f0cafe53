"""Builds the model in one fixed order: construct, recompute, compile, shard."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oarlock.engine.model_state import ModelState, first_names
from oarlock.errors import InputError, listing
from oarlock.mesh import Mesh
from oarlock.mesh.devices import COMPUTE_DTYPES
from oarlock.optim.groups import freeze
from oarlock.parallel import meta
from oarlock.parallel.blocks import wrap_blocks
from oarlock.parallel.gradients import DataParallel
from oarlock.parallel.plan import resolve_plan
from oarlock.random.dropout import KeyedDropout
from oarlock.random.scope import Scope
from oarlock.random.seeds import seed_generators
from oarlock.settings import Settings


def weight_dtype(settings: Settings) -> torch.dtype:
    return torch.float64 if settings.precision == "fp64" else torch.float32


def construct(settings: Settings, facts: Mapping[str, Any]) -> nn.Module:
    """The plain model, with the weights that its constructor makes under the seed."""
    seed_generators(settings.seed)
    torch.manual_seed(settings.seed)
    with meta.parameters_on_meta() if settings.meta_device else contextlib.nullcontext():
        model = settings.model.build(facts=facts)
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise InputError(f"model: {settings.model.name} gave a {kind}, not an nn.Module.")
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise InputError(
            f"model: the shape of {listing(lazy)} is not known yet. "
            "Call the model once on a sample in the function that builds it."
        )
    if not settings.meta_device and any(p.is_meta for p in model.parameters()):
        raise InputError("model: it has parameters on the meta device. Set meta_device=true.")
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # The same values, in a form that can be summed and clipped.
    freeze(model, settings.freeze)
    return (model.double() if settings.precision == "fp64" else model.float()).train()


def _agree_on_weights(model: nn.Module, mesh: Mesh) -> None:
    """A model made before the run began, or from an unseeded source, differs between ranks."""
    tensors = [t.detach() for t in (*model.parameters(), *model.buffers()) if not t.is_meta]
    sums = mesh.gather([repr(tensor.sum().item()) for tensor in tensors])
    if len({len(theirs) for theirs in sums}) > 1:
        raise InputError("model: the ranks have built models with different parameters.")
    for tensor, *theirs in zip(tensors, *sums, strict=True):
        if len(set(theirs)) > 1:
            whole = tensor.contiguous()
            dist.broadcast(whole, 0)
            tensor.copy_(whole)


class Model:
    """The user's module, laid out on the mesh."""

    def __init__(self, settings: Settings, mesh: Mesh, facts: Mapping[str, Any]) -> None:
        self.dtype = weight_dtype(settings)
        self.compute_dtype = COMPUTE_DTYPES.get(settings.precision)
        with mesh.together():
            self.module = module = construct(settings, facts)
            self.plan = plan = resolve_plan(module, settings.plan)
        self.state = ModelState(module, first_names(module))
        if mesh.size > 1:
            _agree_on_weights(module, mesh)

        blocks = (plan.blocks or [""]) if settings.compile or settings.recompute else []
        self.scope = Scope(module, blocks, mesh.device)
        self.dropout = KeyedDropout(module, self.scope)
        wrap_blocks(module, blocks, self.scope, settings.compile, settings.recompute)

        shards = None
        if mesh.layout.shard > 1 or settings.sharding.offload:
            from oarlock.parallel.shard import Shards

            shards = Shards(module, plan.units, mesh, settings.sharding, self.compute_dtype)
        home = torch.device("cpu") if settings.sharding.offload else mesh.device
        self.unfilled = meta.allocate(module, home, mesh.device)
        """What was built on the meta device, and has no values yet."""
        if shards is None:
            module.to(mesh.device)
        if shards is not None:
            shards.settle()
        self.parallel = DataParallel(module, mesh, shards)

    def close(self) -> None:
        self.parallel.close()
        self.scope.close()
