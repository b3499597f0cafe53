"""Reads a list of hosts: one on each line, as for MPI or DeepSpeed."""

import re
from pathlib import Path
from typing import NamedTuple

from oarlock.errors import InputError
from oarlock.settings.reading.decoding import read_small_file

# No name starts with a dash, which ssh would take for an option.
_LINE = re.compile(r"((?:\w[\w.\\-]*@)?\w[\w.:-]*)(?:\s+slots\s*=\s*([1-9][0-9]{0,3}))?")


class Host(NamedTuple):
    name: str
    """As ssh takes it."""
    ranks: int | None


def read_hosts(path: Path) -> list[Host]:
    hosts: dict[str, Host] = {}
    for number, line in enumerate(read_small_file(path, "list of hosts").splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        place, found = f"--hosts: {path}, line {number}", _LINE.fullmatch(entry)
        if found is None or re.fullmatch(r"[^:]*:[^:]*", found[1]):
            raise InputError(
                f"{place}: {entry[:80]!r} should be HOST or USER@HOST, and may add slots=N. "
                'A port goes in ~/.ssh/config, or in --ssh "ssh -p 2222".'
            )
        if found[1] in hosts:
            raise InputError(f"{place}: {found[1]} is listed twice. For more ranks, add slots=N.")
        hosts[found[1]] = Host(found[1], int(found[2]) if found[2] else None)
    if not hosts:
        raise InputError(f"--hosts: {path} lists no host.")
    return list(hosts.values())
