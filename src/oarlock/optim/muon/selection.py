"""Chooses the parameters that Muon updates by default: the matrices of the hidden layers.

Embeddings, output layers, norms and biases are left to AdamW. They are recognised by the classes
and names of the model's modules, and a parameter group can overrule the choice with `orthogonal`.
"""

import contextlib
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn

from oarlock.nn import LinearCrossEntropy, Table

_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag, Table)
# The names of parameters that are looked up or added, and are not used in a matrix product.
_NOT_MULTIPLIED_NAME = re.compile(r"(^|_)(emb|embed\w*|pos|position\w*|pe|wpe|tokens?|bias)(_|$)")
_HEAD_NAME = re.compile(r"(.*_)?head|classifier|output|unembed\w*")


class StackShape(NamedTuple):
    """The shape of a tensor when it is read as a stack of matrices. A matrix is a stack of one."""

    stacked: int
    rows: int
    columns: int


def _stack_shape(tensor: Tensor, is_kernel: bool) -> StackShape | None:
    """Returns a tensor's shape as a stack of matrices, or None if Muon cannot update the tensor.

    A tensor of three dimensions is a stack, unless it is a convolution's kernel. Any other tensor
    is one matrix, with a row for each index of its first dimension.
    """
    if tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.numel():
        return None
    if tensor.ndim == 3 and not is_kernel:
        return StackShape(*tensor.shape)
    return StackShape(1, tensor.shape[0], math.prod(tensor.shape[1:]))


def _owning_layer(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Returns the layer that holds a parameter, and the parameter's name within that layer.

    A parameter behind a parametrization, such as `weight_norm`, stands for the computed weight.
    """
    name = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name)
    path, _, local_name = name.rpartition(".")
    return model.get_submodule(path), local_name


def _modules_outside_blocks(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Returns the modules that are not inside a repeated, numbered block such as `layers.3`."""
    class_counts = Counter(type(module) for module in modules.values())
    block_prefixes = tuple(
        f"{path}."
        for path, module in modules.items()
        if path.rpartition(".")[2].isdigit()
        and class_counts[type(module)] > 1
        and not isinstance(module, nn.Sequential)
    )
    return {path: m for path, m in modules.items() if not path.startswith(block_prefixes)}


def _output_layers(model: Any) -> list[nn.Module]:
    """Returns the model's output layers.

    These are each `LinearCrossEntropy`, the layers that are tied to an embedding, the result of
    `model.get_output_embeddings()`, and the last layer of each module with a name such as `head` or
    `classifier`. In a model with none of these, it is the last layer outside the repeated blocks.
    """
    modules: dict[str, nn.Module] = dict(model.named_modules())
    outside = _modules_outside_blocks(modules)
    layers = {p: m for p, m in outside.items() if isinstance(m, (nn.Linear, *_CONVOLUTIONS))}
    embeddings = {p for m in modules.values() if isinstance(m, _EMBEDDINGS) for p in m.parameters()}

    found: list[nn.Module] = [m for m in modules.values() if isinstance(m, LinearCrossEntropy)]
    found += [layer for layer in layers.values() if not embeddings.isdisjoint(layer.parameters())]
    with contextlib.suppress(AttributeError, NotImplementedError):
        declared = model.get_output_embeddings()  # Models of `transformers` have this method.
        if declared:
            found.append(declared)
    for head in outside:
        if _HEAD_NAME.fullmatch(head.rpartition(".")[2]):
            in_head = [m for path, m in layers.items() if f"{path}.".startswith(f"{head}.")]
            found += in_head[-1:]
    if not found:
        found += list(layers.values())[-1:]
    return found


def find_matrices(model: nn.Module) -> tuple[dict[str, StackShape], set[str]]:
    """Finds the parameters that Muon could update, and the ones that it updates by default.

    Returns:
        The stack shape of every parameter that Muon could update, by name, and the names of the
        hidden matrices among them.
    """
    excluded = {p for layer in _output_layers(model) for p in layer.parameters()}
    shapes: dict[Tensor, StackShape] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        layer, local_name = _owning_layer(model, name)
        is_kernel = isinstance(layer, _CONVOLUTIONS)
        shape = _stack_shape(parameter, is_kernel)
        if shape is None:
            continue
        shapes.setdefault(parameter, shape)
        # A dimension of size 1 marks a tensor that is shaped for broadcasting, or is a vector.
        has_unit_dimension = 1 in (shape[1:] if is_kernel else parameter.shape[:3])
        is_elementwise = isinstance(layer, (*_EMBEDDINGS, nn.LayerNorm, nn.RMSNorm))
        if has_unit_dimension or is_elementwise or _NOT_MULTIPLIED_NAME.search(local_name.lower()):
            excluded.add(parameter)
    candidates = {name: p for name, p in model.named_parameters() if p in shapes}
    hidden = {name for name, parameter in candidates.items() if parameter not in excluded}
    return {name: shapes[parameter] for name, parameter in candidates.items()}, hidden
