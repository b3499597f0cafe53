"""Finds the `transformers` models within a module, without importing that library."""

import sys
from collections.abc import Iterator
from typing import Any


def is_transformers_model(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def find_transformers_models(module: Any) -> Iterator[Any]:
    """Yields the outermost ones."""
    if is_transformers_model(module):
        yield module
    else:
        for child in module.children():
            yield from find_transformers_models(child)
