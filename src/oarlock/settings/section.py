"""What the schema is built from."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter

from oarlock.settings.blocks import Block


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _schedule_block(value: Any) -> Block:
    phases = {"type": "phases", "phases": value}
    return Block.parse(phases if isinstance(value, list) else value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _without_nulls(value: Any) -> Any:
    return {n: v for n, v in value.items() if v is not None} if isinstance(value, dict) else value


def _count_or_all(value: Any) -> Any:
    try:
        return value if value == "all" else TypeAdapter(Count).validate_python(value)
    except ValueError:
        raise ValueError("it should be a whole number above 0, or 'all'") from None


CountOrAll = PlainValidator(_count_or_all)
WithoutNulls = BeforeValidator(_without_nulls)
Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0), Number]
Whole = Annotated[int, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Number]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Wholes = Annotated[list[Whole], BeforeValidator(_as_list)]
TypeBlock = Annotated[Block, PlainValidator(Block.parse)]
ScheduleBlock = Annotated[Block, PlainValidator(_schedule_block)]


class Section(BaseModel):
    # Deferred, because a command should wait for one validator, not for one for each section.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    def type_blocks(self, prefix: str = "") -> Iterator[tuple[str, Block]]:
        """Every `type` block in the section, with its key."""
        for name in type(self).model_fields:
            value = getattr(self, name)
            value = dict(enumerate(value)) if isinstance(value, list) else value
            for index, item in value.items() if isinstance(value, dict) else [(None, value)]:
                key = prefix + name + ("" if index is None else f".{index}")
                if isinstance(item, Block):
                    yield key, item
                elif isinstance(item, Section):
                    yield from item.type_blocks(key + ".")
