"""Which hosts a job runs on. Importing this loads no PyTorch."""

import re
from dataclasses import dataclass

from oarlock.errors import InputError

DEFAULT_PORT = 29400
MOST_SECONDS_TO_MEET = 900


@dataclass(frozen=True)
class Cluster:
    least: int
    most: int
    host: str
    port: int
    """With `host`, where the hosts meet."""


def parse_nnodes(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", text)
    least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < least <= most:
        raise InputError(f"--nnodes: '{text}' should be a number of hosts, or a range such as 2:4.")
    return least, most


def parse_endpoint(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([^]]+)]|([^:/\s]+))(?::([0-9]+))?", text)
    if not found or not 0 < int(found[3] or DEFAULT_PORT) < 2**16:
        raise InputError(f"--rendezvous: '{text}' should be HOST or HOST:PORT.")
    return found[1] or found[2], int(found[3] or DEFAULT_PORT)
