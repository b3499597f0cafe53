"""Memory for rows that are read at random."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from oarlock.cpu.switches import is_on

_CACHE_LINE = 64


def empty_for_lookups(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """On the host it is NumPy's, which asks Linux for huge pages: random reads then miss less."""
    size = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or not size or not is_on.huge_pages:
        return torch.empty(*shape, dtype=dtype, device=device)
    spare = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = spare[-spare.ctypes.data % _CACHE_LINE :][:size]
    return torch.frombuffer(aligned, dtype=dtype).view(*shape)
