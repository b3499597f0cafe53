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

from oarlock import compat, secrets
from oarlock.checkpoint.weights.adapters import PEFT_PREFIX
from oarlock.checkpoint.weights.lazy import LazyWeights, lazy_tensors
from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.errors import InputError, first_line
from oarlock.extras import import_extra
from oarlock.io.transformers_models import is_transformers_model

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


class TransformersFormat:
    """A model of the library, which is the run's model or all that it wraps."""

    def __init__(
        self, model: Any, prefix: str = "", saved: Mapping[str, Any] | None = None
    ) -> None:
        """With `saved`, from `described`, the model only stands in for the one that was trained."""
        self.model = model
        self.prefix = prefix
        self._saved = saved
        # FSDP gives a model a class of its own.
        self._kind: Any = next(k for k in type(model).__mro__ if not k.__name__.startswith("FSDP"))

    @classmethod
    def of(cls, module: Any) -> "TransformersFormat | None":
        """A wrapper names the attribute that has it in `library_model`."""
        if name := getattr(module, "library_model", None):
            return cls(getattr(module, name), f"{name}.")
        has_own_layout = hasattr(module, "weight_map") or hasattr(module, "write_files")
        if has_own_layout or not is_transformers_model(module):
            return None
        try:
            module.config.to_json_string()
        except TypeError:  # The library could not save it either.
            return None
        return cls(module)

    def _facts(self) -> Mapping[str, Any]:
        if self._saved is not None:
            return self._saved
        model = self.model
        # The user's own class may extend one of the library's, whose conversions it then has.
        bases = [k for k in self._kind.__mro__ if k.__module__.startswith("transformers.models.")]
        has_base = bases and type(model.config).__module__.startswith("transformers.models.")
        return {
            "class": self._kind.__name__,
            "module": self._kind.__module__,
            "base": bases[0].__name__ if has_base else None,
            "prefix": self.prefix,
            "config": model.config.to_json_string(),
            "generation": model.generation_config.to_json_string()
            if model.can_generate()
            else None,
            "tied": model.get_expanded_tied_weights_keys(all_submodels=True),
            "ignored": sorted(compat.transformers_keys_ignored_on_save(model)),
            "task": self._peft_task(),
        }

    def describe(self) -> dict[str, Any]:
        """Returns what an export needs, if it cannot build the model from the run's settings."""
        facts = secrets.redact(dict(self._facts()), secrets.placeholders(secrets.DISTINCT_LENGTH))
        source = self.model.name_or_path
        if source and Path(source).is_dir():
            source = str(Path(source).resolve())
        return facts | {"source": secrets.with_references(source)}

    @classmethod
    def from_description(cls, described: Mapping[str, Any], folder: Path) -> "TransformersFormat":
        """Builds it without memory. The library reads its own JSON, from that empty folder."""
        library = import_extra("transformers", "text", "Exporting a transformers model")
        kind = getattr(library, described["base"] or "", None)
        (folder / "config.json").write_text(described["config"], "utf-8")
        with torch.device("meta"), _quiet():
            if kind is None:
                model = library.PreTrainedModel(library.PreTrainedConfig())
            else:
                model = kind(kind.config_class.from_pretrained(folder))
        return cls(model, described["prefix"], described)

    def _peft_task(self) -> str | None:
        library = sys.modules["transformers"]
        for task, mapping in _PEFT_TASKS.items():
            if getattr(library, mapping).get(type(self.model.config), None) is self._kind:
                return task
        return None

    def adapter_config(self) -> dict[str, Any]:
        facts = self._facts()
        if facts["task"]:
            return {"task_type": facts["task"]}
        kind = {"base_model_class": facts["class"], "parent_library": facts["module"]}
        return {"auto_mapping": kind}

    def peft_name(self, layer: str) -> str | None:
        """Returns the name under which `peft` finds that layer's adapter, if there is one.

        `peft` renames an adapter's tensors as the library does a file's, which spoils a few names.
        """
        loading = importlib.import_module("transformers.core_model_loading")
        forward = [rule for rule in self._conversions if isinstance(rule, loading.WeightRenaming)]
        name = f"{PEFT_PREFIX}{layer}.lora_A.weight"
        if not name.endswith(loading.rename_source_key(name, forward, [])[0]):
            backward = [rule.reverse_transform() for rule in reversed(forward)]
            on_disk = loading.rename_source_key(name, backward, [])[0]
            if loading.rename_source_key(on_disk, forward, [])[0] != name:
                return None
            name = on_disk
        return name.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight")

    @functools.cached_property
    def _conversions(self) -> list[Any]:
        mapping = importlib.import_module("transformers.conversion_mapping")
        return list(mapping.get_model_conversion_mapping(self.model, add_legacy=False))

    def import_weights(self, weights: WeightSource, vocabulary: int | None) -> WeightSource:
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

    def export_weights(self, weights: WeightSource, firsts: Mapping[str, str]) -> WeightSource:
        """Returns what `save_pretrained` would write. `firsts` has a tied weight's first name."""
        loading = importlib.import_module("transformers.core_model_loading")
        facts = self._facts()
        tied = facts["tied"]
        state = {}
        for name, tensor in lazy_tensors(weights).items():
            inner = name.removeprefix(self.prefix)
            is_copy = inner in tied and firsts.get(name) == firsts.get(self.prefix + tied[inner])
            if not is_copy and inner not in facts["ignored"]:
                state[inner] = tensor
        return LazyWeights(loading.revert_weight_conversion(self.model, state))

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        facts = self._facts()
        config = json.loads(facts["config"])
        config.pop("transformers_weights", None)
        config["dtype"] = str(dtype).removeprefix("torch.")
        config["architectures"] = [facts["class"]]
        text = json.dumps(config, indent=2, sort_keys=True) + "\n"
        (folder / "config.json").write_text(text, "utf-8")
        if facts["generation"]:
            (folder / "generation_config.json").write_text(facts["generation"], "utf-8")
