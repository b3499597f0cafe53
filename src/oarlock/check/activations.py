"""Notes what each module is given and returns, in a form that any layout can be compared in."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.nn.attention import Attention
from oarlock.random.keys import RngScope
from oarlock.random.seeds import generator_fingerprint


class Event(NamedTuple):
    path: str
    side: str
    """`input` or `output`."""
    call: int


class Sketch(NamedTuple):
    """Of one sample's tensor. The sketches of its parts add up to that of the whole."""

    size: int
    squares: float


@dataclass
class Testimony:
    """One rank's, over the first step."""

    place: dict[str, int]
    sketches: dict[Event, dict[int, Sketch]] = field(default_factory=dict)
    """In the order of first occurrence, and within that by the sample's position."""
    draws: set[Event] = field(default_factory=set)
    """The events just before which something drew from a global generator."""
    task_draws: bool = False
    counts_samples: bool = True
    """Whether the loss's count was always the number of samples."""
    own_layers: set[str] = field(default_factory=set)
    batch_norms: set[str] = field(default_factory=set)
    widths: dict[str, tuple[int, int]] = field(default_factory=dict)


class Witness:
    def __init__(self, model: nn.Module, scope: RngScope, place: dict[str, int]) -> None:
        self._model = model
        self._scope = scope
        self.testimony = Testimony(place)
        self._calls: Counter[tuple[range, str, str]] = Counter()
        self._state: int | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        testimony = self.testimony
        with contextlib.ExitStack() as hooks:
            for path, module in self._model.named_modules():
                testimony.own_layers |= {path} if isinstance(module, Attention) else set()
                if isinstance(module, compat.BatchNorm) and module.training:
                    testimony.batch_norms.add(path)
                if isinstance(module, nn.Linear):
                    testimony.widths[path] = module.in_features, module.out_features
                before = functools.partial(self._before, path)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(
                    module.register_forward_hook(functools.partial(self._after, path))
                )
            yield

    def has_drawn(self) -> bool:
        """Since it was last asked."""
        before = self._state
        self._state = generator_fingerprint(torch.device("cpu"))
        return before not in (None, self._state)

    def _before(self, path: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._note(path, "input", (args, kwargs))

    def _after(self, path: str, _: nn.Module, _args: Any, output: Any) -> None:
        self._note(path, "output", output)

    def _note(self, path: str, side: str, value: Any) -> None:
        if compat.is_in_backward():
            return
        positions = self._scope.positions
        event = Event(path, side, self._calls[positions, path, side])
        self._calls[positions, path, side] += 1
        if self.has_drawn():
            self.testimony.draws.add(event)
        by_position = self.testimony.sketches.setdefault(event, {})
        tensors = [
            t for t in compat.tree_leaves(value) if isinstance(t, Tensor) and t.is_floating_point()
        ]
        if tensors and tensors[0].shape[:1] == (len(positions),):
            rows = tensors[0].detach().reshape(len(positions), -1).double().nan_to_num(0, 0, 0)
            for position, squares in zip(positions, rows.square().sum(1).tolist(), strict=True):
                by_position[position] = Sketch(rows.shape[1], squares)
