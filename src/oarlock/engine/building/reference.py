"""The reference model of a task that has `needs_reference`: the model as it was before training.

With LoRA that is the model itself with its adapters switched off, which takes no memory. Otherwise
it is the companion `reference`, which is added if the settings do not have it.
"""

from collections.abc import Callable
from typing import Any

from oarlock.engine.building.companions import Companions
from oarlock.engine.building.model import ParallelModel
from oarlock.errors import InputError
from oarlock.nn.lora import DOWN, UP, without_adapters
from oarlock.settings import Settings, schema

REFERENCE = "reference"


def with_reference(settings: Settings) -> Settings:
    """Returns the settings with the companion `reference`, unless LoRA makes that needless."""
    if REFERENCE in settings.companions or (settings.lora and not settings.lora.train):
        return settings
    companions = {**settings.companions, REFERENCE: schema.CompanionConfig()}
    return settings.model_copy(update={"companions": companions})


def find_reference(model: ParallelModel, companions: Companions) -> Callable[..., Any]:
    """Returns a function that takes the model's arguments, and gives the reference's output."""
    if REFERENCE in companions:
        output_layers = companions.models[REFERENCE].output_layers

        def call_companion(*args: Any, **kwargs: Any) -> Any:
            with output_layers.active():
                return companions[REFERENCE](*args, **kwargs)

        return call_companion

    for name, parameter in model.module.named_parameters():
        if parameter.requires_grad and not name.endswith((DOWN, UP)):
            raise InputError(
                f"task: its reference would be the model without its adapters, but {name} is "
                "trained too. For a frozen copy of the model, add `companions: {reference: {}}`."
            )

    def call_without_adapters(*args: Any, **kwargs: Any) -> Any:
        with without_adapters(model.module):
            return model.module(*args, **kwargs)

    return call_without_adapters
