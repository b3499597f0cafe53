"""Counts the floating-point operations of products, convolutions and attention."""

import math
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode


def _added_product(_sum: Any, left: Any, right: Any, **_: Any) -> int:
    return 2 * math.prod(left) * right[-1]


def flop_counter() -> "FlopCounterMode":
    """PyTorch's own leaves out a product that is added in place."""
    from torch.utils.flop_counter import FlopCounterMode

    return FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _added_product})
