"""Constructs the user's model, as one process would."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oarlock.checkpoint.model_structure import describe_structure
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, join_names
from oarlock.optim.groups import freeze_parameters
from oarlock.parallel import meta
from oarlock.parallel.tables import check_tables, deferring_tables, find_tables
from oarlock.random.seeds import seed_generators
from oarlock.settings import Settings

WAS_SPARSE = "_oarlock_was_sparse"


def construct_model(settings: Settings, facts: Mapping[str, Any]) -> nn.Module:
    """The plain model, with the weights that its constructor makes under the seed."""
    seed_generators(settings.seed)
    torch.manual_seed(settings.seed)
    on_meta = meta.parameters_on_meta() if settings.meta_device else contextlib.nullcontext()
    with on_meta, deferring_tables(every=settings.meta_device):
        model = settings.model.build(facts=facts)
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise InputError(f"model: {settings.model.name} gave a {kind}, not an nn.Module.")
    if lazy := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise InputError(
            f"model: the shape of {join_names(lazy)} is not known yet. "
            "Call the model once on a sample in the function that builds it."
        )
    check_tables(model)
    describe_structure(model)  # Before anything here changes it.
    dense = set(model.parameters()) - {table.weight for table in find_tables(model).values()}
    if not settings.meta_device and any(parameter.is_meta for parameter in dense):
        raise InputError("model: it has parameters on the meta device. Set meta_device=true.")
    return model.double() if settings.precision == "fp64" else model.float()


def put_to_rest(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Buffers that are not saved, such as rotary tables, keep their precision."""
    model.requires_grad_(False).eval()
    for tensor in model.state_dict(keep_vars=True).values() if dtype else ():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


def start_training(model: nn.Module, settings: Settings) -> None:
    """A part that is frozen and was put in evaluation mode stays in it."""
    freeze_parameters(model, settings.freeze)
    _make_gradients_dense(model)
    resting = [m for m in model.modules() if not m.training and list(m.parameters())]
    resting = [m for m in resting if not any(p.requires_grad for p in m.parameters())]
    model.train()
    for module in resting:
        module.eval()


def _make_gradients_dense(model: nn.Module) -> None:
    """The same values, in a form that can be summed and clipped."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            module.sparse = False
            vars(module)[WAS_SPARSE] = module.weight.requires_grad


def move_from_accelerators(model: nn.Module, device: torch.device) -> list[tuple[nn.Module, str]]:
    """Moves what the constructor has put on any accelerator to `device`.

    Returns the tensors among those that are plain attributes, which `nn.Module.to` passes over.
    """

    def is_on_accelerator(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)

    for tensor in filter(is_on_accelerator, (*model.parameters(), *model.buffers())):
        if tensor.device != device:
            tensor.grad = None
            tensor.data = tensor.data.to(device)
    attributes = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if is_on_accelerator(value)
    ]
    move_attributes(attributes, device)
    return attributes


def move_attributes(attributes: list[tuple[nn.Module, str]], device: torch.device) -> None:
    for module, name in attributes:
        vars(module)[name] = vars(module)[name].to(device)


def agree_on_weights(model: nn.Module, mesh: Mesh) -> None:
    """A model made before the run began, or from an unseeded source, differs between ranks."""
    tensors = [t.detach() for t in (*model.parameters(), *model.buffers()) if not t.is_meta]
    sums = mesh.all_gather_object([repr(tensor.sum().item()) for tensor in tensors])
    if len({len(theirs) for theirs in sums}) > 1:
        raise InputError("model: the ranks have built models with different parameters.")
    for tensor, *theirs in zip(tensors, *sums, strict=True):
        if len(set(theirs)) > 1:
            whole = tensor.contiguous()
            dist.broadcast(whole, 0, mesh.host_group if whole.is_cpu else None)
            tensor.copy_(whole)
