"""The `Context`, which a task or a model's `forward` gets by naming a parameter `context`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from oarlock.errors import OarlockError
from oarlock.random import stateless
from oarlock.random.keys import RngScope

Mode = Literal["train", "validation", "predict"]


@dataclass(frozen=True)
class Context:
    """Tells a task or a model where the run is, and draws random values for each sample.

    A sample gets the same values on every layout and for every micro-batch size, because they are
    keyed as dropout masks are (see `random.keys`). Each call gives new values.
    """

    step: int
    """The step under way, from 1. In validation, the last finished one."""
    steps: int
    """The run's length."""
    mode: Mode
    """`train`, `validation` or `predict`."""
    positions: Tensor
    """Each sample's global position: in the run when training, else in the dataset."""
    companions: Mapping[str, Any] = field(repr=False)
    """The frozen models that the settings name."""
    update: str | None
    """The name of the entry of `updates` that is being made, if the settings have any."""
    _dtype: torch.dtype = field(repr=False)
    _scope: RngScope = field(repr=False)

    def rand(self, *shape: int, on_host: bool = False) -> Tensor:
        """Draws uniform values in (0, 1), shaped `[samples, *shape]`, on the CPU if `on_host`."""
        return stateless.uniform(self._keys(on_host), shape, self._dtype)

    def randn(self, *shape: int, on_host: bool = False) -> Tensor:
        """Draws standard normal values, shaped `[samples, *shape]`."""
        return stateless.normal(self._keys(on_host), shape, self._dtype)

    def randint(self, high: int | Tensor, *shape: int, on_host: bool = False) -> Tensor:
        """Draws integers from 0 up to but not including `high`, shaped `[samples, *shape]`."""
        return stateless.integers(self._keys(on_host), shape, high)

    def _keys(self, on_host: bool) -> Tensor:
        if self._scope.frame is None:
            raise OarlockError("A context can draw only during the call that it was passed to.")
        return self._scope.frame.next_keys(on_host)
