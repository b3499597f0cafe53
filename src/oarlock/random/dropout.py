"""Dropout whose masks do not depend on the layout."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from oarlock.random import stateless
from oarlock.random.keys import RngScope

# Each function, with the rank of the batched input of which it drops whole channels.
_FUNCTIONS = {"dropout": None, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5}


def _keyed(plain: Callable[..., Tensor], channel_rank: int | None, scope: RngScope) -> Any:
    def dropout(
        input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        frame = scope.frame
        if frame is None or not training or not 0 < p < 1:
            return plain(input, p, training, inplace)
        samples = frame.sample_keys.shape[0]
        if input.ndim == 0 or input.shape[0] % samples or channel_rank not in (None, input.ndim):
            return plain(input, p, training, inplace)
        shape = input.shape if channel_rank is None else (*input.shape[:2], *[1] * (input.ndim - 2))
        # Heads or tokens may be folded into the first dimension, behind the sample.
        folded = () if shape[0] == samples else (shape[0] // samples,)
        scope.saw_folded_batch = scope.saw_folded_batch or bool(folded)
        each = (*folded, *shape[1:])
        places = None if channel_rank else scope.sharding.coordinates(each, input.device)
        keep = stateless.keep_mask(frame.next_keys(), each, p, places).reshape(shape)
        return (input.mul_(keep) if inplace else input * keep).mul_(1 / (1 - p))

    return dropout


def _generator_state_with_keys(scope: RngScope) -> list[tuple[dict[str, Any], str, Any, Any]]:
    """`torch.utils.checkpoint` gets the same masks twice by rewinding the generator's state."""
    get_plain = torch.get_rng_state
    set_plain = torch.set_rng_state
    bookmarks = WeakTensorKeyDictionary()

    def get_rng_state() -> Tensor:
        state = get_plain()
        bookmarks[state] = scope.snapshot()
        return state

    def set_rng_state(new_state: Tensor) -> None:
        set_plain(new_state)
        if new_state in bookmarks:
            bookmarks[new_state]()

    return [
        (vars(torch), "get_rng_state", get_plain, get_rng_state),
        (vars(torch), "set_rng_state", set_plain, set_rng_state),
    ]


class KeyedDropout:
    """Stands in for `F.dropout`, and so for `nn.Dropout`, while a step runs."""

    def __init__(self, model: nn.Module, scope: RngScope) -> None:
        keyed = {
            id(getattr(F, name)): _keyed(getattr(F, name), rank, scope)
            for name, rank in _FUNCTIONS.items()
        }
        # The model's own files may have said `from torch.nn.functional import dropout`.
        sources = {cls.__module__ for module in model.modules() for cls in type(module).__mro__}
        spaces = [vars(F), *(vars(sys.modules[name]) for name in sources if name in sys.modules)]
        self._bindings = [
            (space, name, value, keyed[id(value)])
            for space in spaces
            for name, value in space.items()
            if id(value) in keyed
        ] + _generator_state_with_keys(scope)
        self._is_active = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._is_active:
            yield
            return
        self._is_active = True
        for space, name, _, keyed in self._bindings:
            space[name] = keyed
        try:
            yield
        finally:
            self._is_active = False
            for space, name, plain, _ in self._bindings:
                space[name] = plain
