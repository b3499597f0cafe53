"""The makers' peak speeds of well-known GPUs, for dense matrices summed in 32 bits or more."""

import re

_PRECISIONS = ("bf16", "fp16", "tf32", "fp32", "fp64")
# In TFLOP/s. The first entry whose words are all in a device's name is that device's.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    "GB200": (2500, 2500, 1250, 80, 40),
    "B200": (2250, 2250, 1100, 75, 37),
    "GH200": (989, 989, 494, 67, 67),
    "H200 NVL": (835, 835, 418, 60, 60),
    "H200": (989, 989, 494, 67, 67),
    "H100 NVL": (835, 835, 418, 60, 60),
    "H100 PCIE": (756, 756, 378, 51, 51),
    "H100": (989, 989, 494, 67, 67),
    "H800 PCIE": (756, 756, 378, 51, None),
    "H800": (989, 989, 494, 67, None),
    "A100": (312, 312, 156, 19.5, 19.5),
    "A800": (312, 312, 156, 19.5, 19.5),
    "A40": (149.7, 149.7, 74.8, 37.4, None),
    "A30": (165, 165, 82, 10.3, 10.3),
    "A10G": (70, 70, 35, 35, None),
    "A10": (125, 125, 62.5, 31.2, None),
    "L40S": (362, 362, 183, 91.6, None),
    "L40": (181, 181, 90.5, 90.5, None),
    "L4": (121, 121, 60, 30.3, None),
    "V100 PCIE": (None, 112, None, 14, 7),
    "V100": (None, 125, None, 15.7, 7.8),
    "T4": (None, 65, None, 8.1, None),
    "RTX A6000": (154.8, 154.8, 77.4, 38.7, None),
    "RTX 5090": (209.5, 209.5, 104.8, 104.8, None),
    "RTX 4090": (165.2, 165.2, 82.6, 82.6, None),
    "RTX 3090": (71, 71, 35.6, 35.6, None),
    "MI325X": (1307, 1307, 654, 163.4, 163.4),
    "MI300X": (1307, 1307, 654, 163.4, 163.4),
    "MI250X": (191.5, 191.5, None, 47.9, 47.9),  # Each of its two dies is a device.
}
# These share a name with an entry, but not its speed.
_VARIANTS = {"MIG", "LAPTOP", "TI", "D"}


def peak_flops(device_name: str, precision: str) -> float | None:
    """FLOP/s of one device, named as by `torch.cuda.get_device_name` or just as `H100`.

    `precision` is that of the settings, or `tf32`.
    """
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    peaks = next((row for name, row in _PEAKS.items() if words >= set(name.split())), None)
    if peaks is None or words & _VARIANTS:
        return None
    peak = dict(zip(_PRECISIONS, peaks, strict=True))
    found = peak.get(precision) or (peak["fp32"] if precision == "tf32" else None)
    return found and found * 1e12
