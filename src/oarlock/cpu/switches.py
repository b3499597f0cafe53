"""The switches of `runtime.cpu`, for layers and kernels, which never see the settings."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

from oarlock.settings.schema import CpuConfig

# Like PyTorch's own backend flags, they hold for the process while a run lasts.
cpu_switches = SimpleNamespace(**CpuConfig().model_dump())


@contextlib.contextmanager
def use_cpu_switches(chosen: CpuConfig) -> Iterator[None]:
    before = dict(vars(cpu_switches))
    vars(cpu_switches).update(chosen.model_dump())
    try:
        yield
    finally:
        vars(cpu_switches).update(before)
