"""Imports the libraries that only some installations have."""

import importlib
from types import ModuleType

from oarlock.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'Install Oarlock again with it, as in: pip install ".[{extra}]"'
        ) from error
