"""Keeps the logits of a cross-entropy in the caches while they are worked on."""

import math

import torch
from torch import Tensor

from oarlock.cpu.switches import cpu_switches

CHUNK_LOGITS = 2**22  # About what the last cache holds.
_TILE_LOGITS = 2**17  # For each thread: what its core's own cache holds.
_LOG2_E = math.log2(math.e)


def applies_to(tensor: Tensor) -> bool:
    return tensor.is_cpu and cpu_switches.tiled_loss


def rows_in_tile(logits: Tensor) -> int:
    return min(len(logits), max(1, _TILE_LOGITS * torch.get_num_threads() // logits.shape[1]))


def exp_(tile: Tensor) -> Tensor:
    """Twice as fast as PyTorch's."""
    return tile.mul_(_LOG2_E).exp2_()


def padding(classes: int) -> int:
    """Rows that are a power of two apart would compete for the same few lines of a cache."""
    return 80 if classes % 512 == 0 and not torch.compiler.is_compiling() else 0
