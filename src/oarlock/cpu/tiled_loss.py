"""Helpers with which `nn.LinearCrossEntropy` keeps its logits in a CPU's caches.

The layer computes the logits a chunk of rows at a time. On a CPU a chunk is sized for the last
level of cache, and its softmax runs on smaller tiles that fit the cores' own caches.
"""

import math

import torch
from torch import Tensor

from oarlock.cpu.switches import cpu_switches

CHUNK_LOGITS = 2**22
"""The number of logits in a chunk, which is about what the last level of cache holds."""
_TILE_LOGITS = 2**17  # This is for each thread, and is about what one core's own cache holds.
_LOG2_E = math.log2(math.e)


def applies_to(tensor: Tensor) -> bool:
    """Returns whether the loss on this tensor should be computed in tiles."""
    return tensor.is_cpu and cpu_switches.tiled_loss


def rows_in_tile(logits: Tensor) -> int:
    """Returns how many rows of the logits fit into the caches of the cores in use."""
    return min(len(logits), max(1, _TILE_LOGITS * torch.get_num_threads() // logits.shape[1]))


def rows_in_product(weight: Tensor) -> int:
    """Returns how many rows of a weight's gradient to compute at once, within the caches."""
    return max(1, 4 * _TILE_LOGITS * torch.get_num_threads() // weight.shape[1])


def exp_(tile: Tensor) -> Tensor:
    """Computes `exp` in place by way of `exp2`, which is twice as fast on a CPU."""
    return tile.mul_(_LOG2_E).exp2_()


def padding(classes: int) -> int:
    """Returns how many unused elements to leave after each row of logits.

    Rows that lie a multiple of a large power of two apart would compete for the same cache lines.
    """
    return 80 if classes % 512 == 0 and not torch.compiler.is_compiling() else 0
