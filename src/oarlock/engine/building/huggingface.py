"""What a `transformers` model needs in a run, wherever it is within the user's model."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from oarlock.errors import InputError
from oarlock.io import pins
from oarlock.io.transformers_models import is_transformers_model

_CACHES = ("cache", "past_key_values", "cache_params")


def _without_cache(
    position: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    is_first_call = all(kwargs.get(name) is None for name in _CACHES)
    if not torch.is_grad_enabled() or not is_first_call:
        return args, kwargs
    if position < len(args):
        return (*args[:position], False, *args[position + 1 :]), kwargs
    return args, kwargs | {"use_cache": False}


def _without_given_cache(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if torch.is_grad_enabled() and "cache" in kwargs:
        return args, kwargs | {"cache": None}
    return args, kwargs


def train_without_caches(module: nn.Module) -> None:
    """Turns off key-value caches in training, because a recomputed block would fill them twice."""
    for model in filter(is_transformers_model, module.modules()):
        takes = list(inspect.signature(model.forward).parameters)
        if "use_cache" in takes:
            hook = functools.partial(_without_cache, takes.index("use_cache"))
            model.register_forward_pre_hook(hook, with_kwargs=True)
        elif "cache" in takes and model.base_model is model:  # XLM always makes one.
            for layer in list(model.modules())[1:]:
                layer.register_forward_pre_hook(_without_given_cache, with_kwargs=True)


def _refuse(cause: str, *_: object, **__: object) -> NoReturn:
    raise InputError(
        f"save_pretrained cannot write a model that {cause}. In the loop, call step.export(folder) "
        "on every rank, and afterwards oarlock.export(run, folder)."
    )


def refuse_saving(module: nn.Module, cause: str) -> None:
    """Makes `save_pretrained` raise an error, on each module that has such a method."""
    for model in module.modules():
        if hasattr(type(model), "save_pretrained"):
            vars(model)["save_pretrained"] = functools.partial(_refuse, cause)


def find_tokenizer(module: nn.Module, holders: Iterable[Any]) -> Any:
    """Returns one that the run's objects hold, or else that of the model's source, if it fits."""
    model: Any = module
    if not is_transformers_model(model):
        return None
    library = sys.modules["transformers"]
    for holder in holders:
        held = [
            *getattr(holder, "__dict__", {}).values(),
            *getattr(holder, "keywords", {}).values(),
        ]
        if found := [item for item in held if isinstance(item, library.PreTrainedTokenizerBase)]:
            return found[0]
    how = {"revision": pins.values.get(model.name_or_path), "trust_remote_code": False}
    with contextlib.suppress(Exception):  # It has no source, or that has no tokenizer.
        # The hub is asked only about a model that has come from it.
        name = model.name_or_path or None
        source = library.AutoConfig.from_pretrained(name, local_files_only=True, **how)
        tokenizer = library.AutoTokenizer.from_pretrained(name, **how)
        is_whole = len(tokenizer) > len(tokenizer.added_tokens_decoder)
        sizes = {config.get_text_config().vocab_size for config in (source, model.config)}
        return tokenizer if is_whole and len(sizes) == 1 else None
    return None
