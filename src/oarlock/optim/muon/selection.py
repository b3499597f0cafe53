"""Which of a model's parameters Muon takes: the hidden matrices, as far as its modules tell."""

import contextlib
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock.nn import LinearCrossEntropy, Table

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_TABLES = (nn.Embedding, nn.EmbeddingBag, Table)
_NO_PRODUCT = re.compile(r"(^|_)(emb|embed\w*|pos|position\w*|pe|wpe|tokens?|bias)(_|$)")
_HEAD = re.compile(r"(.*_)?head|classifier|output|unembed\w*")


class StackShape(NamedTuple):
    """How a tensor is read."""

    stacked: int
    rows: int
    columns: int


def as_matrices(tensor: Tensor, is_kernel: bool = False) -> StackShape | None:
    """A kernel has a row for each first index. Any other tensor of 3 dimensions is a stack."""
    if tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.numel():
        return None
    if tensor.ndim == 3 and not is_kernel:
        return StackShape(*tensor.shape)
    return StackShape(1, tensor.shape[0], math.prod(tensor.shape[1:]))


def _holder(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """A parameter's layer and its name there, even if the layer computes its weight from it."""
    path, _, own = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name).rpartition(".")
    return model.get_submodule(path), own


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, *_CONVOLUTIONS))


def _output_layers(model: Any) -> list[nn.Module]:
    """Those that are declared or named so, or else the last layer outside the repeated blocks."""
    modules: dict[str, nn.Module] = dict(model.named_modules())
    kinds = Counter(type(module) for module in modules.values())
    blocks = tuple(
        f"{path}."
        for path, module in modules.items()
        if path.rpartition(".")[2].isdigit()
        and kinds[type(module)] > 1
        and not isinstance(module, nn.Sequential)
    )
    outside = {path: module for path, module in modules.items() if not path.startswith(blocks)}
    layers = {path: module for path, module in outside.items() if _is_layer(module)}
    tables = {p for m in modules.values() if isinstance(m, _TABLES) for p in m.parameters()}
    found: list[nn.Module] = [m for m in modules.values() if isinstance(m, LinearCrossEntropy)]
    found += [layer for layer in layers.values() if not tables.isdisjoint(layer.parameters())]
    with contextlib.suppress(AttributeError, NotImplementedError):  # As `transformers` tells it.
        found += filter(None, [model.get_output_embeddings()])
    for head in outside:
        if _HEAD.fullmatch(head.rpartition(".")[2]):
            found += [m for path, m in layers.items() if f"{path}.".startswith(f"{head}.")][-1:]
    return found or [*layers.values()][-1:]


def find_matrices(model: nn.Module) -> tuple[dict[str, StackShape], set[str]]:
    """By name, all that Muon could take, and those of them that it takes unless told otherwise."""
    left_out = {p for layer in _output_layers(model) for p in layer.parameters()}
    shapes: dict[Tensor, StackShape] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        layer, own = _holder(model, name)
        is_kernel = isinstance(layer, _CONVOLUTIONS)
        if matrices := as_matrices(parameter, is_kernel):
            shapes.setdefault(parameter, matrices)
            is_padded = 1 in (matrices[1:] if is_kernel else parameter.shape[:3])
            is_by_element = isinstance(layer, (*_TABLES, nn.LayerNorm, nn.RMSNorm))
            if is_padded or is_by_element or _NO_PRODUCT.search(own.lower()):
                left_out.add(parameter)
    named = {name: p for name, p in model.named_parameters() if p in shapes}
    return {n: shapes[p] for n, p in named.items()}, {n for n in named if named[n] not in left_out}
