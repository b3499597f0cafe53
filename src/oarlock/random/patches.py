"""Puts the keyed functions in the place of PyTorch's, NumPy's and Python's while a pass runs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock.compat.interception import (
    PRIVATE_SAMPLERS,
    inlinable,
    multi_head_attention_patches,
    prime_function_tables,
)
from oarlock.patching import Patch, Patches, source_modules, with_imported_names
from oarlock.random import sampling
from oarlock.random.batch_dims import METHOD_PREFIX
from oarlock.random.dropout import BATCHED_NDIM, keyed_attention, keyed_dropout
from oarlock.random.host_sampling import HostSampling
from oarlock.random.keys import RngScope
from oarlock.random.recurrent import recurrent_patches

# These call a function that draws, which the compiler would not see.
_DRAW_INSIDE = ("gumbel_softmax",)
_SEEDED_IN_TORCH = ("poisson", "binomial", *PRIVATE_SAMPLERS)
_SEEDED_IN_FUNCTIONAL = ("alpha_dropout", "feature_alpha_dropout")


class RandomPatches(Patches):
    """A context in which random draws are keyed. It may be entered within itself.

    Args:
        scope: The source of the keys.
        callers: The model's modules and the task. Their source files may have imported the random
            functions by name.
        keys_every_draw: If it is false, only dropout on a tensor with the batch first is keyed.
    """

    def __init__(self, scope: RngScope, callers: Sequence[object], keys_every_draw: bool) -> None:
        patches = [
            Patch(F, name, keyed_dropout(getattr(F, name), ndim, scope, not keys_every_draw))
            for name, ndim in BATCHED_NDIM.items()
        ]
        if keys_every_draw:
            patches += _sampling_patches(scope) + HostSampling(scope).patches()
            if any(isinstance(caller, nn.RNNBase) for caller in callers):
                patches += recurrent_patches()
            if any(isinstance(caller, nn.MultiheadAttention) for caller in callers):
                patches += multi_head_attention_patches()
        patches = with_imported_names(patches, source_modules(callers))
        super().__init__(patches + _rng_state_patches(scope))

    def __enter__(self) -> None:
        prime_function_tables()
        super().__enter__()


def _sampling_patches(scope: RngScope) -> list[Patch]:
    dropout = keyed_dropout(F.dropout, None, scope, only_batch_first=False)
    patches = [
        Patch(torch, "dropout", lambda input, p, train: dropout(input, p, train)),
        Patch(
            F,
            "scaled_dot_product_attention",
            keyed_attention(F.scaled_dot_product_attention, scope),
        ),
    ]
    patches += [Patch(F, name, inlinable(getattr(F, name))) for name in _DRAW_INSIDE]
    for owner, prefix, functions in (
        (torch, "", sampling.FUNCTIONS),
        (F, "", sampling.FUNCTIONAL),
        (Tensor, METHOD_PREFIX, sampling.METHODS),
    ):
        for name, keyed in functions.items():
            stand_in = sampling.hashed(getattr(owner, name), keyed, prefix + name, scope)
            patches.append(Patch(owner, name, stand_in))
            if owner is Tensor:
                scope.patched_methods[stand_in.__name__] = stand_in
    for module, names in ((torch, _SEEDED_IN_TORCH), (F, _SEEDED_IN_FUNCTIONAL)):
        for name in names:
            stand_in = sampling.seeded_by_row(getattr(module, name), name, scope)
            patches.append(Patch(module, name, stand_in))
    return patches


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
