"""Lets a model repeat its draws by seeding a global generator, or by restoring its state.

Keyed draws do not move the generators. So each state that is read during a pass is marked with a
number, and restoring a marked state rewinds the keys to where they were. `torch.utils.checkpoint`
relies on that. A caller that sets a seed, or any other state, has chosen its randomness, and the
generator then serves for the rest of the pass.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.compat import interception
from oarlock.patching import Patch
from oarlock.random.batch_dims import Library
from oarlock.random.draws import active, eager_stand_in, is_keyed, is_run_calling, seed_draw

Function = Callable[..., Any]


class _MarkedTuple(tuple[Any, ...]):
    mark = 0


class _MarkedDict(dict[str, Any]):
    mark = 0


def checkpoint_patches() -> list[Patch]:
    """Returns the patches that PyTorch's activation checkpointing needs."""
    return _state_patches(torch, "get_rng_state", "set_rng_state", "torch")


def replay_patches() -> list[Patch]:
    """Returns the patches for all the other ways to seed, read and restore a global generator."""
    patches = [
        *_state_patches(torch.random, "get_rng_state", "set_rng_state", "torch"),
        *_state_patches(random, "getstate", "setstate", "random"),
        *_state_patches(np.random, "get_state", "set_state", "numpy"),
        _patch(random, "seed", _seed, "random"),
        _patch(np.random, "seed", _seed, "numpy"),
    ]
    for owner in (torch, torch.random):
        patches.append(_patch(owner, "manual_seed", _seed, "torch"))
        patches.append(_patch(owner, "seed", _new_seed, "torch"))
    return patches


def _state_patches(owner: object, getter: str, setter: str, library: Library) -> list[Patch]:
    return [_patch(owner, getter, _get_state, library), _patch(owner, setter, _set_state, library)]


def _patch(owner: object, name: str, function: Function, library: Library) -> Patch:
    original = getattr(owner, name)
    keyed = functools.partial(function, original, library)
    return Patch(owner, name, eager_stand_in(original, keyed, is_run_calling))


def _get_state(original: Function, library: Library, *args: Any, **kwargs: Any) -> Any:
    state = original(*args, **kwargs)
    mark = active.scope.save_rewind(library if active.keys_every_draw else None)
    if isinstance(state, Tensor):
        interception.spare_word_of_rng_state(state).fill_(mark)
        return state
    marked = _MarkedDict(state) if isinstance(state, dict) else _MarkedTuple(state)
    marked.mark = mark
    return marked


def _set_state(original: Function, library: Library, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    (state,) = *args, *kwargs.values()
    mark = getattr(state, "mark", 0)
    if isinstance(state, Tensor):
        mark = int(interception.spare_word_of_rng_state(state))
    if not active.scope.rewind_to(mark):
        _note_seeding(library)


def _seed(original: Function, library: Library, *args: Any, **kwargs: Any) -> Any:
    _note_seeding(library)
    return original(*args, **kwargs)


def _new_seed(original: Function, _: Library) -> int:
    """Stands in for `torch.seed`, whose seed would differ between passes and between runs."""
    if not is_keyed():
        return int(original())
    (seed,) = seed_draw("seed", ()).seeds
    torch.manual_seed(seed)
    return seed


def _note_seeding(library: Library) -> None:
    scope = active.scope
    if active.keys_every_draw and library not in scope.seeded:
        scope.seeded = (*scope.seeded, library)
