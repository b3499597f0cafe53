"""An exponential moving average of the trainable weights. A rank keeps that of its own parts."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from oarlock import compat
from oarlock.distributed.shards import LocalShard, local_shard
from oarlock.settings import schema


class ExponentialMovingAverage:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: schema.EmaConfig) -> None:
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._tensors = {
            n: compat.local_tensor(p).detach().clone() for n, p in self._parameters.items()
        }
        self._settings = settings
        self._is_in_model = False

    def _live(self) -> list[torch.Tensor]:
        return [compat.local_tensor(parameter).detach() for parameter in self._parameters.values()]

    def update(self, step: int) -> None:
        decay = self._settings.decay
        if self._settings.warmup:
            decay = min(decay, step / (9 + step))
        if self._tensors:
            compat.foreach_lerp_(list(self._tensors.values()), self._live(), 1 - decay)

    def put_in_model(self, averaged: bool) -> bool:
        """Gives the model the average, or takes it back. Returns whether the model had it."""
        before = self._is_in_model
        self._is_in_model = averaged
        # By value, and one at a time: FSDP and the optimizer hold on to the memory.
        for live, other in (
            zip(self._live(), self._tensors.values(), strict=True) if before != averaged else ()
        ):
            held = live.clone()
            live.copy_(other)
            other.copy_(held)
        return before

    def state_dict(self) -> dict[str, LocalShard]:
        return {
            n: local_shard(tensor, like=self._parameters[n]) for n, tensor in self._tensors.items()
        }

    def load_state_dict(self, state: Mapping[str, LocalShard]) -> None:
        """Loads the averages. That of a parameter which `state` lacks restarts from its weight.

        The shards may be those of `state_dict()`, filled in place.
        """
        for name, average in self._tensors.items():
            if name in state:
                average.copy_(state[name].local)
            else:
                average.copy_(compat.local_tensor(self._parameters[name]).detach())

    def restart(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors[name].copy_(compat.local_tensor(self._parameters[name]).detach())
