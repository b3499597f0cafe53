"""Describes the devices that a plan is for, and reads amounts such as `80GiB`.

Importing this module does not import PyTorch, so the command line can check its options at once.
"""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from oarlock.errors import InputError
from oarlock.tracking.gpu_specs import peak_flops

GiB = 1 << 30
# The GPU that is assumed when the user describes hardware without naming it.
USUAL_GPU = "H100"
# The share of a GPU's memory that is left for tensors by the driver, NCCL and fragmentation.
USABLE_SHARE = 0.9
# The time that Python takes to launch one operator.
LAUNCH_SECONDS = 10e-6
# The latency of each hop of a collective.
HOP_SECONDS = 5e-6
# When a transfer or the launching of operators overlaps with computation, at most this fraction of
# its time is hidden.
MAX_OVERLAP = 0.8

# Bandwidths are in bytes a second, in one direction.
PCIE_BANDWIDTH = 25e9  # PCIe 4.
_NETWORK_BANDWIDTH = 50e9  # 400 Gb/s.
_LOOPBACK_BANDWIDTH = 2e9
_CPU_FLOPS = 1e11


class _GpuFigures(NamedTuple):
    memory_gib: int
    bandwidth: float
    """The bytes a second that it can send to the other devices on its host."""


_GPUS = {
    "B200": _GpuFigures(180, 900e9),
    "H200": _GpuFigures(140, 450e9),
    "H100": _GpuFigures(80, 450e9),
    "A100": _GpuFigures(80, 300e9),
    "V100": _GpuFigures(32, 150e9),
    "MI300X": _GpuFigures(192, 448e9),
}
_UNKNOWN_GPU = _GpuFigures(0, PCIE_BANDWIDTH)

_PREFIXES = "KMGTP"
_NUMBER_PATTERN = r"(?P<number>\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_PREFIX_PATTERN = r"(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?"
_UNIT_PATTERNS = {
    "B": "b?",
    "B/s": "(?P<bits_or_bytes>b|bit)?(?:/s|ps)?",
    "FLOP/s": "(?:flop/?s?)?",
}


@dataclass(frozen=True)
class Hardware:
    """The devices that a plan is for.

    Attributes:
        name: The name of a GPU, or "cpu".
        memory: The bytes of one device, or None if that is not known.
        flops: The peak FLOP/s of one device, in the run's precision.
        efficiency: The share of that peak which matrix products reach.
        devices_per_host: How many devices each host has.
        within_host: The bytes a second that a device can send to others on its host.
        between_hosts: The bytes a second that a device can send to other hosts.
    """

    name: str
    memory: int | None
    flops: float
    efficiency: float
    devices_per_host: int
    within_host: float
    between_hosts: float

    @property
    def is_cpu(self) -> bool:
        """Whether the plan is for CPU processes, and not for GPUs."""
        return self.name == "cpu"

    @property
    def usable_memory(self) -> float | None:
        """The bytes of one device that tensors can have, or None if that is not known."""
        return self.memory * USABLE_SHARE if self.memory else None

    @classmethod
    def of(
        cls,
        name: str,
        precision: str,
        memory: float | None = None,
        flops: float | None = None,
        efficiency: float | None = None,
        devices_per_host: int | None = None,
        within_host: float | None = None,
        between_hosts: float | None = None,
    ) -> "Hardware":
        """Returns the usual figures for a name such as "A100-PCIE-40GB".

        Each optional argument that is given replaces the figure of that name.
        """
        is_cpu = name.lower() == "cpu"
        flops = flops or (_CPU_FLOPS if is_cpu else peak_flops(name, precision))
        if flops is None:
            raise InputError(
                f"--hardware: the {precision} speed of '{name}' is not known. Name a GPU such as "
                "H100, A100 or 'RTX 4090', or cpu; or give its speed, as in --flops 300T."
            )
        words = re.findall(r"[A-Z0-9]+", name.upper())
        gpu = next((_GPUS[word] for word in words if word in _GPUS), _UNKNOWN_GPU)
        sizes_in_name = (int(word[:-2]) for word in words if re.fullmatch(r"\d+GB", word))
        memory_gib = next(sizes_in_name, gpu.memory_gib)
        if is_cpu:
            usual_within_host = _LOOPBACK_BANDWIDTH
            usual_between_hosts = _LOOPBACK_BANDWIDTH
        else:
            usual_within_host = PCIE_BANDWIDTH if "PCIE" in words else gpu.bandwidth
            usual_between_hosts = _NETWORK_BANDWIDTH
        return cls(
            name="cpu" if is_cpu else name,
            memory=int(memory or memory_gib * GiB) or None,
            flops=flops,
            efficiency=efficiency or 0.5,
            devices_per_host=devices_per_host or 8,
            within_host=within_host or usual_within_host,
            between_hosts=between_hosts or usual_between_hosts,
        )


def parse_amount(text: str, unit: str) -> float:
    """Reads an amount such as "80GiB", "1.5 TB/s", "400Gb/s" (in bits) or "989T".

    `unit` is "B", "B/s" or "FLOP/s", and the result is in that unit. Text that is no such amount
    raises a `ValueError`.
    """
    pattern = f"{_NUMBER_PATTERN} *{_PREFIX_PATTERN}{_UNIT_PATTERNS[unit]}"
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if not match or not 0 < float(match["number"]) < math.inf:
        raise ValueError(text)
    power = _PREFIXES.index(match["prefix"].upper()) + 1 if match["prefix"] else 0
    base = 1024 if match["binary"] else 1000
    amount = float(match["number"]) * base**power
    if not power and amount < 1e6:  # A bare 80 is not meant as bytes.
        raise ValueError(text)
    # Only a bandwidth may be in bits. A small "b" means bits only if the text has capitals too:
    # "400Gb/s" is in bits, and "50gb/s" is in bytes.
    if unit == "B/s":
        suffix = match["bits_or_bytes"]
        if suffix == "bit" or (suffix == "b" and not text.islower()):
            return amount / 8
    return amount


def format_bytes(size: float) -> str:
    """Returns a size in binary units and to about three digits, such as "7.45 GiB"."""
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    scaled = size / 1024**power
    if not power:
        return f"{scaled:.0f} B"
    if scaled >= 100:
        decimals = 0
    elif scaled >= 10:
        decimals = 1
    else:
        decimals = 2
    return f"{scaled:.{decimals}f} {_PREFIXES[power - 1]}iB"
