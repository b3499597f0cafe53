"""An exponential moving average of the trainable weights. A rank keeps that of its own parts."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from oarlock import compat
from oarlock.mesh.parts import Part, part_of
from oarlock.settings import schema


class Average:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: schema.Ema) -> None:
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._tensors = {n: compat.local(p).detach().clone() for n, p in self._parameters.items()}
        self._settings, self._is_in_model = settings, False

    def _live(self) -> list[torch.Tensor]:
        return [compat.local(parameter).detach() for parameter in self._parameters.values()]

    def update(self, step: int) -> None:
        decay = self._settings.decay
        if self._settings.warmup:
            decay = min(decay, step / (9 + step))
        if self._tensors:
            compat.foreach_lerp_(list(self._tensors.values()), self._live(), 1 - decay)

    def put_in_model(self, averaged: bool) -> bool:
        """Gives the model the average, or takes it back. Returns whether the model had it."""
        before, self._is_in_model = self._is_in_model, averaged
        # By value, and one at a time: FSDP and the optimizer hold on to the memory.
        for live, other in (
            zip(self._live(), self._tensors.values(), strict=True) if before != averaged else ()
        ):
            held = live.clone()
            live.copy_(other)
            other.copy_(held)
        return before

    def parts(self) -> dict[str, Part]:
        return {n: part_of(tensor, like=self._parameters[n]) for n, tensor in self._tensors.items()}

    def restart(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors[name].copy_(compat.local(self._parameters[name]).detach())
