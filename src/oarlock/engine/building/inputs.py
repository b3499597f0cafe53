"""Decides what of a batch the model's `forward` gets."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from oarlock.data.transfer import to_device
from oarlock.errors import InputError, join_names, suggest
from oarlock.random.activation_sharding import ActivationSharding
from oarlock.random.context import Context
from oarlock.random.keys import RngScope
from oarlock.settings.blocks import Signature


class ModelInputs:
    def __init__(self, module: nn.Module) -> None:
        signature = Signature(module.forward)
        self.wants_context = "context" in signature.parameters
        self._names = [name for name in signature.parameters if name != "context"]
        self._required = [name for name in signature.required() if name != "context"]
        self._order = list(signature.parameters) or ["the input"]
        self._defaults = {
            n: p.default for n, p in signature.parameters.items() if p.default is not p.empty
        }
        self._takes_all = signature.takes_any and not self._names

    def _takes_whole(self, batch: Mapping[str, Any]) -> bool:
        return self._required == ["batch"] and "batch" not in batch

    def _passed(self, batch: Mapping[str, Any]) -> list[str]:
        passed = [name for name in batch if name in self._names or self._takes_all]
        missing = [name for name in self._required if name not in batch]
        if missing or not passed:
            wanted = (missing or self._names or ["nothing"])[0]
            raise InputError(
                f"model: forward takes '{wanted}', but the batch has no such field. "
                f"{suggest(wanted, map(str, batch))}"
            )
        return passed

    def from_batch(
        self, batch: Any, context: Context | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        extra = {"context": context} if self.wants_context else {}
        if isinstance(batch, Mapping) and not self._takes_whole(batch):
            return (), {name: batch[name] for name in self._passed(batch)} | extra
        return (batch[0] if isinstance(batch, tuple | list) else batch,), extra

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """With the defaults of those that were not passed."""
        return self._defaults | dict(zip(self._order, args, strict=False)) | dict(kwargs)

    @contextlib.contextmanager
    def trial_arguments(
        self, batch: Any, positions: range, device: torch.device, dtype: torch.dtype
    ) -> Iterator[tuple[Any, Any, Any]]:
        """Arguments, keywords, and both by name, for a call that is no part of the run."""
        scope = RngScope(nn.Module(), [], device, ActivationSharding())
        with scope.for_samples(0, positions):
            numbers = torch.arange(len(positions), device=device)
            context = Context(1, 1, "train", numbers, {}, dtype, scope)
            args, kwargs = self.from_batch(to_device(batch, device, dtype), context)
            yield args, kwargs, self.by_name(args, kwargs)

    def describe(self, batch: Any) -> str:
        """Also refuses a batch that `forward` cannot be called with."""
        if isinstance(batch, Mapping) and not self._takes_whole(batch):
            passed = self._passed(batch)
            others = join_names((name for name in batch if name not in passed), 20)
            return f"forward gets {join_names(passed, 20)}" + (others and f"; not passed: {others}")
        if len(self._required) > 1:
            raise InputError(
                f"model: forward needs {join_names(self._required)}, but it gets only the first item "
                "of a tuple. Have the dataset, or data.collate, return a dict with those names."
            )
        if isinstance(batch, tuple | list):
            return f"forward gets the first of the batch's {len(batch)} items"
        return "forward gets the whole batch"
