"""Random tensors in which each element is a hash of its sample's key and its own coordinates.

So a value does not depend on the other samples, on padding, or on how the tensor is split.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def _times(values: Tensor, factor: int) -> Tensor:
    """Multiplies 32-bit integers, wrapping around. Compiled C++ may assume that none overflows."""
    if torch.compiler.is_compiling():
        return (values.long() * factor).int()
    return values.mul_(factor)


def _stir(values: Tensor) -> Tensor:
    """Mixes a temporary in place. The high bits of the result depend on all the input's."""
    values = _times(values, 0x21F0AAAD)
    values ^= (values >> 15).bitwise_and_(0x1FFFF)
    return _times(values, 0x735A2D97)


def mix32(values: Tensor) -> Tensor:
    """A bijection of 32-bit integers in which every input bit reaches every output bit."""
    values = _stir(values ^ ((values >> 16) & 0xFFFF))
    return values ^ ((values >> 15) & 0x1FFFF)


def _combined(keys: Tensor, shape: Sequence[int], places: Mapping[int, Tensor] | None) -> Tensor:
    """Hashes one dimension at a time, so that only the last step touches every element."""
    values = keys.clone()
    for dimension, size in enumerate(shape):
        coordinates = (
            places[dimension]
            if places and dimension in places
            else torch.arange(size, device=keys.device)
        )
        coordinates = (coordinates + 0x3C6EF372).int()
        values = mix32(values).unsqueeze(-1) ^ mix32(coordinates)
    return values


def keep_mask(
    keys: Tensor, shape: Sequence[int], drop: float, places: Mapping[int, Tensor] | None = None
) -> Tensor:
    """`[len(keys), *shape]` booleans, each false with probability `drop`."""
    return _stir(_combined(keys, shape, places)) >= min(int(drop * 2**32), 2**32 - 1) - 2**31


def uniform(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Strictly between 0 and 1, with the same values in fp32 and fp64."""
    top_bits = (mix32(_combined(keys, shape, None)) >> 9) + 2**22
    return (top_bits.to(dtype) + 0.5) / 2**23


def normal(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.erfinv(2 * uniform(keys, shape, dtype) - 1) * 2**0.5


def integers(keys: Tensor, shape: Sequence[int], high: int | Tensor) -> Tensor:
    halves = mix32(_combined(keys, (*shape, 2), None)).long() & 0x7FFFFFFF
    return ((halves[..., 0] << 31) | halves[..., 1]) % high
