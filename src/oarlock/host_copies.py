"""Remembers the host tensor from which a device tensor was copied.

Reading a device tensor makes the host wait for all queued work. If the tensor is an unchanged copy,
as those of a batch are, `on_host` returns its source instead, and nothing has to wait.
"""

from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock import compat


class _HostSource(NamedTuple):
    """A copy's source, with the versions that the copy and the source had when it was made."""

    tensor: Tensor
    versions: tuple[int, int]


_source_by_copy = WeakTensorKeyDictionary()


def _versions(copy: Tensor, source: Tensor) -> tuple[int, int]:
    return compat.version_of(copy), compat.version_of(source)


def remember(copy: Tensor, source: Tensor) -> Tensor:
    """Records that `copy` has the values of `source` until either changes, and returns `copy`."""
    # An inference tensor has no version counter, so a change to such a copy would go unnoticed.
    if source.is_cpu and not (copy.is_cpu or copy.is_meta or copy.is_inference()):
        _source_by_copy[copy] = _HostSource(source, _versions(copy, source))
    return copy


def _source_of(tensor: Tensor) -> Tensor | None:
    source = _source_by_copy.get(tensor)
    is_current = source is not None and source.versions == _versions(tensor, source.tensor)
    return source.tensor if source is not None and is_current else None


def is_on_host(tensor: Tensor) -> bool:
    """Returns whether `on_host` can give the tensor's values without waiting for the device."""
    return tensor.is_cpu or _source_of(tensor) is not None


@compat.disable_dynamo
def on_host(tensor: Tensor) -> Tensor:
    """Returns the tensor's values on the CPU, for reading only.

    For an unchanged tensor of the batch this does not wait for the device, as `tensor.cpu()` does.
    Use it for sizes that depend on the data, such as the length of the longest sequence.
    """
    source = _source_of(tensor)
    return tensor.detach().cpu() if source is None else source.detach().to(tensor.dtype)
