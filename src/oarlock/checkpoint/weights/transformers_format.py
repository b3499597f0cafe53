"""Reads and writes the weights and configs of `transformers` models, in that library's format.

A model's files often have other names and shapes than its `state_dict`. The library's own code
converts between the two, but on `lazy` tensors, so that no rank has to load the whole model.
"""

import contextlib
import copy
import functools
import importlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oarlock import compat, secrets
from oarlock.checkpoint.weights.adapters import PEFT_PREFIX
from oarlock.checkpoint.weights.lazy import LazyWeights, lazy_tensors
from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.io.transformers_models import is_transformers_model

# Each `task_type` of `peft`, with the table in which `transformers` lists that task's models.
_PEFT_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}


def has_transformers_format(module: Any) -> bool:
    """Returns whether the user's module is stored in the format of `transformers`.

    That holds for a wrapper whose `library_model` attribute names a `transformers` model within it.
    It also holds for a `transformers` model itself, unless the model declares another format with
    `weight_map` or `write_files`.
    """
    if getattr(module, "library_model", None):
        return True
    declares_format = hasattr(module, "weight_map") or hasattr(module, "write_files")
    if declares_format or not is_transformers_model(module):
        return False
    try:
        module.config.to_json_string()
    except TypeError:  # The library could not save this model either.
        return False
    return True


class TransformersFormat:
    """The file format of one `transformers` model.

    Args:
        model: The `PreTrainedModel`.
        prefix: If the run's model wraps `model`, what the wrapper's `state_dict` puts before each
            of `model`'s keys, such as `inner.`.
        saved_description: What `describe` returned in training. If it is given, `model` is not the
            trained model but a stand-in, which serves only to look up the library's conversions.
    """

    def __init__(
        self, model: Any, prefix: str = "", saved_description: Mapping[str, Any] | None = None
    ) -> None:
        self.model = model
        self.prefix = prefix
        self._saved_description = saved_description
        # FSDP replaces a model's class with a subclass of its own, which is skipped here.
        self._model_class: Any = next(
            cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP")
        )

    @classmethod
    def of(cls, module: object) -> "TransformersFormat | None":
        """Returns the format of the user's module, or None unless `has_transformers_format`."""
        if attribute := getattr(module, "library_model", None):
            return cls(getattr(module, attribute), f"{attribute}.")
        return cls(module) if has_transformers_format(module) else None

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], scratch_folder: Path
    ) -> "TransformersFormat":
        """Recreates the format from the result of `describe`, with a model on the meta device.

        The config is written to the empty `scratch_folder`, so that the library parses it itself.
        """
        transformers = import_extra("transformers", "text", "Exporting a transformers model")
        model_class = getattr(transformers, description["base"] or "", None)
        (scratch_folder / "config.json").write_text(description["config"], "utf-8")
        with torch.device("meta"), _silence_transformers():
            if model_class is None:
                model = transformers.PreTrainedModel(transformers.PreTrainedConfig())
            else:
                model = model_class(model_class.config_class.from_pretrained(scratch_folder))
        return cls(model, description["prefix"], description)

    def describe(self) -> dict[str, Any]:
        """Returns what a checkpoint stores, so that an export can work without building the model.

        That is `_description` without secrets, and under `source` the path or hub name of the
        model.
        """
        placeholders = secrets.placeholders(secrets.DISTINCT_LENGTH)
        description = secrets.redact(dict(self._description()), placeholders)
        source = self.model.name_or_path
        if source and Path(source).is_dir():
            source = str(Path(source).resolve())
        return description | {"source": secrets.with_references(source)}

    def _description(self) -> Mapping[str, Any]:
        """Returns the plain facts that an export needs, under the keys that checkpoints store.

        - `class`, `module`: The name of the model's class, and of the module that defines it.
        - `base`: The name of the first class in the model's MRO that comes with `transformers`, if
          any.
        - `prefix`: The `prefix` of this object.
        - `config`, `generation`: The config and the generation config, if any, as JSON text.
        - `tied`: The name of each tied weight, with the name of the weight that it is tied to.
        - `ignored`: The names of the weights that the library does not save.
        - `task`: The model's `task_type` in `peft`, if it has one.
        """
        if self._saved_description is not None:
            return self._saved_description
        model = self.model
        # The user's own class may extend one of the library's, and then has the same conversions.
        bases = [cls for cls in self._model_class.__mro__ if _is_library_class(cls)]
        has_base = bool(bases) and _is_library_class(type(model.config))
        generation = model.generation_config.to_json_string() if model.can_generate() else None
        return {
            "class": self._model_class.__name__,
            "module": self._model_class.__module__,
            "base": bases[0].__name__ if has_base else None,
            "prefix": self.prefix,
            "config": model.config.to_json_string(),
            "generation": generation,
            "tied": model.get_expanded_tied_weights_keys(all_submodels=True),
            "ignored": sorted(compat.transformers_keys_ignored_on_save(model)),
            "task": self._peft_task_type(),
        }

    def import_weights(self, weights: WeightSource, file_vocab_size: int | None) -> WeightSource:
        """Returns a file's weights as `from_pretrained` converts them, under the model's names.

        Give `file_vocab_size` if the model's vocabulary has grown beyond that of the file.
        """
        config = copy.deepcopy(self.model.config)
        if file_vocab_size is not None:
            config.get_text_config().vocab_size = file_vocab_size
        try:
            with _silence_transformers(), torch.random.fork_rng([]), torch.device("cpu"):
                loaded, report = self._model_class.from_pretrained(
                    None,
                    config=config,
                    state_dict=lazy_tensors(weights),
                    dtype=torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                )
        except Exception as error:  # Each model has checks of its own, which may raise anything.
            raise InputError(f"transformers cannot load them: {first_line(error)}.") from error
        state: dict[str, Tensor] = loaded.state_dict()
        tensors = {name: state[name] for name in state if name not in report["missing_keys"]}
        # Weights that do not fit get placeholders, so that `init_from` can report them.
        for name, file_shape, _ in report["mismatched_keys"]:
            tensors[name] = torch.empty(file_shape, device="meta")
        for name in report["unexpected_keys"]:
            tensors[name] = torch.empty(0, device="meta")
        return LazyWeights({self.prefix + name: tensor for name, tensor in tensors.items()})

    def export_weights(
        self, weights: WeightSource, canonical_names: Mapping[str, str]
    ) -> WeightSource:
        """Returns the tensors that `save_pretrained` would write.

        `canonical_names` maps each name to the first name of the same tensor. A weight that the
        library calls tied is left out only if it really was tied in the run.
        """
        loading = importlib.import_module("transformers.core_model_loading")
        description = self._description()
        tied_to = description["tied"]
        state = {}
        for name, tensor in lazy_tensors(weights).items():
            inner_name = name.removeprefix(self.prefix)
            if inner_name in description["ignored"]:
                continue
            if inner_name in tied_to:
                original = self.prefix + tied_to[inner_name]
                if canonical_names.get(name) == canonical_names.get(original):
                    continue
            state[inner_name] = tensor
        return LazyWeights(loading.revert_weight_conversion(self.model, state))

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes `config.json`, and `generation_config.json` if the model can generate."""
        description = self._description()
        config = json.loads(description["config"])
        config.pop("transformers_weights", None)  # It names the weights file of the source.
        config["dtype"] = str(dtype).removeprefix("torch.")
        config["architectures"] = [description["class"]]
        text = json.dumps(config, indent=2, sort_keys=True) + "\n"
        (folder / "config.json").write_text(text, "utf-8")
        if description["generation"]:
            (folder / "generation_config.json").write_text(description["generation"], "utf-8")

    def adapter_config(self) -> dict[str, object]:
        """Returns the config entries by which `peft` finds the class of an adapter's base model."""
        description = self._description()
        if description["task"]:
            return {"task_type": description["task"]}
        mapping = {
            "base_model_class": description["class"],
            "parent_library": description["module"],
        }
        return {"auto_mapping": mapping}

    def peft_name(self, layer: str) -> str | None:
        """Returns the name to store a layer's adapter under, or None if `peft` could not load it.

        On loading an adapter, `peft` applies the renamings that `transformers` has for the model's
        files. If those would change the layer's name, this looks for a name that they turn into it.
        """
        loading = importlib.import_module("transformers.core_model_loading")
        renamings = [rule for rule in self._conversions if isinstance(rule, loading.WeightRenaming)]

        def rename(name: str, rules: list[Any]) -> str:
            return loading.rename_source_key(name, rules, [])[0]

        name = f"{PEFT_PREFIX}{layer}.lora_A.weight"
        if not name.endswith(rename(name, renamings)):
            inverses = [rule.reverse_transform() for rule in reversed(renamings)]
            stored_name = rename(name, inverses)
            if rename(stored_name, renamings) != name:
                return None
            name = stored_name
        return name.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight")

    @functools.cached_property
    def _conversions(self) -> list[Any]:
        """The library's rules for converting this model's files to its `state_dict`."""
        mapping = importlib.import_module("transformers.conversion_mapping")
        return list(mapping.get_model_conversion_mapping(self.model, add_legacy=False))

    def _peft_task_type(self) -> str | None:
        """Returns the `task_type` under which `peft` would load exactly this class, if any."""
        transformers = sys.modules["transformers"]
        for task_type, table in _PEFT_TASKS.items():
            task_class = getattr(transformers, table).get(type(self.model.config), None)
            if task_class is self._model_class:
                return task_type
        return None


def _is_library_class(cls: type) -> bool:
    """Returns whether a class belongs to one of the models that come with `transformers`."""
    return cls.__module__.startswith("transformers.models.")


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Turns off the library's warnings and progress bars.

    Oarlock reports missing weights itself, and a bar has nothing to show while tensors are lazy.
    """
    logging = importlib.import_module("transformers.utils.logging")
    with contextlib.ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
