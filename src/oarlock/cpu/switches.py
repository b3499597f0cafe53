"""The switches of `runtime.cpu`, for layers and kernels, which never see the settings."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

from oarlock.settings.schema import CpuSwitches

# Like PyTorch's own backend flags, they hold for the process while a run lasts.
is_on = SimpleNamespace(**CpuSwitches().model_dump())


@contextlib.contextmanager
def switched(chosen: CpuSwitches) -> Iterator[None]:
    before = dict(vars(is_on))
    vars(is_on).update(chosen.model_dump())
    try:
        yield
    finally:
        vars(is_on).update(before)
