"""Lists the peak FLOP/s of well-known GPUs, from which a run's utilization is computed.

These are the makers' figures for dense matrix products that accumulate in 32 bits or more.
"""

import re

_PRECISIONS = ("bf16", "fp16", "tf32", "fp32", "fp64")
# Each row has a figure for each of `_PRECISIONS`. A device gets the first row whose words are all
# in its name.
_PEAK_TFLOPS: dict[str, tuple[float | None, ...]] = {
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
# A device with one of these words in its name would match a row, but has another speed.
_VARIANT_WORDS = {"MIG", "LAPTOP", "TI", "D"}


def peak_flops(device_name: str, precision: str) -> float | None:
    """Returns the peak FLOP/s of one device, or None if that is not known.

    Args:
        device_name: A name from `torch.cuda.get_device_name`, or a short one such as `H100`.
        precision: One of the settings' precisions, or `tf32`. A device that has no TF32 gets its
            figure for `fp32`.
    """
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    row = next((row for name, row in _PEAK_TFLOPS.items() if words >= set(name.split())), None)
    if row is None or words & _VARIANT_WORDS:
        return None
    by_precision = dict(zip(_PRECISIONS, row, strict=True))
    tflops = by_precision.get(precision)
    if tflops is None and precision == "tf32":
        tflops = by_precision["fp32"]
    return None if tflops is None else tflops * 1e12
