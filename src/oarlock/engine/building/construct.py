"""Constructs the user's model as one process would, and readies it to be laid out on the mesh.

Every rank constructs the whole model from the same seed. That is why the initial weights do not
depend on the layout.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from oarlock.checkpoint.model_structure import describe_structure
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building import huggingface
from oarlock.errors import InputError, join_names
from oarlock.optim.groups import freeze_parameters
from oarlock.parallel import meta
from oarlock.parallel.tables import check_tables_untied, defer_large_tables, find_tables
from oarlock.random.seeds import seed_generators
from oarlock.settings import Settings

# The attribute that marks an embedding whose `sparse=True` was switched off, for a later warning.
WAS_SPARSE = "_oarlock_was_sparse"


def construct_model(settings: Settings, facts: Mapping[str, Any]) -> nn.Module:
    """Returns the whole model, with the weights that its constructor makes under the run's seed."""
    return check_and_cast_model(instantiate_model(settings, facts), settings)


def instantiate_model(settings: Settings, facts: Mapping[str, Any]) -> object:
    """Seeds the global generators, and returns whatever the `model` block builds."""
    seed_generators(settings.seed)
    torch.manual_seed(settings.seed)
    on_meta = meta.parameters_on_meta() if settings.meta_device else contextlib.nullcontext()
    with on_meta, defer_large_tables(every=settings.meta_device):
        return settings.model.build(facts=facts)


def check_and_cast_model(model: object, settings: Settings) -> nn.Module:
    """Checks that what was built is a module that can be trained, and casts it to fp32 or fp64."""
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise InputError(f"model: {settings.model.name} gave a {kind}, not an nn.Module.")
    lazy = [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]
    if lazy:
        raise InputError(
            f"model: the shape of {join_names(lazy)} is not known yet. "
            "Call the model once on a sample in the function that builds it."
        )
    check_tables_untied(model)
    describe_structure(model)  # The first call records the structure, before Oarlock changes it.
    dense = set(model.parameters()) - {table.weight for table in find_tables(model).values()}
    if not settings.meta_device and any(parameter.is_meta for parameter in dense):
        raise InputError("model: it has parameters on the meta device. Set meta_device=true.")
    if settings.precision != "fp64":
        return model.float()
    huggingface.use_eager_experts(model)
    return model.double()


def prepare_for_training(
    model: nn.Module, settings: Settings, task_parameters: Mapping[str, nn.Parameter]
) -> None:
    """Freezes what the `freeze` setting names, and puts the model in training mode.

    A submodule that is wholly frozen, and that the constructor put in evaluation mode, stays in it.
    """
    freeze_parameters(model, settings.freeze, task_parameters)
    _disable_sparse_gradients(model)
    stay_in_eval = [m for m in model.modules() if not m.training and _is_frozen(m)]
    model.train()
    for module in stay_in_eval:
        module.eval()


def _is_frozen(module: nn.Module) -> bool:
    """Returns whether the module has parameters, and none of them is trained."""
    parameters = list(module.parameters())
    return bool(parameters) and not any(p.requires_grad for p in parameters)


def _disable_sparse_gradients(model: nn.Module) -> None:
    """Turns `sparse=True` off in embeddings, so that gradients can be summed and clipped."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            module.sparse = False
            vars(module)[WAS_SPARSE] = module.weight.requires_grad


def move_from_accelerators(model: nn.Module, device: torch.device) -> list[tuple[nn.Module, str]]:
    """Moves every tensor that the constructor has put on an accelerator to `device`.

    Returns the module and the name of each such tensor that is a plain attribute, and so neither a
    parameter nor a buffer. `nn.Module.to` ignores plain attributes, so the caller has to move them
    to their final device with `move_attributes`.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        if _is_on_accelerator(tensor) and tensor.device != device:
            tensor.grad = None
            tensor.data = tensor.data.to(device)
    attributes = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if _is_on_accelerator(value)
    ]
    move_attributes(attributes, device)
    return attributes


def _is_on_accelerator(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def move_attributes(attributes: list[tuple[nn.Module, str]], device: torch.device) -> None:
    """Moves tensors that are plain attributes of modules, each given by its module and name."""
    for module, name in attributes:
        vars(module)[name] = vars(module)[name].to(device)


def sync_initial_weights(model: nn.Module, mesh: Mesh) -> None:
    """Broadcasts from rank 0 each parameter or buffer whose sum differs between the ranks.

    They differ if the model was made before the run began, or draws from an unseeded source.
    """
    tensors = [t.detach() for t in (*model.parameters(), *model.buffers()) if not t.is_meta]
    sums_by_rank = mesh.all_gather_object([repr(tensor.sum().item()) for tensor in tensors])
    if len({len(sums) for sums in sums_by_rank}) > 1:
        raise InputError("model: the ranks have built models with different parameters.")
    for tensor, *sums in zip(tensors, *sums_by_rank, strict=True):
        if len(set(sums)) > 1:
            contiguous = tensor.contiguous()
            dist.broadcast(contiguous, 0, mesh.host_group if contiguous.is_cpu else None)
            tensor.copy_(contiguous)
