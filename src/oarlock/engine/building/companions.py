"""Frozen models beside the one in training: a teacher, a reference, an encoder."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.warm_start import WarmStart, initialize_weights
from oarlock.data.transfer import map_tensors
from oarlock.distributed.devices import DTYPES
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.construct import construct_model, put_to_rest
from oarlock.engine.building.model import ParallelModel
from oarlock.errors import InputError, suggest
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, schema


def _settings_of(given: schema.CompanionConfig, settings: Settings) -> Settings:
    """Those of a run that would have this companion for its model."""
    own = {n: getattr(given, n) for n in ("init_from", "weight_map", "meta_device", "plan")}
    model = given.model or settings.model
    if given.model is None:  # The model as it starts, but for what the companion says.
        own = {
            n: value for n, value in own.items() if value != getattr(schema.CompanionConfig(), n)
        }
        if given.init_from is None and settings.init_from:
            own["init_from"] = settings.init_from.model_copy(update={"optimizer": False})
        elif given.init_from is not None:
            own["weight_map"] = given.weight_map
    if not model.is_factory() and model.type is settings.model.type:
        model = replace(model, type=copy.deepcopy(model.type))
    fixed: dict[str, Any] = {
        "lora": None,
        "tables": [] if given.model else settings.tables,
        "parameter_groups": [],
        "compile": False,
        "recompute": False,
    }
    if given.precision and settings.precision != "fp64":  # Sharding is to cast nothing.
        fixed["precision"] = "fp32"
    return settings.model_copy(update={**own, **fixed, "model": model})


class Companion:
    """Is called as the module is, and has its methods, parts and attributes."""

    def __init__(self, model: ParallelModel, dtype: torch.dtype | None) -> None:
        self._model = model
        self._dtype = dtype
        self._beside: ParallelModel = model
        self._part: Any = model.module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._part, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "forward":
            return self
        found = getattr(self._part, name)
        is_own_method = inspect.ismethod(found) and not hasattr(nn.Module, name)
        return functools.partial(self._run, found) if is_own_method else self._wrapped(found)

    def __getitem__(self, index: Any) -> Any:
        return self._wrapped(self._part[index])

    def _wrapped(self, found: Any) -> Any:
        if not isinstance(found, nn.Module):
            return found
        part = copy.copy(self)
        part._part = found
        return part

    @compat.disable_dynamo
    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gradients pass through it to inputs that need them, as a perceptual loss wants."""
        model = self._model
        beside = self._beside
        if model.module.training:
            model.module.eval()
        beside.gradients.check_lockstep("a call of a companion")
        model.scope.sharding.reset(beside.scope.sharding.splits_sequences)
        if self._dtype is not None:
            args, kwargs = _cast((args, kwargs), self._dtype)
        if function is not model.module:
            function = model.gradients.with_gathered_weights(function)
        with model.gradients.forward_pass(), self._precision():
            output = function(*args, **kwargs)
        if not any(getattr(leaf, "requires_grad", False) for leaf in compat.tree_leaves(output)):
            model.gradients.reshard()
        is_alike = self._dtype in (None, beside.compute_dtype)
        return output if is_alike else _cast(output, beside.dtype)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self._dtype is None:
            return contextlib.nullcontext()
        is_half = self._dtype.itemsize == 2
        return torch.autocast(self._model.device.type, self._dtype if is_half else None, is_half)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return map_tensors(cast, value)


class Companions(Mapping[str, Companion]):
    def __init__(
        self, settings: Settings, mesh: Mesh, facts: Mapping[str, Any], sample: Any, in_tiles: bool
    ) -> None:
        self._mesh = mesh
        self.models: dict[str, ParallelModel] = {}
        self._companions: dict[str, Companion] = {}
        for name, given in settings.companions.items():
            own = _settings_of(given, settings)
            dtype = DTYPES.get(given.precision or "")
            with _named(name):
                warm_start = WarmStart.of(own, mesh)
                with mesh.sync_errors():
                    put_to_rest(module := construct_model(own, facts), dtype)
                model = ParallelModel(module, own, mesh, sample)
                initialize_weights(model, warm_start, mesh, weights_follow=False, in_tiles=in_tiles)
            self.models[name], self._companions[name] = model, Companion(model, dtype)

    def attach_to(self, main: ParallelModel) -> None:
        for companion in self._companions.values():
            companion._beside = main

    @property
    def need_every_rank(self) -> bool:
        return any(model.gradients.needs_every_rank for model in self.models.values())

    @functools.cached_property
    def checksums(self) -> dict[str, int]:
        """Checkpoints hold these in place of the weights."""
        return {
            name: derive_key(sorted(model.state.frozen_checksums(self._mesh).items())) >> 12
            for name, model in self.models.items()
        }

    def changed_since(self, checkpoint: Checkpoint) -> list[str]:
        now = self.checksums
        before = checkpoint.metadata["companions"]
        return [name for name in now if before.get(name, now[name]) != now[name]]

    def close(self) -> None:
        for model in self.models.values():
            model.close()

    def __getitem__(self, name: str) -> Companion:
        if name not in self._companions:
            raise _Unknown(f"The settings name no companion '{name}'. {suggest(name, self)}")
        return self._companions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._companions)

    def __len__(self) -> int:
        return len(self._companions)


class _Unknown(InputError, KeyError):
    __str__ = InputError.__str__


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if str(error).startswith("companions."):
            raise
        raise InputError(f"companions.{name}: {error}") from error
