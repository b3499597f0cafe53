"""Converts the weights of a LoRA run: merged into the model's, or as an adapter for `peft`.

A checkpoint stores an adapter's two matrices beside the weight that they adapt. For `proj.weight`,
they are `proj.lora_a` (the down projection) and `proj.lora_b` (the up projection).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import secrets
from oarlock.checkpoint.metadata import LoraMetadata, RunMetadata
from oarlock.checkpoint.weights.sources import TensorWeights, WeightSource
from oarlock.checkpoint.weights.weight_map import MappedWeights, rule_for_model_name
from oarlock.errors import InputError
from oarlock.nn.lora import DOWN, UP
from oarlock.settings.schema.weight_rules import WeightRule

PEFT_CONFIG = "adapter_config.json"
PEFT_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def is_adapter_weight(name: str) -> bool:
    """Returns whether a `state_dict` key names one of an adapter's two matrices."""
    return name.rpartition(".")[2] in (DOWN, UP)


class MergedWeights(WeightSource):
    """A LoRA run's weights with each adapter added to its layer, as a model without LoRA has them.

    Args:
        source: The weights, with the adapters' matrices among them.
        layers: The `layers` of the checkpoint's `LoraMetadata`.
    """

    def __init__(self, source: WeightSource, layers: Mapping[str, Mapping[str, Any]]) -> None:
        self._source = source
        self._layers = layers
        self.meta_tensors = {
            name: meta for name, meta in source.meta_tensors.items() if not is_adapter_weight(name)
        }

    def read(self, name: str) -> Tensor:
        """Returns the weight, plus `scale * up @ down` if it has an adapter."""
        weight = self._source.read(name)
        adapter = self._layers.get(name)
        if adapter is None:
            return weight
        up, down = _read_adapter(self._source, name)
        factors = (down.T, up.T) if adapter["is_transposed"] else (up, down)
        return torch.addmm(weight, *factors, alpha=adapter["scale"])


def convert_to_peft(
    source: WeightSource,
    metadata: RunMetadata,
    rules: Sequence[WeightRule],
    peft_name: Callable[[str], str | None] | None,
) -> tuple[WeightSource, dict[str, object]]:
    """Returns the tensors of a `peft` adapter, and the content of its `adapter_config.json`.

    Args:
        source: The weights of a run with LoRA.
        metadata: The metadata of the run's checkpoint.
        rules: A weight map that gives the layers the names that they have in the base model.
        peft_name: `TransformersFormat.peft_name` for a `transformers` model, and otherwise None.
    """
    lora = metadata["lora"]
    assert lora is not None
    tensors: dict[str, Tensor] = {}
    target_modules = []
    for name in lora["layers"]:
        up, down = _read_adapter(source, name)
        # If the base model splits a fused layer, each part gets its rows of `up` and all of `down`.
        for base_name, up_rows in _to_base_names(name, up, rules).items():
            module = base_name.removesuffix(".weight")
            stored_as = peft_name(module) if peft_name else module
            if stored_as is None:
                raise _peft_error(f"it renames the adapter of {module}, and then misses it")
            target_modules.append(module)
            tensors[f"{stored_as}.lora_A.weight"] = down
            tensors[f"{stored_as}.lora_B.weight"] = up_rows

    fully_trained: dict[str, Tensor] = {}
    for name in _weights_of_trained_modules(lora, metadata["names"], source):
        fully_trained |= _to_base_names(name, source.read(name), rules)
    modules_to_save = list(dict.fromkeys(map(_module_of, fully_trained)))
    if not rules:
        _check_unambiguous(modules_to_save, metadata["names"])
    tensors |= fully_trained

    adapter = next(iter(lora["layers"].values()))  # All adapters have the same settings.
    rank = len(down)
    base = lora["base"]
    if base is None and metadata.get("library"):  # The user's script loaded the weights.
        base = metadata["library"]["source"] or None
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": None if base is None else secrets.resolve_references(base),
        "revision": None if base is None else metadata.get("pins", {}).get(base),
        "r": rank,
        "lora_alpha": adapter["scale"] * rank,
        "lora_dropout": adapter["dropout"],
        "fan_in_fan_out": adapter["is_transposed"],
        "target_modules": target_modules,
        "modules_to_save": modules_to_save or None,
        "inference_mode": True,
    }
    return TensorWeights({PEFT_PREFIX + name: tensor for name, tensor in tensors.items()}), config


def _weights_of_trained_modules(
    lora: LoraMetadata, all_names: Collection[str], source: WeightSource
) -> list[str]:
    """Returns the names of all tensors of the modules that were trained without adapters.

    `peft` stores such a module, a new head for example, whole (`modules_to_save`). So a module that
    was only partly trained is an error.
    """
    is_trained = lora["is_trained"]
    names = []
    for name in is_trained:
        if not is_trained[name] or is_adapter_weight(name):
            continue
        module_prefix = _sibling(name, "")
        in_module = [other for other in all_names if other.startswith(module_prefix)]
        if any(is_adapter_weight(other) or not is_trained.get(other, True) for other in in_module):
            raise _peft_error(f"{name} was trained, but the rest of its module was not")
        names += [other for other in in_module if other in source.meta_tensors]
    return list(dict.fromkeys(names))


def _check_unambiguous(modules_to_save: list[str], all_names: Collection[str]) -> None:
    """Raises if the path of a module to save is a suffix of the path of another module.

    `peft` matches `modules_to_save` by suffix, so `head` would also match `lm_head`.
    """
    other_modules = {_module_of(name) for name in all_names} - set(modules_to_save)
    for other in other_modules:
        match = next((module for module in modules_to_save if other.endswith(module)), None)
        if match:
            raise _peft_error(
                f"it finds modules by their endings, and would take {other} for {match}"
            )


def _to_base_names(name: str, tensor: Tensor, rules: Sequence[WeightRule]) -> dict[str, Tensor]:
    """Returns a tensor under the base model's name for it, or split by rows under several names."""
    rule = rule_for_model_name(name, rules)
    if rule is None:
        return {name: tensor}
    if rule.transpose or rule.stack or rule.dim or len(rule.model) > 1:
        raise _peft_error(f"the base model holds {name} in another shape")
    mapped = MappedWeights(TensorWeights({name: tensor}), [rule], to_model=False)
    return {base_name: mapped.read(base_name) for base_name in mapped.meta_tensors}


def _read_adapter(source: WeightSource, weight_name: str) -> tuple[Tensor, Tensor]:
    """Returns the up and the down matrix of a weight's adapter."""
    return source.read(_sibling(weight_name, UP)), source.read(_sibling(weight_name, DOWN))


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _sibling(name: str, attribute: str) -> str:
    """Returns the `state_dict` key of another attribute of the same module."""
    return f"{_module_of(name)}.{attribute}".lstrip(".")


def _peft_error(cause: str) -> InputError:
    return InputError(f"peft cannot take this run as an adapter: {cause}. Export it merged.")
