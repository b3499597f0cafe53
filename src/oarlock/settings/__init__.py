"""Settings: the schema, files, overrides and `type` blocks. Importing this loads no PyTorch."""

from oarlock.settings.blocks import Block
from oarlock.settings.load import load_settings, to_yaml
from oarlock.settings.registry import register
from oarlock.settings.schema import Settings

__all__ = ["Block", "Settings", "load_settings", "register", "to_yaml"]
