"""Makes the `runtime.cpu` switches readable by layers and kernels, which never see the settings."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

from oarlock.settings.schema import CpuConfig

cpu_switches = SimpleNamespace(**CpuConfig().model_dump())
"""Has an attribute for each field of `CpuConfig`. Like PyTorch's backend flags, it is global."""


@contextlib.contextmanager
def use_cpu_switches(config: CpuConfig) -> Iterator[None]:
    """Sets `cpu_switches` from the config, and restores the previous values afterwards."""
    previous = dict(vars(cpu_switches))
    vars(cpu_switches).update(config.model_dump())
    try:
        yield
    finally:
        vars(cpu_switches).update(previous)
