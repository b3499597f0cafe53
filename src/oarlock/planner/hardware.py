"""What the planner takes the devices to be. Importing this loads no PyTorch."""

import re
from dataclasses import dataclass

from oarlock.errors import InputError
from oarlock.tracking.gpu_specs import peak_flops

GiB = 1 << 30
USUAL_GPU = "H100"
# Of a GPU's memory. The rest is left to the driver, NCCL and fragmentation.
USABLE_SHARE = 0.9
# For each operator that Python starts, and for each hop of a collective.
LAUNCH_SECONDS = 10e-6
HOP_SECONDS = 5e-6
# Of what runs beside computation, the most that the computation hides.
HIDDEN_SHARE = 0.8
# Bytes a second, one way: to other hosts (400 Gb/s), and over PCIe 4.
_NETWORK = 50e9
PCIE = 25e9
# GiB, and GB/s one way to the host's other devices. Others go over PCIe.
_GPUS = {
    "B200": (180, 900),
    "H200": (140, 450),
    "H100": (80, 450),
    "A100": (80, 300),
    "V100": (32, 150),
    "MI300X": (192, 448),
}
_CPU_FLOPS = 1e11
_LOOPBACK = 2e9
_PREFIXES = "KMGTP"


def parse_amount(text: str, unit: str) -> float:
    """Such as 80GiB, 1.5 TB/s, 400Gb/s (bits) or 989T. `unit` is B, B/s or FLOP/s."""
    number = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
    ending = (
        r"(?:flop/?s?)?" if unit == "FLOP/s" else "(b)?" if unit == "B" else "(b|bit)?(?:/s|ps)?"
    )
    found = re.fullmatch(rf"{number} *(?:([kmgtp])(i)?)?{ending}", text.strip(), re.IGNORECASE)
    if not found or not 0 < float(found[1]) < float("inf"):
        raise ValueError(text)
    power = _PREFIXES.index(found[2].upper()) + 1 if found[2] else 0
    amount = float(found[1]) * (1024 if found[3] else 1000) ** power
    if not power and amount < 1e6:  # A bare 80 is not meant as bytes.
        raise ValueError(text)
    # Memory is never given in bits, and nor is it where nothing is in capitals.
    is_bits = unit == "B/s" and (found[4] == "bit" or (found[4] == "b" and not text.islower()))
    return amount / 8 if is_bits else amount


def amount(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    scaled = size / 1024**power
    return f"{scaled:.{0 if not power or scaled >= 100 else 1 if scaled >= 10 else 2}f} " + (
        f"{_PREFIXES[power - 1]}iB" if power else "B"
    )


@dataclass(frozen=True)
class Hardware:
    name: str
    memory: int | None
    flops: float
    efficiency: float
    devices_per_host: int
    within_host: float
    between_hosts: float

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def usable(self) -> float | None:
        return self.memory and self.memory * USABLE_SHARE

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
        """What is not given is as is usual for a device of this name."""
        words = re.findall(r"[A-Z0-9]+", name.upper())
        is_cpu = name.lower() == "cpu"
        flops = flops or (_CPU_FLOPS if is_cpu else peak_flops(name, precision))
        if flops is None:
            raise InputError(
                f"--hardware: the {precision} speed of '{name}' is not known. Name a GPU such as "
                "H100, A100 or 'RTX 4090', or cpu; or give its speed, as in --flops 300T."
            )
        size, link = next((_GPUS[word] for word in words if word in _GPUS), (0, PCIE / 1e9))
        size = next((int(w[:-2]) for w in words if re.fullmatch(r"\d+GB", w)), size)
        link = _LOOPBACK if is_cpu else PCIE if "PCIE" in words else link * 1e9
        return cls(
            "cpu" if is_cpu else name,
            int(memory or size * GiB) or None,
            flops,
            efficiency or 0.5,
            devices_per_host or 8,
            within_host or link,
            between_hosts or (_LOOPBACK if is_cpu else _NETWORK),
        )
