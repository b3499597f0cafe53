"""`lora`: chooses the layers that get adapters, and freezes the rest of the model."""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from oarlock.checkpoint.weights.transformers_format import TransformersFormat
from oarlock.errors import InputError, join_names
from oarlock.nn import lora
from oarlock.nn.experts import MixtureOfExperts
from oarlock.nn.loss import LinearCrossEntropy
from oarlock.optim.groups import match_parameters
from oarlock.parallel.plan import resolve_plan
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, patterns

log = logging.getLogger(__name__)


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _is_a_product(layer: nn.Module) -> bool:
    """Whether a subclass with a `forward` of its own computes what `nn.Linear` does."""
    if type(layer).forward is nn.Linear.forward or _is_transposed(layer):
        return True
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    values = {name: draw(p.shape) for name, p in layer.named_parameters()}
    x = draw(2, values["weight"].shape[1])
    try:
        found = torch.func.functional_call(layer, values, (x,))
        return torch.allclose(found, F.linear(x, values["weight"], values.get("bias")), 1e-3, 1e-2)
    except (RuntimeError, TypeError):
        return False


def _obstacles(model: nn.Module) -> dict[str, str | None]:
    """For each linear layer, why it can have no adapter."""
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    found: dict[str, str | None] = {}
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or _is_transposed(layer):
            parent = model.get_submodule(path.rpartition(".")[0])
            is_router = isinstance(parent, MixtureOfExperts) and layer is parent.router
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if (
                is_router
                or isinstance(parent, nn.MultiheadAttention)
                or isinstance(layer, LinearCrossEntropy)
            ):
                found[path] = "its weight is used directly, and not through a product with it"
            elif weight is None or holders[weight] > 1:
                found[path] = "its weight is tied or computed, so nothing could be merged into it"
            elif not _is_a_product(layer):
                found[path] = "its forward is not a plain product, so a merge would change it"
            else:
                found[path] = None
    return found


def _loads_in_peft(model: nn.Module, path: str, library: TransformersFormat | None) -> bool:
    """Mamba's kernels read two layers' weights directly, so `peft` takes no adapter for them."""
    parent, _, name = path.rpartition(".")
    is_mixer = all(hasattr(model.get_submodule(parent), part) for part in ("conv1d", "A_log", "D"))
    if is_mixer and name in ("out_proj", "dt_proj"):
        return False
    return library is None or library.peft_name(path.removeprefix(library.prefix)) is not None


def _chosen(model: nn.Module, settings: Settings, saved: Collection[str]) -> list[str]:
    assert settings.lora is not None
    obstacles = _obstacles(model)
    wanted = settings.lora.match
    blocks = resolve_plan(model, settings.plan).blocks if wanted is None else []
    paths = [path for path, _ in model.named_modules() if path]
    library = TransformersFormat.of(model)
    chosen: list[str] = []
    for pattern in wanted or [""]:
        named = patterns.select([pattern], paths, "lora.match") if pattern else blocks or [""]
        inside = [
            p for p in obstacles if any(f"{p}.".startswith(f"{n}.".lstrip(".")) for n in named)
        ]
        if blocked := [path for path in inside if path in named and obstacles[path]]:
            raise InputError(
                f"lora.match: '{blocked[0]}' can have no adapter: {obstacles[blocked[0]]}. "
                "List it under lora.train to train it fully."
            )
        if not pattern:
            inside = [
                p for p in inside if f"{p}.weight" in saved or _loads_in_peft(model, p, library)
            ]
        if not (usable := [path for path in inside if not obstacles[path]]):
            where = f"'{pattern}'" if pattern else "the model"
            raise InputError(f"lora.match: there is no linear layer to adapt in {where}.")
        chosen += usable
    return list(dict.fromkeys(chosen))


def adapt(model: nn.Module, settings: Settings, wanted: Mapping[str, Any]) -> None:
    """Freezes the model, and attaches LoRA's adapters.

    `wanted` may have the `rows` of weights to train too, and a checkpoint's adapted `layers`.
    """
    if (given := settings.lora) is None:
        return
    rows = wanted.get("rows", {})
    paths = _chosen(model, settings, wanted.get("layers", ()))
    trained = match_parameters(model, given.train, "lora.train")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained or name in rows)
    vars(model)["lora_rows"] = {name: some for name, some in rows.items() if name not in trained}
    for name, some in lora.trained_rows(model).items():
        log.log(
            logging.INFO if "layers" in wanted else logging.WARNING,
            "The model has not learnt tokens %s, so LoRA trains their rows of %s too. That weight "
            "gets a gradient and optimizer state, and an adapter holds all of it.",
            join_names(some),
            name,
        )
    if not (paths := [path for path in paths if f"{path}.weight".lstrip(".") not in trained]):
        raise InputError("lora.train: it has every layer that would get an adapter.")
    scale = (given.alpha or given.rank) / given.rank
    for path in paths:
        layer = model.get_submodule(path)
        adapter = lora.LoraAdapter(scale, given.dropout, _is_transposed(layer))
        lora.attach_adapter(
            layer, adapter, given.rank, derive_key(settings.seed, "lora", path) >> 1
        )
