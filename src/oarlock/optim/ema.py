"""An exponential moving average (EMA) of the trainable weights."""

from collections.abc import Mapping

from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.shards import LocalShard, local_shard
from oarlock.settings import schema


class ExponentialMovingAverage:
    """Averages the trainable weights over the steps of a run.

    Each rank keeps the average of its own shards, so no method here communicates.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: schema.EmaConfig) -> None:
        self._parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self._averages = {
            name: compat.local_tensor(parameter).detach().clone()
            for name, parameter in self._parameters.items()
        }
        self._settings = settings
        self._is_in_model = False

    def _local_weights(self) -> list[Tensor]:
        return [compat.local_tensor(parameter).detach() for parameter in self._parameters.values()]

    def update(self, step: int) -> None:
        """Moves the average towards the current weights."""
        decay = self._settings.decay
        if self._settings.warmup:
            decay = min(decay, step / (9 + step))
        if self._averages:
            compat.foreach_lerp_(list(self._averages.values()), self._local_weights(), 1 - decay)

    def put_in_model(self, averaged: bool) -> bool:
        """Gives the model the averaged weights if `averaged`, and otherwise the trained weights.

        Returns whether the model had the averaged weights before the call.
        """
        was_in_model = self._is_in_model
        self._is_in_model = averaged
        if was_in_model != averaged:
            # The values are swapped, one tensor at a time, because FSDP and the optimizer hold on
            # to the memory of the weights.
            for weight, other in zip(self._local_weights(), self._averages.values(), strict=True):
                previous = weight.clone()
                weight.copy_(other)
                other.copy_(previous)
        return was_in_model

    def state_dict(self) -> dict[str, LocalShard]:
        """Returns this rank's shard of each average, by parameter name. The shards are views."""
        return {
            name: local_shard(average, like=self._parameters[name])
            for name, average in self._averages.items()
        }

    def load_state_dict(self, state: Mapping[str, LocalShard]) -> None:
        """Loads the averages. An average that `state` lacks restarts from the current weight.

        The shards may be those that `state_dict` returned, filled in place.
        """
        for name, average in self._averages.items():
            if name in state:
                average.copy_(state[name].local)
            else:
                average.copy_(compat.local_tensor(self._parameters[name]).detach())
