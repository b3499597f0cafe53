"""Reads settings files in HOCON.

pyhocon alone would resolve a file's `${...}` substitutions as it reads the file, before any
override is known. So `parser` uses only its grammar, `reader` turns the parsed file into a list of
assignments, and `substitutions` resolves the `${...}` in them once all files and overrides have
been read.
"""

from oarlock.settings.reading.hocon.reader import HoconReader
from oarlock.settings.reading.hocon.substitutions import SubstitutionResolver

SUFFIXES = (".conf", ".hocon")

__all__ = ["SUFFIXES", "HoconReader", "SubstitutionResolver"]
