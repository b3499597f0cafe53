"""What a model may say of its own files: `weight_map`, `read_files` and `write_files`."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from oarlock.checkpoint.weights.lazy import LazyWeights, lazy_tensors
from oarlock.checkpoint.weights.sources import TensorWeights, WeightSource, adapter_error
from oarlock.checkpoint.weights.transformers_format import TransformersFormat
from oarlock.checkpoint.weights.weight_map import MappedWeights, takes_any
from oarlock.settings.blocks import Signature
from oarlock.settings.schema.weight_rules import WeightRule, parse_weight_rules


def has_own_file_format(model: Any) -> bool:
    has_own = bool(getattr(model, "weight_map", None)) or hasattr(model, "write_files")
    return has_own or TransformersFormat.of(model) is not None


def rules_of(model: Any) -> list[WeightRule]:
    return parse_weight_rules(list(getattr(model, "weight_map", None) or ()), type(model).__name__)


def import_weights(
    model: Any, names: Collection[str], weights: WeightSource, folder: Path | None, source: str
) -> WeightSource:
    """The weights under the model's `names`, whether the files have those or the mapped ones."""
    library = TransformersFormat.of(model)
    plain = sum(name in names for name in weights.meta_tensors)
    # The library may fuse or rename only a few of its weights.
    if plain == len(weights.meta_tensors) or (
        2 * plain > len(weights.meta_tensors) and library is None
    ):
        return weights
    if any(".lora_A." in name and name not in names for name in weights.meta_tensors):
        raise adapter_error(source)
    if library is not None:
        return library.import_weights(
            weights, max(getattr(model, "grown_weights", {}).values(), default=None)
        )
    reads = folder is not None and hasattr(model, "read_files")
    if reads and (tensors := model.read_files(folder, source)) is not None:
        return TensorWeights(tensors)
    rules = rules_of(model)
    if not takes_any(rules, weights) and (prefix := getattr(model, "base_prefix", None)):
        # A model that was saved without its head has names without the prefix.
        within = LazyWeights({prefix + name: t for name, t in lazy_tensors(weights).items()})
        weights = within if takes_any(rules, within) else weights
    return MappedWeights(weights, rules, to_model=True) if takes_any(rules, weights) else weights


@dataclass(frozen=True)
class ModelFiles:
    """A model that has a layout of its own for an export, and its task."""

    model: Any
    task: Any
    library: TransformersFormat | None = None
    tokenizer: Path | None = None
    """A folder with the tokenizer of a library's model, for when the task writes none."""

    @classmethod
    def of(cls, model: Any, task: Any, tokenizer: Path | None) -> "ModelFiles":
        return cls(model, task, TransformersFormat.of(model), tokenizer)

    def rules(self) -> list[WeightRule]:
        """Returns what gives layers the names that they have in the other library's model."""
        if self.library is None:
            return rules_of(self.model)
        return parse_weight_rules(
            [{"file": "{name...}", "model": self.library.prefix + "{name...}"}]
        )

    def adapter_config(self) -> dict[str, Any]:
        """Returns the entries by which `peft` finds the class of an adapter's base."""
        if own := getattr(self.model, "adapter_config", None):
            return dict(own)
        return self.library.adapter_config() if self.library else {}

    def mapped(self, weights: WeightSource, firsts: Mapping[str, str]) -> WeightSource:
        """Other libraries want a tied weight once. `firsts` has the first name of each."""
        if self.library is not None:
            return self.library.export_weights(weights, firsts)
        if not (rules := rules_of(self.model)):
            return weights
        weights.meta_tensors = {
            n: form for n, form in weights.meta_tensors.items() if firsts.get(n, n) == n
        }
        return MappedWeights(weights, rules, to_model=False)

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        for owner in (self.library or self.model, self.task):
            if (write := getattr(owner, "write_files", None)) is not None:
                write(
                    folder, **({"dtype": dtype} if "dtype" in Signature(write).parameters else {})
                )
        if self.tokenizer and self.tokenizer.is_dir() and not any(folder.glob("tokenizer*")):
            shutil.copytree(
                self.tokenizer, folder, dirs_exist_ok=True, copy_function=shutil.copyfile
            )
