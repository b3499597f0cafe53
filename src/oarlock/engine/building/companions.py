"""Companions: frozen models beside the one in training, such as a teacher or a reference policy.

Each entry of the `companions` setting is built and laid out on the mesh as the main model is,
except that it is not cut into pipeline stages. The task and the model call it as
`context.companions[name]`.
"""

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
from oarlock.checkpoint.warm_start import WarmStart
from oarlock.data.loader import MicroBatch
from oarlock.data.transfer import map_tensors
from oarlock.distributed.devices import DTYPES
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.construct import check_and_cast_model, instantiate_model
from oarlock.engine.building.initialization import initialize_weights
from oarlock.engine.building.model import ModelFactory, ParallelModel, weights_dtype
from oarlock.errors import InputError, suggest
from oarlock.parallel.pipeline.interception import call_as_one_operation
from oarlock.parallel.trial import try_meta_copy
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, schema


class Companion:
    """A proxy for a frozen model, or for one of its submodules, that the user's code can call.

    It has the module's methods, submodules and attributes. Each call gathers sharded weights, and
    runs in evaluation mode and in the companion's own precision. Gradients pass through it to the
    inputs that require them, as a perceptual loss needs.
    """

    def __init__(self, model: ParallelModel, dtype: torch.dtype | None) -> None:
        self._model = model
        self._dtype = dtype
        self._main_model = model  # Until `Companions.attach_to` is called.
        self._module: Any = model.module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "forward":
            return self
        attribute = getattr(self._module, name)
        is_users_method = inspect.ismethod(attribute) and not hasattr(nn.Module, name)
        if is_users_method:
            return functools.partial(self._run, attribute)
        return self._wrap_submodule(attribute)

    def __getitem__(self, index: Any) -> Any:
        return self._wrap_submodule(self._module[index])

    def _wrap_submodule(self, value: Any) -> Any:
        """Returns a proxy for a submodule, and any other value as it is."""
        if not isinstance(value, nn.Module):
            return value
        proxy = copy.copy(self)
        proxy._module = value
        return proxy

    @compat.disable_dynamo
    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, a submodule or a method, as part of the main model's pass."""
        call = functools.partial(self._call, function)
        return call_as_one_operation("a companion", call, args, kwargs)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        main_model = self._main_model
        if model.module.training:
            model.module.eval()
        main_model.gradients.check_lockstep("a call of a companion")
        if self._dtype is not None:
            args, kwargs = _cast_floats((args, kwargs), self._dtype)
        if function is not model.module:
            function = model.gradients.with_gathered_weights(function)
        with model.gradients.forward_pass(), self._autocast():
            output = function(*args, **kwargs)
        if not any(getattr(leaf, "requires_grad", False) for leaf in compat.tree_leaves(output)):
            model.gradients.reshard()  # No backward pass will need the weights.
        if self._dtype in (None, main_model.compute_dtype):
            return output
        return _cast_floats(output, main_model.dtype)

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        """Returns autocast for the companion's own `precision`, or else leaves the run's active."""
        if self._dtype is None:
            return contextlib.nullcontext()
        is_half = self._dtype.itemsize == 2
        return torch.autocast(self._model.device.type, self._dtype if is_half else None, is_half)


class Companions(Mapping[str, Companion]):
    """Builds the run's companions, and maps their names to them. All ranks construct it together.

    `prepare` gets each companion's name, its new module and the facts. `in_tiles` is explained in
    `ParallelModel.init_weights`, and the other arguments in `build_model`.
    """

    def __init__(
        self,
        settings: Settings,
        mesh: Mesh,
        facts: Mapping[str, Any],
        sample: MicroBatch | None,
        in_tiles: bool,
        model_factory: ModelFactory,
        prepare: Callable[[str, nn.Module, Mapping[str, Any]], None],
    ) -> None:
        self._mesh = mesh
        self.models: dict[str, ParallelModel] = {}
        self._companions: dict[str, Companion] = {}
        for name, config in settings.companions.items():
            own_settings = _companion_settings(config, settings)
            with _prefix_errors(name):
                warm_start = WarmStart.of(own_settings, mesh)
            with mesh.sync_errors():
                module = _construct_frozen(name, config, own_settings, facts, prepare)
            with _prefix_errors(name):
                meta_copy = try_meta_copy(module) if mesh.layout.pipeline > 1 else None
                if meta_copy is not None:
                    meta_copy.to(weights_dtype(settings))
                model = model_factory(module, own_settings, mesh, sample, meta_copy)
                initialize_weights(model, warm_start, mesh, weights_follow=False, in_tiles=in_tiles)
            self.models[name] = model
            self._companions[name] = Companion(model, _own_dtype(config))

    def attach_to(self, main: ParallelModel) -> None:
        """Gives each companion the model in training, which is built after the companions."""
        for companion in self._companions.values():
            companion._main_model = main

    @property
    def need_every_rank(self) -> bool:
        """Whether a companion is sharded in such a way that all ranks have to call it together."""
        return any(model.gradients.needs_every_rank for model in self.models.values())

    @functools.cached_property
    def checksums(self) -> dict[str, int]:
        """A checksum of each companion's weights, which checkpoints hold in place of them."""
        return {
            name: derive_key(sorted(model.state.frozen_checksums(self._mesh).items())) >> 12
            for name, model in self.models.items()
        }

    def changed_since(self, checkpoint: Checkpoint) -> list[str]:
        """Returns the names of the companions that had other weights at the checkpoint."""
        current = self.checksums
        saved = checkpoint.metadata["companions"]
        return [name for name in current if saved.get(name, current[name]) != current[name]]

    def close(self) -> None:
        """Removes Oarlock's hooks from every companion."""
        for model in self.models.values():
            model.close()

    def __getitem__(self, name: str) -> Companion:
        if name not in self._companions:
            hint = suggest(name, self)
            raise _UnknownCompanion(f"The settings name no companion '{name}'. {hint}")
        return self._companions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._companions)

    def __len__(self) -> int:
        return len(self._companions)


class _UnknownCompanion(InputError, KeyError):
    """An input error that is also a `KeyError`, so that `get` and `in` work on `Companions`."""

    __str__ = InputError.__str__


def _companion_settings(config: schema.CompanionConfig, settings: Settings) -> Settings:
    """Returns the settings of a run that would have this companion for its model."""
    changes = {n: getattr(config, n) for n in ("init_from", "weight_map", "meta_device", "plan")}
    if config.model is None:
        # A companion without a `model` is the main model with its starting weights, apart from the
        # settings that the companion gives itself.
        defaults = schema.CompanionConfig()
        changes = {n: value for n, value in changes.items() if value != getattr(defaults, n)}
        if config.init_from is not None:
            changes["weight_map"] = config.weight_map
        elif settings.init_from:
            changes["init_from"] = settings.init_from.model_copy(update={"optimizer": False})
    model = config.model or settings.model
    if not model.is_factory() and model.type is settings.model.type:
        model = replace(model, type=copy.deepcopy(model.type))
    changes |= {
        "model": model,
        "lora": None,
        "tables": [] if config.model else settings.tables,
        "parameter_groups": [],
        "updates": {},
        "compile": False,
        "recompute": False,
    }
    if config.precision and settings.precision != "fp64":
        changes["precision"] = "fp32"  # So that FSDP does not cast the weights that it gathers.
    return settings.model_copy(update=changes)


def _own_dtype(config: schema.CompanionConfig) -> torch.dtype | None:
    """Returns the dtype that the companion's settings ask for, or None to follow the run."""
    return DTYPES.get(config.precision or "")


def _construct_frozen(
    name: str,
    config: schema.CompanionConfig,
    settings: Settings,
    facts: Mapping[str, Any],
    prepare: Callable[[str, nn.Module, Mapping[str, Any]], None],
) -> nn.Module:
    """Constructs a companion's module, frozen, in evaluation mode and in its own dtype."""
    # If the companion has its own `model` block, errors from it already begin with
    # `companions.<name>.model`.
    with contextlib.nullcontext() if config.model else _prefix_errors(name):
        built = instantiate_model(settings, facts)
    with _prefix_errors(name):
        module = check_and_cast_model(built, settings)
        prepare(name, module, facts)
    module.requires_grad_(False).eval()
    dtype = _own_dtype(config)
    if dtype is not None:
        # Buffers that are not saved, such as rotary tables, keep their precision.
        for tensor in module.state_dict(keep_vars=True).values():
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
    return module


@contextlib.contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    """Puts the companion's key in front of the message of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"companions.{name}: {error}") from error


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Returns a nested value with its floating-point tensors cast to `dtype`."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return map_tensors(cast, value)
