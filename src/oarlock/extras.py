"""Imports the optional libraries, which come with the package's extras."""

import importlib
from types import ModuleType

from oarlock.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module, or raises an `InputError` that says which extra to install.

    Args:
        module: The name of the module.
        extra: The extra that installs it.
        purpose: What needs the module. It starts the error's sentence.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'Install Oarlock again with it, as in: pip install ".[{extra}]"'
        ) from error
