"""Applies the `lora` setting: chooses the layers that get adapters, and freezes the rest.

The adapters themselves are in `oarlock.nn.lora`. A layer gets one only if the adapter can later be
merged into the layer's weight without changing what the model computes.
"""

import functools
import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class LoraOptions:
    """What `apply_lora` has to know beyond the settings.

    Attributes:
        rows: For each weight's name, the indices of the rows that are trained in addition to the
            adapters, such as the embeddings of tokens that the pretrained model has not learnt.
        saved_layers: The names of the weights that have adapters in the checkpoint which is being
            loaded, or None in a new run.
    """

    rows: Mapping[str, list[int]] = field(default_factory=dict)
    saved_layers: Collection[str] | None = None


def apply_lora(model: nn.Module, settings: Settings, options: LoraOptions) -> None:
    """Freezes the model and attaches LoRA's adapters, if the settings ask for LoRA."""
    config = settings.lora
    if config is None:
        return
    paths = _choose_layers(model, settings, options.saved_layers or ())
    fully_trained = match_parameters(model, config.train, "lora.train")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in fully_trained or name in options.rows)
    vars(model)["lora_rows"] = {
        name: rows for name, rows in options.rows.items() if name not in fully_trained
    }
    for name, rows in lora.trained_rows(model).items():
        log.log(
            logging.WARNING if options.saved_layers is None else logging.INFO,
            "The model has not learnt tokens %s, so LoRA trains their rows of %s too. That weight "
            "gets a gradient and optimizer state, and an adapter holds all of it.",
            join_names(rows),
            name,
        )
    paths = [path for path in paths if f"{path}.weight".lstrip(".") not in fully_trained]
    if not paths:
        raise InputError("lora.train: it has every layer that would get an adapter.")
    scale = (config.alpha or config.rank) / config.rank
    for path in paths:
        layer = model.get_submodule(path)
        adapter = lora.LoraAdapter(scale, config.dropout, _is_transformers_conv1d(layer))
        seed = derive_key(settings.seed, "lora", path) >> 1
        lora.attach_adapter(layer, adapter, config.rank, seed)


def _choose_layers(
    model: nn.Module, settings: Settings, saved_layers: Collection[str]
) -> list[str]:
    """Returns the paths of the linear layers that get adapters.

    They are the linear layers within the modules that `lora.match` names. Without that setting,
    they are those within the model's blocks, except any whose adapter `peft` could not load. A
    layer in `saved_layers` has an adapter in the checkpoint, and keeps it even so.
    """
    assert settings.lora is not None
    obstacles = _find_obstacles(model)
    match = settings.lora.match
    blocks = resolve_plan(model, settings.plan).blocks if match is None else []
    default_roots = blocks or [""]
    all_paths = [path for path, _ in model.named_modules() if path]
    hf_format = TransformersFormat.of(model)
    chosen: list[str] = []
    for pattern in match or [""]:
        roots = patterns.select([pattern], all_paths, "lora.match") if pattern else default_roots
        candidates = [path for path in obstacles if any(_is_within(path, root) for root in roots)]
        for path in candidates:
            if path in roots and obstacles[path]:
                raise InputError(
                    f"lora.match: '{path}' can have no adapter: {obstacles[path]}. "
                    "List it under lora.train to train it fully."
                )
        if not pattern:
            candidates = [
                path
                for path in candidates
                if f"{path}.weight" in saved_layers or _peft_can_load(model, path, hf_format)
            ]
        usable = [path for path in candidates if not obstacles[path]]
        if not usable:
            where = f"'{pattern}'" if pattern else "the model"
            raise InputError(f"lora.match: there is no linear layer to adapt in {where}.")
        chosen += usable
    return list(dict.fromkeys(chosen))


def _is_within(path: str, root: str) -> bool:
    """Returns whether `path` is the module at `root` or lies within it. The model's path is ""."""
    return f"{path}.".startswith(f"{root}.".lstrip("."))


def _find_obstacles(model: nn.Module) -> dict[str, str | None]:
    """Maps the path of each linear layer to the reason why it can have no adapter, or to None."""
    uses = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    obstacles: dict[str, str | None] = {}
    for path, layer in model.named_modules():
        if not (isinstance(layer, nn.Linear) or _is_transformers_conv1d(layer)):
            continue
        parent = model.get_submodule(path.rpartition(".")[0])
        is_router = isinstance(parent, MixtureOfExperts) and layer is parent.router
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if (
            is_router
            or isinstance(parent, nn.MultiheadAttention)
            or isinstance(layer, LinearCrossEntropy)
        ):
            obstacles[path] = "its weight is used directly, and not through a product with it"
        elif weight is None or uses[weight] > 1:
            obstacles[path] = "its weight is tied or computed, so nothing could be merged into it"
        elif not _acts_as_linear(layer):
            obstacles[path] = "its forward is not a plain product, so a merge would change it"
        else:
            obstacles[path] = None
    return obstacles


def _is_transformers_conv1d(layer: nn.Module) -> bool:
    """Returns whether this is GPT-2's `Conv1D`, a linear layer that has its weight transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _acts_as_linear(layer: nn.Module) -> bool:
    """Returns whether the layer computes what `nn.Linear` does.

    A subclass that has a `forward` of its own is tried on random weights and inputs.
    """
    if type(layer).forward is nn.Linear.forward or _is_transformers_conv1d(layer):
        return True
    randn = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    values = {name: randn(parameter.shape) for name, parameter in layer.named_parameters()}
    x = randn(2, values["weight"].shape[1])
    try:
        output = torch.func.functional_call(layer, values, (x,))
        expected = F.linear(x, values["weight"], values.get("bias"))
        return torch.allclose(output, expected, rtol=1e-3, atol=1e-2)
    except (RuntimeError, TypeError):
        return False


def _peft_can_load(model: nn.Module, path: str, hf_format: TransformersFormat | None) -> bool:
    """Returns whether the `peft` library would accept an exported adapter for this layer."""
    parent_path, _, name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    is_mamba_mixer = all(hasattr(parent, part) for part in ("conv1d", "A_log", "D"))
    if is_mamba_mixer and name in ("out_proj", "dt_proj"):
        return False  # Mamba's kernels read these two layers' weights directly.
    if hf_format is None:
        return True
    return hf_format.peft_name(path.removeprefix(hf_format.prefix)) is not None
