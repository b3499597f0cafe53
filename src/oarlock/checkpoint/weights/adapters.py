"""The weights of a run with LoRA: merged into the model's, or as an adapter that `peft` loads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import secrets
from oarlock.checkpoint.weights.sources import TensorWeights, WeightSource
from oarlock.checkpoint.weights.weight_map import MappedWeights, rule_for
from oarlock.errors import InputError
from oarlock.nn.lora import DOWN, UP
from oarlock.settings.schema.weight_rules import WeightRule

PEFT_CONFIG = "adapter_config.json"
PEFT_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."


def _sibling(name: str, other: str) -> str:
    return f"{name.rpartition('.')[0]}.{other}".lstrip(".")


def is_adapter_weight(name: str) -> bool:
    return name.rpartition(".")[2] in (DOWN, UP)


class MergedWeights(WeightSource):
    """`layers` has what a checkpoint notes of each adapter, by the name of its layer's weight."""

    def __init__(self, source: WeightSource, layers: Mapping[str, Any]) -> None:
        self._source = source
        self._layers = layers
        self.meta_tensors = {
            name: form for name, form in source.meta_tensors.items() if not is_adapter_weight(name)
        }

    def read(self, name: str) -> Tensor:
        weight = self._source.read(name)
        if (adapter := self._layers.get(name)) is None:
            return weight
        up, down = (self._source.read(_sibling(name, part)) for part in (UP, DOWN))
        factors = (down.T, up.T) if adapter["is_transposed"] else (up, down)
        return torch.addmm(weight, *factors, alpha=adapter["scale"])


def as_peft(
    source: WeightSource,
    run: Mapping[str, Any],
    rules: Sequence[WeightRule],
    peft_name: Callable[[str], str | None],
) -> tuple[WeightSource, dict[str, Any]]:
    """The tensors and the config. The rules give the layers the names of the base model's."""
    layers = run["lora"]["layers"]
    tensors = {}
    targets = []
    for name in layers:
        up, down = (source.read(_sibling(name, part)) for part in (UP, DOWN))
        # A fused layer's parts each take their rows of the one matrix, and all of the other.
        for path, rows in _renamed(name, up, rules).items():
            targets.append(path.removesuffix(".weight"))
            if (stored := peft_name(targets[-1])) is None:
                raise _no_adapter(f"it renames the adapter of {targets[-1]}, and then misses it")
            tensors[f"{stored}.lora_A.weight"] = down
            tensors[f"{stored}.lora_B.weight"] = rows
    whole: dict[str, Tensor] = {}
    for name in _of_trained_modules(run, source):
        whole |= _renamed(name, source.read(name), rules)
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in whole))
    for other in set() if rules else {n.rpartition(".")[0] for n in run["names"]} - set(modules):
        if taken := next((module for module in modules if other.endswith(module)), None):
            raise _no_adapter(
                f"it finds modules by their endings, and would take {other} for {taken}"
            )
    adapter = next(iter(layers.values()))
    rank = len(down)
    base = run["lora"]["base"]
    if base is None and run.get("library"):  # The user's script loaded the weights.
        base = run["library"]["source"] or None
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base and secrets.resolve_references(base),
        "revision": run.get("pins", {}).get(base),
        "r": rank,
        "lora_alpha": adapter["scale"] * rank,
        "lora_dropout": adapter["dropout"],
        "fan_in_fan_out": adapter["is_transposed"],
        "target_modules": targets,
        "modules_to_save": modules or None,
        "inference_mode": True,
    }
    return TensorWeights({PEFT_PREFIX + n: t for n, t in (tensors | whole).items()}), config


def _of_trained_modules(run: Mapping[str, Any], source: WeightSource) -> list[str]:
    """`peft` replaces whole modules."""
    is_trained = run["lora"]["is_trained"]
    found = []
    for name in (n for n, trained in is_trained.items() if trained and not is_adapter_weight(n)):
        inside = [n for n in run["names"] if n.startswith(_sibling(name, ""))]
        if any(is_adapter_weight(n) or not is_trained.get(n, True) for n in inside):
            raise _no_adapter(f"{name} was trained, but the rest of its module was not")
        found += [n for n in inside if n in source.meta_tensors]
    return list(dict.fromkeys(found))


def _renamed(name: str, tensor: Tensor, rules: Sequence[WeightRule]) -> dict[str, Tensor]:
    found = {name: tensor}
    if rule := rule_for(name, rules):
        if rule.transpose or rule.stack or rule.dim or len(rule.model) > 1:
            raise _no_adapter(f"the base model holds {name} in another shape")
        mapped = MappedWeights(TensorWeights(found), [rule], to_model=False)
        found = {new: mapped.read(new) for new in mapped.meta_tensors}
    return found


def _no_adapter(cause: str) -> InputError:
    return InputError(f"peft cannot take this run as an adapter: {cause}. Export it merged.")
