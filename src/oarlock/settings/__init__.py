"""Loads, validates and writes out the settings of a run. Importing this package loads no PyTorch.

Start with `load.load_settings`, which calls the rest:

- `reading` merges files, keyword arguments and `key=value` overrides into one tree of plain data.
- `ds_config` translates a DeepSpeed configuration into that tree.
- `schema` lists every setting, and validates the tree into a `Settings` object.
- `blocks` and `registry` instantiate the classes and functions that `type` blocks name.
- `serialization` turns a `Settings` object back into plain data or YAML.
"""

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
