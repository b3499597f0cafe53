"""Dropout whose masks are keyed, so that they are the same on every layout.

While a step runs, `KeyedDropout` replaces `F.dropout` and its channel-wise forms. The replacement
draws nothing from PyTorch's generator. It takes one key for each sample from `random.keys`, and
hashes that key with each element's coordinates in the full, unsplit tensor (`random.stateless`).
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock.patching import Patch, Patches
from oarlock.random import stateless
from oarlock.random.keys import RngScope

DropoutFn = Callable[[Tensor, float, bool, bool], Tensor]

# For each channel-wise dropout function, the number of dimensions that its batched input has.
_BATCHED_NDIM = {"dropout": None, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5}


class KeyedDropout:
    """Replaces PyTorch's dropout functions, and so `nn.Dropout` too, with keyed ones."""

    def __init__(self, model: nn.Module, scope: RngScope) -> None:
        replacements = {}
        for name, batched_ndim in _BATCHED_NDIM.items():
            original = getattr(F, name)
            replacements[id(original)] = _make_keyed_dropout(original, batched_ndim, scope)
        # The model's own files may have said `from torch.nn.functional import dropout`.
        sources = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
        owners = [F, *(sys.modules[name] for name in sources if name in sys.modules)]
        patches = [
            Patch(owner, name, replacements[id(value)])
            for owner in owners
            for name, value in vars(owner).items()
            if id(value) in replacements
        ]
        self._patches = Patches(patches + _rng_state_patches(scope))

    def active(self) -> AbstractContextManager[None]:
        """Returns a context in which dropout is keyed. It may be entered within itself."""
        return self._patches


def _make_keyed_dropout(
    original: DropoutFn, batched_ndim: int | None, scope: RngScope
) -> DropoutFn:
    """Returns the keyed form of one of PyTorch's dropout functions.

    It falls back on `original` outside a pass over samples, and for an input whose first dimension
    cannot be divided among the samples.
    """
    drops_channels = batched_ndim is not None

    def dropout(
        input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        frame = scope.frame
        if frame is None or not training or not 0 < p < 1:
            return original(input, p, training, inplace)
        samples = frame.sample_keys.shape[0]
        if input.ndim == 0 or input.shape[0] % samples:
            return original(input, p, training, inplace)
        if drops_channels and input.ndim != batched_ndim:
            return original(input, p, training, inplace)

        mask_shape = tuple(input.shape)
        if drops_channels:
            mask_shape = mask_shape[:2] + (1,) * (input.ndim - 2)
        sample_shape = mask_shape[1:]
        if mask_shape[0] != samples:
            # The first dimension is taken to be `samples * n`, as in `[batch * heads, ...]`, with
            # each sample's `n` rows next to each other.
            scope.saw_folded_batch = True
            sample_shape = (mask_shape[0] // samples, *sample_shape)

        coordinates = None
        if not drops_channels:
            coordinates = scope.sharding.coordinates(sample_shape, input.device)
        keys = frame.next_keys()
        keep = stateless.keep_mask(keys, sample_shape, p, coordinates).reshape(mask_shape)
        masked = input.mul_(keep) if inplace else input * keep
        return masked.mul_(1 / (1 - p))

    return dropout


def _rng_state_patches(scope: RngScope) -> list[Patch]:
    """Returns patches with which restoring the generator's state also rewinds the keys.

    A model may call `torch.utils.checkpoint` itself, which restores the generator's state so that
    the recomputation draws the same masks. Keyed masks do not come from the generator, so the
    counts of draws in `scope` have to be rewound as well.
    """
    original_get = torch.get_rng_state
    original_set = torch.set_rng_state
    rewind_by_state = WeakTensorKeyDictionary()

    def get_rng_state() -> Tensor:
        state = original_get()
        rewind_by_state[state] = scope.snapshot()
        return state

    def set_rng_state(new_state: Tensor) -> None:
        original_set(new_state)
        if new_state in rewind_by_state:
            rewind_by_state[new_state]()

    return [
        Patch(torch, "get_rng_state", get_rng_state),
        Patch(torch, "set_rng_state", set_rng_state),
    ]
