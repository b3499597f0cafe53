"""Remembers what was copied to a device, so that the host can read it without waiting."""

from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock import compat


class _Source(NamedTuple):
    tensor: Tensor
    versions: tuple[int, int]


_sources = WeakTensorKeyDictionary()


def _versions(copy: Tensor, source: Tensor) -> tuple[int, int]:
    return compat.version_of(copy), compat.version_of(source)


def remember(copy: Tensor, source: Tensor) -> Tensor:
    """Notes that `copy` has the values of `source`, for as long as neither changes. Returns it."""
    # An inference tensor does not count its changes.
    if source.is_cpu and not (copy.is_cpu or copy.is_meta or copy.is_inference()):
        _sources[copy] = _Source(source, _versions(copy, source))
    return copy


@compat.disable_dynamo
def on_host(tensor: Tensor) -> Tensor:
    """Returns the tensor's values on the CPU, for reading only.

    For an unchanged tensor of the batch this does not wait for the device, as `tensor.cpu()` does.
    Use it for sizes that depend on the data, such as the length of the longest sequence.
    """
    source = _sources.get(tensor)
    if source is None or source.versions != _versions(tensor, source.tensor):
        return tensor.detach().cpu()
    return source.tensor.detach().to(tensor.dtype)
