"""The figures of every training record, and statistics of weights and gradients."""

import pytest

from oarlock.tracking.peaks import peak_flops


@pytest.mark.parametrize(
    ("name", "precision", "tera"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("h100", "tf32", 494),
        ("NVIDIA A100-SXM4-80GB", "fp32", 19.5),
        ("NVIDIA A10", "fp16", 125),
        ("NVIDIA L40S", "bf16", 362),
        ("Tesla V100-SXM2-32GB", "tf32", 15.7),
        ("Tesla T4", "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("cpu", "fp32", None),
    ],
)
def test_a_device_is_known_by_the_words_of_its_name(name, precision, tera):
    assert peak_flops(name, precision) == (tera and tera * 1e12)
