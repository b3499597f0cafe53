"""Finds the `transformers` models within a module, without importing that library."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def is_transformers_model(module: object) -> bool:
    """Returns whether `module` is a `PreTrainedModel`.

    If `transformers` has not been imported, no such model can exist, so it is not imported here.
    """
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def find_transformers_models(module: "nn.Module") -> Iterator[Any]:
    """Yields each `PreTrainedModel` in the user's module that is not inside another one."""
    if is_transformers_model(module):
        yield module
    else:
        for child in module.children():
            yield from find_transformers_models(child)
