"""Puts the keyed functions in the place of PyTorch's, NumPy's and Python's while a pass runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock.compat import interception
from oarlock.patching import Patch, Patches, source_modules, with_imported_names
from oarlock.random import sampling
from oarlock.random.batch_dims import METHOD_PREFIX
from oarlock.random.draws import active, is_seeded
from oarlock.random.dropout import BATCHED_NDIM, keyed_alpha_dropout, keyed_attention, keyed_dropout
from oarlock.random.host_sampling import host_patches
from oarlock.random.keys import RngScope
from oarlock.random.recurrent import recurrent_patches
from oarlock.random.replay import checkpoint_patches, replay_patches
from oarlock.random.seeds import derive_key

# These call a function that draws, which the compiler would not see.
_DRAW_INSIDE = ("gumbel_softmax",)

_applied: list["RandomPatches"] = []


class RandomPatches(Patches):
    """A context in which random draws are keyed. It may be entered within itself.

    Args:
        scope: The source of the keys.
        callers: The model's modules and the task. They may hold random functions as attributes, and
            their source files may have imported such functions by name.
        keys_every_draw: If it is false, only dropout on a tensor with the batch first is keyed.
    """

    def __init__(self, scope: RngScope, callers: Sequence[object], keys_every_draw: bool) -> None:
        self._scope = scope
        self._keys_every_draw = keys_every_draw
        patches = [
            Patch(F, name, keyed_dropout(getattr(F, name), ndim))
            for name, ndim in BATCHED_NDIM.items()
        ]
        patches.append(Patch(torch.jit, "script", _unpatched_script(torch.jit.script)))
        holders: list[object] = [*source_modules(callers)]
        if keys_every_draw:
            patches += _sampling_patches(scope) + host_patches() + replay_patches()
            if any(isinstance(caller, nn.RNNBase) for caller in callers):
                patches += recurrent_patches()
            if any(isinstance(caller, nn.MultiheadAttention) for caller in callers):
                patches += interception.multi_head_attention_patches()
            holders += [caller for caller in callers if isinstance(caller, nn.Module)]
        super().__init__(with_imported_names(patches, holders) + checkpoint_patches())

    def __enter__(self) -> None:
        interception.prime_function_tables()
        super().__enter__()
        _applied.append(self)
        active.scope = self._scope
        active.keys_every_draw = self._keys_every_draw

    def __exit__(self, *exception: object) -> None:
        if self._keys_every_draw and len(_applied) == 1 and is_seeded("torch"):
            # A seed that one pass has set must not reach the next, which may set it again.
            seed = derive_key(self._scope.pass_seed, self._scope.positions[0]) >> 1
            torch.default_generator.manual_seed(seed)
        _applied.pop()
        active.scope = _applied[-1]._scope if _applied else None
        active.keys_every_draw = bool(_applied) and _applied[-1]._keys_every_draw
        super().__exit__(*exception)


@contextlib.contextmanager
def _lifted() -> Iterator[None]:
    """Puts the original functions back for the length of a `with` block."""
    with contextlib.ExitStack() as undo:
        if _applied and threading.get_ident() == active.scope.thread:
            for patches in reversed(_applied):
                Patches.__exit__(patches)
                undo.callback(Patches.__enter__, patches)
        yield


def _unpatched_script(original: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `torch.jit.script` that sees PyTorch's own functions, as it must."""

    def script(obj: Any, optimize: Any = None, _frames_up: int = 0, *args: Any, **rest: Any) -> Any:
        with _lifted():
            return original(obj, optimize, _frames_up + 1, *args, **rest)

    return script


def _sampling_patches(scope: RngScope) -> list[Patch]:
    dropout = keyed_dropout(F.dropout, None)
    patches = [
        Patch(torch, "dropout", lambda input, p, train: dropout(input, p, train)),
        Patch(F, "scaled_dot_product_attention", keyed_attention(F.scaled_dot_product_attention)),
        Patch(F, "alpha_dropout", keyed_alpha_dropout(F.alpha_dropout, False)),
        Patch(F, "feature_alpha_dropout", keyed_alpha_dropout(F.feature_alpha_dropout, True)),
    ]
    patches += [Patch(F, name, interception.inlinable(getattr(F, name))) for name in _DRAW_INSIDE]
    for owner, prefix, functions in (
        (torch, "", sampling.FUNCTIONS),
        (F, "", sampling.FUNCTIONAL),
        (Tensor, METHOD_PREFIX, sampling.METHODS),
    ):
        for name, keyed in functions.items():
            stand_in = sampling.hashed(getattr(owner, name), keyed, prefix + name)
            patches.append(Patch(owner, name, stand_in))
            if owner is Tensor:
                scope.patched_methods[stand_in.__name__] = stand_in
    for name, event_ndim in sampling.SEEDED_FUNCTIONS.items():
        stand_in = sampling.seeded_by_sample(getattr(torch, name), name, event_ndim)
        patches.append(Patch(torch, name, stand_in))
    return patches
