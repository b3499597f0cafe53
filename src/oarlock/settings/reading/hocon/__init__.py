"""HOCON files, as assignments whose substitutions are resolved after all layers."""

from oarlock.settings.reading.hocon.reader import HoconReader
from oarlock.settings.reading.hocon.substitutions import Substitutions

SUFFIXES = (".conf", ".hocon")

__all__ = ["SUFFIXES", "HoconReader", "Substitutions"]
