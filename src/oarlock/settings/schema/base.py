"""The base class of the schema's sections, and the annotated types that its fields share."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, WrapValidator

from oarlock.settings.blocks import TypeBlock
from oarlock.settings.limits import MAX_COUNT


class Section(BaseModel):
    """A group of settings, such as `data` or `mesh`. A key that it does not list is an error."""

    # With `defer_build`, a command waits for one validator to be built, not for one per section.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    def type_blocks(self, prefix: str = "") -> Iterator[tuple[str, TypeBlock]]:
        """Yields every `type` block in this section and its subsections, with its dotted key."""
        for name in type(self).model_fields:
            for key, item in _field_entries(prefix + name, getattr(self, name)):
                if isinstance(item, TypeBlock):
                    yield key, item
                elif isinstance(item, Section):
                    yield from item.type_blocks(key + ".")


def _field_entries(key: str, value: object) -> list[tuple[str, object]]:
    """Returns the items of a list or a dict with their keys, or else the field's own value."""
    if isinstance(value, list):
        return [(f"{key}.{index}", item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return [(f"{key}.{name}", item) for name, item in value.items()]
    return [(key, value)]


def should_be(description: str) -> WrapValidator:
    """Returns a validator that gives a union one error message: "it should be {description}".

    Without it, pydantic reports a separate error for each member of the union.
    """

    def validate(value: object, default_validator: Callable[[object], object]) -> object:
        try:
            return default_validator(value)
        except ValueError:
            raise ValueError(f"it should be {description}") from None

    return WrapValidator(validate)


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _wrap_scalar(value: object) -> object:
    """Lets one name or one number stand for a list of one."""
    return [value] if isinstance(value, str | int) else value


def _ensure_list(value: object) -> object:
    """Lets any single value stand for a list of one, and null for an empty list."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _drop_nulls(value: object) -> object:
    """Lets an override remove an entry from a mapping by setting it to null."""
    if not isinstance(value, dict):
        return value
    return {name: item for name, item in value.items() if item is not None}


def _parse_schedule(value: object) -> TypeBlock:
    """Parses a schedule's block. A list is short for `{type: phases, phases: [...]}`."""
    if isinstance(value, list):
        value = {"type": "phases", "phases": value}
    return TypeBlock.parse(value)


def _parse_optimizer(value: object) -> TypeBlock:
    """Parses an optimizer's block, and rejects the infinite rates that PyTorch would accept."""
    block = TypeBlock.parse(value)
    for name in ("lr", "weight_decay", "eps"):
        number = block.arguments.get(name)
        if isinstance(number, float) and not math.isfinite(number):
            raise ValueError(f"its {name} should be a finite number")
    return block


# Validators, for use inside `Annotated`.
EnsureList = BeforeValidator(_ensure_list)
DropNulls = BeforeValidator(_drop_nulls)
NotBool = BeforeValidator(_reject_bool)

# The types of fields.
PositiveInt = Annotated[int, Field(gt=0, le=MAX_COUNT), NotBool]
NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_COUNT), NotBool]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False), NotBool]
NonNegativeFloat = Annotated[float, Field(ge=0, allow_inf_nan=False), NotBool]
Seconds = Annotated[PositiveFloat, Field(le=10**9)]
StringList = Annotated[list[str], BeforeValidator(_wrap_scalar)]
IntList = Annotated[list[NonNegativeInt], BeforeValidator(_wrap_scalar)]
TypeBlockField = Annotated[TypeBlock, PlainValidator(TypeBlock.parse)]
OptimizerField = Annotated[TypeBlock, PlainValidator(_parse_optimizer)]
ScheduleField = Annotated[TypeBlock, PlainValidator(_parse_schedule)]
Name = Annotated[
    str, Field(pattern=r"^[\w-]+$"), should_be("a name of letters, digits, '_' and '-'")
]
