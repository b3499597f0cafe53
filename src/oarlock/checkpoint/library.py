"""Has `transformers` convert the weights of its own models, and write their configs."""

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

from oarlock import secrets
from oarlock.checkpoint.lazy import LazyWeights, lazy_tensors
from oarlock.checkpoint.weights import Weights
from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.system.libraries import is_library_model

_PEFT_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Oarlock reports missing weights itself, and nothing is read yet for a bar to show."""
    logging = importlib.import_module("transformers.utils.logging")
    with contextlib.ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


class LibraryModel:
    """A model of the library, which is the run's model or all that it wraps."""

    def __init__(self, model: Any, prefix: str = "") -> None:
        self.model = model
        self.prefix = prefix
        # FSDP gives a model a class of its own.
        self._kind: Any = next(k for k in type(model).__mro__ if not k.__name__.startswith("FSDP"))

    @classmethod
    def of(cls, module: Any) -> "LibraryModel | None":
        """A wrapper names the attribute that has it in `library_model`."""
        if name := getattr(module, "library_model", None):
            return cls(getattr(module, name), f"{name}.")
        has_own_layout = hasattr(module, "weight_map") or hasattr(module, "write_files")
        return cls(module) if is_library_model(module) and not has_own_layout else None

    def described(self) -> dict[str, Any] | None:
        """Returns what an export needs, if it cannot build the model from the run's settings."""
        if not self._kind.__module__.startswith("transformers."):
            return None
        found = {"class": self._kind.__name__, "prefix": self.prefix}
        found["config"] = self.model.config.to_json_string(use_diff=False)
        if self.model.can_generate():
            found["generation"] = self.model.generation_config.to_json_string()
        return secrets.redacted(found, secrets.placeholders(secrets.DISTINCT_LENGTH))

    @classmethod
    def from_description(cls, described: Mapping[str, Any], folder: Path) -> "LibraryModel":
        """Builds it without memory. The library reads its own JSON, from that empty folder."""
        library = import_extra("transformers", "text", "Exporting a transformers model")
        kind = getattr(library, described["class"])
        (folder / "config.json").write_text(described["config"], "utf-8")
        with torch.device("meta"), _quiet():
            model = kind(library.AutoConfig.from_pretrained(folder, trust_remote_code=False))
        if "generation" in described:
            generation = json.loads(described["generation"])
            model.generation_config = library.GenerationConfig.from_dict(generation)
        return cls(model, described["prefix"])

    def adapter_config(self) -> dict[str, Any]:
        library = sys.modules["transformers"]
        for task, mapping in _PEFT_TASKS.items():
            if getattr(library, mapping).get(type(self.model.config), None) is self._kind:
                return {"task_type": task}
        kind = {"base_model_class": self._kind.__name__, "parent_library": self._kind.__module__}
        return {"auto_mapping": kind}

    def adapter_name(self, name: str) -> str:
        """`peft` renames an adapter's tensors as the library does a file's, which spoils a few."""
        loading = importlib.import_module("transformers.core_model_loading")
        forward = [rule for rule in self._conversions if isinstance(rule, loading.WeightRenaming)]
        if loading.rename_source_key(name, forward, [])[0] == name:
            return name
        backward = [rule.reverse_transform() for rule in reversed(forward)]
        on_disk = loading.rename_source_key(name, backward, [])[0]
        return on_disk if loading.rename_source_key(on_disk, forward, [])[0] == name else name

    @functools.cached_property
    def _conversions(self) -> list[Any]:
        mapping = importlib.import_module("transformers.conversion_mapping")
        return list(mapping.get_model_conversion_mapping(self.model, add_legacy=False))

    def imported(self, weights: Weights, vocabulary: int | None) -> Weights:
        """Returns a file's weights as `from_pretrained` takes them, under the module's names.

        `vocabulary` is the file's, if the model's has grown since.
        """
        config = copy.deepcopy(self.model.config)
        if vocabulary is not None:
            config.get_text_config().vocab_size = vocabulary
        try:
            with _quiet(), torch.random.fork_rng([]), torch.device("cpu"):
                loaded, report = self._kind.from_pretrained(
                    None,
                    config=config,
                    state_dict=lazy_tensors(weights),
                    dtype=torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                )
        except Exception as error:  # Each model has checks of its own.
            raise InputError(f"transformers cannot load them: {first_line(error)}.") from error
        state: dict[str, Tensor] = loaded.state_dict()
        found = {name: state[name] for name in state if name not in report["missing_keys"]}
        # These two kinds are only there to be reported.
        for name, shape, _ in report["mismatched_keys"]:
            found[name] = torch.empty(shape, device="meta")
        for name in report["unexpected_keys"]:
            found[name] = torch.empty(0, device="meta")
        return LazyWeights({self.prefix + name: tensor for name, tensor in found.items()})

    def exported(self, weights: Weights, firsts: Mapping[str, str]) -> Weights:
        """Returns what `save_pretrained` would write. `firsts` has a tied weight's first name."""
        loading = importlib.import_module("transformers.core_model_loading")
        tied = self.model.get_expanded_tied_weights_keys(all_submodels=True)
        ignored = set(getattr(self.model, "_keys_to_ignore_on_save", None) or ())
        state = {}
        for name, tensor in lazy_tensors(weights).items():
            inner = name.removeprefix(self.prefix)
            is_copy = inner in tied and firsts.get(name) == firsts.get(self.prefix + tied[inner])
            if not is_copy and inner not in ignored:
                state[inner] = tensor
        return LazyWeights(loading.revert_weight_conversion(self.model, state))

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(self.model.config)
        config.dtype = dtype
        config.architectures = [self._kind.__name__]
        config.save_pretrained(folder)
        if self.model.can_generate():
            # `save_pretrained` refuses settings that many published models have.
            self.model.generation_config.to_json_file(folder / "generation_config.json")
