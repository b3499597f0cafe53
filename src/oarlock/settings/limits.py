"""Limits on the size of settings.

YAML aliases, `${...}` references and includes let a small file expand to a huge tree. These limits
turn such a file into an error message before it exhausts the memory.
"""

import yaml

from oarlock.errors import InputError
from oarlock.io.decoding import MAX_SMALL_FILE_BYTES

MAX_VALUES = 100_000
MAX_DEPTH = 32
MAX_FILES = 100
# The largest value of a setting that counts something, such as `steps`.
MAX_COUNT = 10**15
# The most processes of any one kind, such as ranks or data workers, on one host.
MAX_PROCESSES = 1024
# The most problems that one error message lists.
MAX_PROBLEMS = 10


class SizeBudget:
    """Adds up the size that settings would have with every alias and reference expanded."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, data: object, source: object) -> None:
        """Adds `data` to the total, and raises an `InputError` if that passes a limit.

        Args:
            data: Plain data, or YAML nodes from which nothing has been built yet.
            source: The file or the key that the error names.
        """
        pending = [(data, 0)]
        while pending:
            item, depth = pending.pop()
            if isinstance(item, yaml.MappingNode):
                item = [part for pair in item.value for part in pair]
            elif isinstance(item, yaml.Node):
                item = item.value
            elif isinstance(item, dict):
                item = [part for pair in item.items() for part in pair]
            self._values += 1
            if isinstance(item, str):
                self._characters += len(item)
            if depth > MAX_DEPTH:
                raise nesting_error(source)
            if self._values > MAX_VALUES or self._characters > MAX_SMALL_FILE_BYTES:
                raise InputError(
                    f"{source}: settings may hold at most {MAX_VALUES:,} keys and values, and "
                    "4 MiB of text, with every alias and reference written out."
                )
            if isinstance(item, list):
                pending += [(part, depth + 1) for part in item]


def nesting_error(source: object) -> InputError:
    """Returns the error for settings that are nested deeper than `MAX_DEPTH`."""
    return InputError(f"{source}: settings may be nested {MAX_DEPTH} deep at most.")
