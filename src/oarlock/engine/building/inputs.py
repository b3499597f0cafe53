"""Turns a batch into the arguments of the model's `forward`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from oarlock.data.transfer import to_device
from oarlock.errors import InputError, join_names, suggest
from oarlock.parallel.trial import ForwardArguments
from oarlock.random.context import Context
from oarlock.random.keys import RngScope
from oarlock.settings.blocks import Signature


class ModelInputs:
    """Decides from the signature of `forward` which parts of a batch it gets.

    - From a dict, `forward` gets as keywords the fields that match its parameters, or all fields if
      it has only `**kwargs`. But `forward(batch)` gets the dict itself, unless that has a field
      named `batch`.
    - From a tuple or a list, `forward` gets the first item.
    - Any other batch is passed as it is.

    A parameter named `context` gets the pass's `Context`.

    Attributes:
        trial_update: The `update` of that context in a trial call.
    """

    def __init__(self, module: nn.Module) -> None:
        signature = Signature(module.forward)
        self.wants_context = "context" in signature.parameters
        self.trial_update: str | None = None
        self._names = [name for name in signature.parameters if name != "context"]
        self._required = [name for name in signature.required() if name != "context"]
        self._takes_all_fields = signature.takes_any and not self._names

    def from_batch(
        self, batch: Any, context: Context | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the positional and the keyword arguments for `forward`."""
        extra = {"context": context} if self.wants_context else {}
        if isinstance(batch, Mapping) and not self._takes_whole_dict(batch):
            return (), {name: batch[name] for name in self._select_fields(batch)} | extra
        if isinstance(batch, tuple | list):
            return (batch[0],), extra
        return (batch,), extra

    @contextlib.contextmanager
    def trial_arguments(
        self, batch: Any, positions: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> Iterator[ForwardArguments]:
        """Yields the arguments for a trial call of `forward`, such as one that counts FLOPs.

        Their `Context` has a separate `RngScope`, so the call does not affect the run's random
        draws.
        """
        scope = RngScope(nn.Module(), [], device)
        with scope.for_samples(0, positions):
            sample_numbers = torch.arange(len(positions), device=device)
            context = Context(1, 1, "train", sample_numbers, {}, self.trial_update, dtype, scope)
            args, kwargs = self.from_batch(to_device(batch, device, dtype), context)
            yield ForwardArguments(args, kwargs)

    def describe(self, batch: Any) -> str:
        """Says, for the log, what `forward` gets. Raises an error if the batch does not fit it."""
        if isinstance(batch, Mapping) and not self._takes_whole_dict(batch):
            passed = self._select_fields(batch)
            text = f"forward gets {join_names(passed, 20)}"
            others = join_names((name for name in batch if name not in passed), 20)
            return f"{text}; not passed: {others}" if others else text
        if len(self._required) > 1:
            required = join_names(self._required)
            raise InputError(
                f"model: forward needs {required}, but it gets only the first item "
                "of a tuple. Have the dataset, or data.collate, return a dict with those names."
            )
        if isinstance(batch, tuple | list):
            return f"forward gets the first of the batch's {len(batch)} items"
        return "forward gets the whole batch"

    def _takes_whole_dict(self, batch: Mapping[str, Any]) -> bool:
        return self._required == ["batch"] and "batch" not in batch

    def _select_fields(self, batch: Mapping[str, Any]) -> list[str]:
        """Returns the names of the fields to pass. Raises an error if a required one is missing."""
        passed = [name for name in batch if name in self._names or self._takes_all_fields]
        missing = [name for name in self._required if name not in batch]
        if missing or not passed:
            wanted = (missing or self._names or ["nothing"])[0]
            raise InputError(
                f"model: forward takes '{wanted}', but the batch has no such field. "
                f"{suggest(wanted, map(str, batch))}"
            )
        return passed
