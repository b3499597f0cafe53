"""Finds the `transformers` models within a module, without importing that library."""

import sys
from collections.abc import Iterator
from typing import Any


def is_library_model(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def library_models(module: Any) -> Iterator[Any]:
    """Yields the outermost ones."""
    if is_library_model(module):
        yield module
    else:
        for child in module.children():
            yield from library_models(child)
