"""Makes random tensors without a generator, by hashing keys and coordinates.

Each function takes one 32-bit key for each sample, and returns a tensor of `[len(keys), *shape]`.
An element is a hash of its sample's key and of its own index in each dimension. Its value therefore
does not depend on the other samples, on padding, or on how the tensor is split over ranks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_COORDINATE_OFFSET = 0x3C6EF372


def keep_mask(keys: Tensor, shape: Sequence[int], drop: float) -> Tensor:
    """Returns a dropout mask, in which each element is False with the probability `drop`.

    Args:
        keys: The key of each sample.
        shape: The shape of each sample's mask.
        drop: The probability of dropping an element.
    """
    # The comparison rests on the high bits, so the cheaper half of `mix32` is enough.
    hashes = _mix_high_bits(_hash_coordinates(keys, shape))
    if hashes.is_cpu and not torch.compiler.is_compiling():
        # The CPU's comparison is vectorised only if its result has the dtype of its input.
        return hashes.ge_(_threshold(drop)).bool()
    return hashes >= _threshold(drop)


def row_and_column_hashes(keys: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns the hashes from which `keep_block` makes any part of `keep_mask`'s result.

    The first has the shape `[len(keys), *shape[:-1], 1]`, and the second `[shape[-1]]`.
    """
    *row_coordinates, columns = _coordinate_hashes(shape, keys.device)
    rows = mix32(keys).unsqueeze(-1)
    for coordinates in row_coordinates:
        rows = mix32(rows ^ coordinates).unsqueeze(-1)
    return rows, columns


def keep_block(rows: Tensor, columns: Tensor, drop: float) -> Tensor:
    """Returns a block of a dropout mask as 32-bit ones and zeros, which are faster than booleans.

    Args:
        rows: Some of the rows from `row_and_column_hashes`.
        columns: Some of its columns.
        drop: The probability of dropping an element.
    """
    return _mix_high_bits(rows ^ columns).ge_(_threshold(drop))


def derive_keys(keys: Tensor, count: int) -> Tensor:
    """Returns `count` keys for each key. A draw from one of them is that row of the key's draw."""
    return _hash_coordinates(keys, (count,))


def uniform(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns uniform values strictly between 0 and 1, which are the same in fp32 and fp64."""
    top_bits = (mix32(_hash_coordinates(keys, shape)) >> 9) + 2**22
    return (top_bits.to(dtype) + 0.5) / 2**23


def normal(keys: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns standard normal values."""
    return normal_from_uniform(uniform(keys, shape, dtype))


def normal_from_uniform(values: Tensor) -> Tensor:
    """Turns uniform values into standard normal ones."""
    return torch.erfinv(2 * values - 1) * 2**0.5


def integers(keys: Tensor, shape: Sequence[int], high: int | Tensor) -> Tensor:
    """Returns uniform integers from 0 up to but not including `high`."""
    # Two hashes of 31 bits make one number, so that the remainder has next to no bias.
    halves = mix32(_hash_coordinates(keys, (*shape, 2))).long() & 0x7FFFFFFF
    return ((halves[..., 0] << 31) | halves[..., 1]) % high


def words(keys: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns integers that are uniform over the whole range of int64."""
    halves = mix32(_hash_coordinates(keys, (*shape, 2))).long()
    return halves[..., 0] * 2**32 + (halves[..., 1] & 0xFFFFFFFF)


def mix32(values: Tensor) -> Tensor:
    """Hashes 32-bit integers, by a bijection in which every input bit reaches every output bit."""
    values = _mix_high_bits(values ^ ((values >> 16) & 0xFFFF))
    return values ^ ((values >> 15) & 0x1FFFF)


def _hash_coordinates(keys: Tensor, shape: Sequence[int]) -> Tensor:
    """Combines each key with each element's coordinates. The result still needs a final mix.

    It takes in one dimension at a time, so that only the last step touches every element.
    """
    if not shape:
        return keys.clone()
    rows, columns = row_and_column_hashes(keys, shape)
    return rows ^ columns


def _coordinate_hashes(shape: Sequence[int], device: torch.device) -> list[Tensor]:
    """Returns, for each dimension, the hashes of its indices."""
    coordinates = [torch.arange(size, device=device) for size in shape]
    if torch.compiler.is_compiling() or len(coordinates) == 1:
        return [mix32((part + _COORDINATE_OFFSET).int()) for part in coordinates]
    # The tensors are so small that only the number of operators counts.
    hashes = mix32((torch.cat(coordinates) + _COORDINATE_OFFSET).int())
    return list(hashes.split_with_sizes([part.shape[0] for part in coordinates]))


def _threshold(drop: float) -> int:
    """Returns the number that a signed 32-bit hash is below with the probability `drop`."""
    return min(int(drop * 2**32), 2**32 - 1) - 2**31


def _mix_high_bits(values: Tensor) -> Tensor:
    """Returns a hash whose high bits depend on all the input's bits. It may overwrite the input."""
    values = _wrapping_multiply(values, 0x21F0AAAD)
    values ^= (values >> 15).bitwise_and_(0x1FFFF)
    return _wrapping_multiply(values, 0x735A2D97)


def _wrapping_multiply(values: Tensor, factor: int) -> Tensor:
    """Multiplies 32-bit integers modulo 2**32. In eager mode it does so in place."""
    if torch.compiler.is_compiling():
        # Compiled C++ may assume that a signed product never overflows.
        return (values.long() * factor).int()
    return values.mul_(factor)
