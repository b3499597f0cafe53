"""Converts weights from and to a model's own file format, if it has one.

A `transformers` model has that library's format. Any other model can declare one with these
optional attributes:

- `weight_map`: rules that convert between the file's tensors and the model's.
- `base_prefix`: a prefix of the rules' `file` names, such as `bert.`. A checkpoint of the model
  without its head lacks that prefix, so it is added to the names if no rule matches otherwise.
- `read_files(folder, source)`: checks the folder of `init_from`, and may return its tensors.
- `write_files(folder, dtype)`: writes the files that go beside the weights, such as a config.
- `adapter_config`: more entries for the `adapter_config.json` of a LoRA export.
"""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from oarlock.checkpoint.weights.lazy import LazyWeights, lazy_tensors
from oarlock.checkpoint.weights.sources import TensorWeights, WeightSource, adapter_as_model_error
from oarlock.checkpoint.weights.transformers_format import (
    TransformersFormat,
    has_transformers_format,
)
from oarlock.checkpoint.weights.weight_map import MappedWeights, matches_any_file_name
from oarlock.settings.blocks import Signature
from oarlock.settings.schema.weight_rules import WeightRule, parse_weight_rules


def has_own_file_format(model: object) -> bool:
    """Returns whether an export of the model is more than its plain `state_dict`."""
    declares_format = bool(getattr(model, "weight_map", None)) or hasattr(model, "write_files")
    return declares_format or has_transformers_format(model)


def import_weights(
    model: object, names: Collection[str], weights: WeightSource, folder: Path | None, source: str
) -> WeightSource:
    """Returns a file's weights under the model's names, converted from its format if need be.

    Args:
        model: The model.
        names: The keys of its `state_dict`.
        weights: The file's weights, under either the model's names or those of its file format.
        folder: The local folder of the file, if the user named a folder or a model on the Hub.
        source: The path or the name that the user gave.
    """
    hf_format = TransformersFormat.of(model)
    file_names = weights.meta_tensors.keys()
    known_count = sum(name in names for name in file_names)
    if known_count == len(file_names):
        return weights
    # If most of the file's names are the model's, the file is taken to need no conversion. That
    # does not hold for `transformers`, which may fuse or rename only a few weights.
    if hf_format is None and 2 * known_count > len(file_names):
        return weights

    if any(".lora_A." in name and name not in names for name in file_names):
        raise adapter_as_model_error(source)
    if hf_format is not None:
        original_vocab_size = max(getattr(model, "grown_weights", {}).values(), default=None)
        return hf_format.import_weights(weights, original_vocab_size)
    if folder is not None and hasattr(model, "read_files"):
        tensors = model.read_files(folder, source)
        if tensors is not None:
            return TensorWeights(tensors)

    rules = _weight_map_of(model)
    if matches_any_file_name(rules, weights):
        return MappedWeights(weights, rules, to_model=True)
    if prefix := getattr(model, "base_prefix", None):
        # A model that was saved without its head has names without the prefix.
        unprefixed = lazy_tensors(weights)
        prefixed = LazyWeights({prefix + name: tensor for name, tensor in unprefixed.items()})
        if matches_any_file_name(rules, prefixed):
            return MappedWeights(prefixed, rules, to_model=True)
    return weights


@dataclass(frozen=True)
class ModelFiles:
    """Gives an export the model's own format: its tensors' names, and the files beside them.

    Attributes:
        model: The model, or None if the export could not build it.
        task: The user's task, which may have files of its own to write, or None.
        hf_format: The file format of a `transformers` model, or None for any other model.
        tokenizer: The folder in which the run has saved a tokenizer, if it has. The export copies
            that tokenizer unless the model or the task writes one.
    """

    model: object
    task: object
    hf_format: TransformersFormat | None = None
    tokenizer: Path | None = None

    @classmethod
    def of(cls, model: object, task: object, tokenizer: Path | None) -> "ModelFiles":
        """Returns the format of a model that has been built."""
        return cls(model, task, TransformersFormat.of(model), tokenizer)

    def adapter_rules(self) -> list[WeightRule]:
        """Returns the weight map that gives layers their names in the base model of an adapter."""
        if self.hf_format is None:
            return _weight_map_of(self.model)
        strip_prefix = {"file": "{name...}", "model": self.hf_format.prefix + "{name...}"}
        return parse_weight_rules([strip_prefix])

    def adapter_config(self) -> dict[str, object]:
        """Returns the config entries by which `peft` finds the class of an adapter's base model."""
        if declared := getattr(self.model, "adapter_config", None):
            return dict(declared)
        return self.hf_format.adapter_config() if self.hf_format else {}

    def export_weights(
        self, weights: WeightSource, canonical_names: Mapping[str, str]
    ) -> WeightSource:
        """Returns the weights under the format's names, with a tied weight only once.

        `canonical_names` maps each name to the first name of the same tensor. The argument
        `weights` may be changed in place: if the model has a weight map, it keeps only the first
        name of each tied weight.
        """
        if self.hf_format is not None:
            return self.hf_format.export_weights(weights, canonical_names)
        rules = _weight_map_of(self.model)
        if not rules:
            return weights
        weights.meta_tensors = {
            name: meta
            for name, meta in weights.meta_tensors.items()
            if canonical_names.get(name, name) == name
        }
        return MappedWeights(weights, rules, to_model=False)

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes the model's files, then the task's, then the tokenizer if there is none yet."""
        for owner in (self.hf_format or self.model, self.task):
            write = getattr(owner, "write_files", None)
            if write is None:
                continue
            if "dtype" in Signature(write).parameters:
                write(folder, dtype=dtype)
            else:
                write(folder)
        if self.tokenizer and self.tokenizer.is_dir() and not any(folder.glob("tokenizer*")):
            shutil.copytree(
                self.tokenizer, folder, dirs_exist_ok=True, copy_function=shutil.copyfile
            )


def _weight_map_of(model: object) -> list[WeightRule]:
    """Returns the validated rules of the model's `weight_map` attribute, which may be absent."""
    rules = getattr(model, "weight_map", None) or ()
    return parse_weight_rules(list(rules), type(model).__name__)
