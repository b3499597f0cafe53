"""Sets whether fp32 products may be rounded to TF32, whichever way the program had set that.

PyTorch has an older and a newer set of switches, and raises when an older one is read while the two
disagree. Libraries read both, so within a run they agree.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def _newer_switches() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def _set_newer(precision: str) -> None:
    for switch in _newer_switches():
        switch.fp32_precision = precision


def _read_older() -> tuple[str, bool]:
    """Returns the older switches for products and for cuDNN. This overwrites the newer ones."""
    _set_newer("ieee")
    matmul = torch.get_float32_matmul_precision()
    try:
        return matmul, torch.backends.cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee".
        return matmul, True


def _set_older(matmul: str, cudnn: bool) -> None:
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn


@contextlib.contextmanager
def allowing_tf32(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids TF32 meanwhile, and then puts every switch back."""
    newer = [switch.fp32_precision for switch in _newer_switches()]
    older = _read_older()
    try:
        _set_older("high" if is_allowed else "highest", is_allowed)
        _set_newer("tf32" if is_allowed else "ieee")
        yield
    finally:
        _set_older(*older)
        for switch, precision in zip(_newer_switches(), newer, strict=True):
            switch.fp32_precision = precision
