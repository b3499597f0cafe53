"""Describes the hosts that a job runs on, and parses `--nnodes` and `--rendezvous`.

The command line imports this module early, so it must not load PyTorch.
"""

import re
from dataclasses import dataclass

from oarlock.errors import InputError

DEFAULT_PORT = 29400
MAX_RENDEZVOUS_SECONDS = 900
"""The longest that a host waits for enough others to arrive."""


@dataclass(frozen=True)
class Cluster:
    """How many hosts a job may run on, and the `host` and `port` of their rendezvous."""

    min_hosts: int
    max_hosts: int
    host: str
    port: int


def parse_nnodes(text: str) -> tuple[int, int]:
    """Returns the least and the most hosts, from a text such as "4" or "2:4"."""
    match = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", text)
    if match:
        min_hosts = int(match[1])
        max_hosts = int(match[2] or match[1])
        if 0 < min_hosts <= max_hosts:
            return min_hosts, max_hosts
    raise InputError(f"--nnodes: '{text}' should be a number of hosts, or a range such as 2:4.")


def parse_endpoint(text: str) -> tuple[str, int]:
    """Returns the host and the port, from a text such as "node1", "node1:80" or "[::1]:80"."""
    match = re.fullmatch(r"(?:\[([^]]+)]|([^:/\s]+))(?::([0-9]+))?", text)
    if match:
        port = int(match[3] or DEFAULT_PORT)
        if 0 < port < 2**16:
            return match[1] or match[2], port
    raise InputError(f"--rendezvous: '{text}' should be HOST or HOST:PORT.")
