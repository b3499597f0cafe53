"""What the schema is built from."""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, WrapValidator

from oarlock.settings.blocks import TypeBlock
from oarlock.settings.limits import MAX_COUNT


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _schedule_block(value: Any) -> TypeBlock:
    phases = {"type": "phases", "phases": value}
    return TypeBlock.parse(phases if isinstance(value, list) else value)


def _optimizer_block(value: Any) -> TypeBlock:
    block = TypeBlock.parse(value)
    for name in ("lr", "weight_decay", "eps"):  # PyTorch refuses only those below 0.
        if isinstance(number := block.arguments.get(name), float) and not math.isfinite(number):
            raise ValueError(f"its {name} should be a finite number")
    return block


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _without_nulls(value: Any) -> Any:
    return {n: v for n, v in value.items() if v is not None} if isinstance(value, dict) else value


def either(meaning: str) -> WrapValidator:
    """For a union, of which pydantic would report each member's complaint."""

    def validate(value: Any, as_annotated: Callable[[Any], Any]) -> Any:
        try:
            return as_annotated(value)
        except ValueError:
            raise ValueError(f"it should be {meaning}") from None

    return WrapValidator(validate)


Listed = BeforeValidator(_listed)
WithoutNulls = BeforeValidator(_without_nulls)
Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0, le=MAX_COUNT), Number]
NonNegativeInt = Annotated[int, Field(ge=0, le=MAX_COUNT), Number]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Seconds = Annotated[PositiveFloat, Field(le=10**9)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Wholes = Annotated[list[NonNegativeInt], BeforeValidator(_as_list)]
TypeBlockField = Annotated[TypeBlock, PlainValidator(TypeBlock.parse)]
OptimizerBlock = Annotated[TypeBlock, PlainValidator(_optimizer_block)]
ScheduleBlock = Annotated[TypeBlock, PlainValidator(_schedule_block)]


class Section(BaseModel):
    # Deferred, because a command should wait for one validator, not for one for each section.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    def type_blocks(self, prefix: str = "") -> Iterator[tuple[str, TypeBlock]]:
        """Every `type` block in the section, with its key."""
        for name in type(self).model_fields:
            value = getattr(self, name)
            value = dict(enumerate(value)) if isinstance(value, list) else value
            for index, item in value.items() if isinstance(value, dict) else [(None, value)]:
                key = prefix + name + ("" if index is None else f".{index}")
                if isinstance(item, TypeBlock):
                    yield key, item
                elif isinstance(item, Section):
                    yield from item.type_blocks(key + ".")
