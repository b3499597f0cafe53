"""Settings: the schema, files, overrides and `type` blocks. Importing this loads no PyTorch."""

from oarlock.settings.blocks import TypeBlock
from oarlock.settings.load import load_settings
from oarlock.settings.schema import Settings
from oarlock.settings.serialization import to_data, to_stored_data, to_yaml
from oarlock.settings.trees import flatten

__all__ = [
    "Settings",
    "TypeBlock",
    "flatten",
    "load_settings",
    "to_data",
    "to_stored_data",
    "to_yaml",
]
