"""Makes Hugging Face `transformers` models work in a run, wherever they lie in the user's model.

Nothing here imports `transformers`. If the user's model needs it, it has been imported already.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from oarlock import compat
from oarlock.errors import InputError
from oarlock.io import pins
from oarlock.io.transformers_models import is_transformers_model

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def disable_caches_in_training(module: nn.Module) -> None:
    """Turns off key-value caches in training, because a recomputed block would fill them twice."""
    for model in filter(is_transformers_model, module.modules()):
        parameters = list(inspect.signature(model.forward).parameters)
        if "use_cache" in parameters:
            hook = functools.partial(_pass_use_cache_false, parameters.index("use_cache"))
            model.register_forward_pre_hook(hook, with_kwargs=True)
        elif "cache" in parameters and model.base_model is model:
            # XLM always makes a cache, so its layers are kept from getting it.
            for layer in list(model.modules())[1:]:
                layer.register_forward_pre_hook(_drop_cache_argument, with_kwargs=True)


def _pass_use_cache_false(
    position: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Sets `use_cache`, the argument at `position`, to False in a call that records gradients.

    A call that is handed a cache continues an earlier one, and is left alone.
    """
    is_given_a_cache = any(kwargs.get(name) is not None for name in _CACHE_ARGUMENTS)
    if is_given_a_cache or not torch.is_grad_enabled():
        return args, kwargs
    if position < len(args):
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, kwargs | {"use_cache": False}


def _drop_cache_argument(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Sets the keyword `cache` to None in a call that records gradients."""
    if torch.is_grad_enabled() and "cache" in kwargs:
        return args, kwargs | {"cache": None}
    return args, kwargs


def use_eager_experts(module: nn.Module) -> None:
    """Has mixtures of experts loop over their experts, because grouped products have no fp64."""
    model: Any
    for model in filter(is_transformers_model, module.modules()):
        if compat.transformers_experts_implementation(model) not in (None, "eager"):
            model.set_experts_implementation("eager")


def hide_fsdp(module: nn.Module) -> None:
    """Keeps `transformers` from seeing that a model is sharded, except in `generate`.

    Under FSDP, encoders such as wav2vec2's run the layers that layer drop has dropped, in case the
    ranks disagree. Here all ranks drop the same layers.
    """
    for layer in module.modules():
        source = sys.modules.get(type(layer).__module__)
        if hasattr(source, "is_fsdp_managed_module") and not hasattr(layer, "generate"):
            compat.unmark_fsdp_module(layer)


def disable_save_pretrained(module: nn.Module, reason: str) -> None:
    """Makes `save_pretrained` raise an error, on each submodule that has such a method.

    `reason` completes the sentence "save_pretrained cannot write a model that ...".
    """
    for model in module.modules():
        if hasattr(type(model), "save_pretrained"):
            vars(model)["save_pretrained"] = functools.partial(_refuse_to_save, reason)


def _refuse_to_save(cause: str, *_: object, **__: object) -> NoReturn:
    raise InputError(
        f"save_pretrained cannot write a model that {cause}. In the loop, call step.export(folder) "
        "on every rank, and afterwards oarlock.export(run, folder)."
    )


def find_tokenizer(module: nn.Module, holders: Iterable[object]) -> Any:
    """Returns the tokenizer to export with a `transformers` model, or None.

    It is the first tokenizer that an object in `holders` has as an attribute, or as a keyword if
    the object is a `functools.partial`. Failing that, it is the tokenizer of the folder or
    repository that the model came from, unless the model's vocabulary has been resized since.
    """
    model: Any = module
    if not is_transformers_model(model):
        return None
    transformers = sys.modules["transformers"]
    for holder in holders:
        attributes = getattr(holder, "__dict__", {}).values()
        keywords = getattr(holder, "keywords", {}).values()
        for item in (*attributes, *keywords):
            if isinstance(item, transformers.PreTrainedTokenizerBase):
                return item
    options = {"revision": pins.values.get(model.name_or_path), "trust_remote_code": False}
    with contextlib.suppress(Exception):  # The model has no source, or that has no tokenizer.
        name = model.name_or_path or None
        # This fails unless the model's config is on disk or in the hub's cache. So the next line
        # asks the hub only about a model that came from the hub.
        original = transformers.AutoConfig.from_pretrained(name, local_files_only=True, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        has_vocabulary = len(tokenizer) > len(tokenizer.added_tokens_decoder)
        sizes = {config.get_text_config().vocab_size for config in (original, model.config)}
        return tokenizer if has_vocabulary and len(sizes) == 1 else None
    return None
