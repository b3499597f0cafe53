"""How large settings may be, so that a small file cannot stand for a huge one."""

from typing import Any

import yaml

from oarlock.errors import InputError

MOST_BYTES = 4 << 20  # Enough to list tens of thousands of data files.
MOST_VALUES = 100_000
MOST_DEPTH = 32
MOST_FILES = 100
MAX_COUNT = 10**15
# Of any one kind, on one host.
MAX_PROCESSES = 1024
# That one message lists.
MOST_PROBLEMS = 10


class Allowance:
    """Counts data as it would be with every alias and reference written out."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, data: Any, source: object) -> None:
        """`data` may also be YAML's nodes, before anything is built from them."""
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
            self._characters += len(item) if isinstance(item, str) else 0
            if depth > MOST_DEPTH:
                raise too_deep(source)
            if self._values > MOST_VALUES or self._characters > MOST_BYTES:
                raise InputError(
                    f"{source}: settings may hold at most {MOST_VALUES:,} keys and values, and "
                    "4 MiB of text, with every alias and reference written out."
                )
            if isinstance(item, list):
                pending += [(part, depth + 1) for part in item]


def too_deep(source: object) -> InputError:
    return InputError(f"{source}: settings may be nested {MOST_DEPTH} deep at most.")
