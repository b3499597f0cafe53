"""The settings for the datasets, and for the batches that are made of them."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, TypeAdapter, model_validator

from oarlock.settings.blocks import TypeBlock
from oarlock.settings.limits import MAX_PROCESSES
from oarlock.settings.schema.base import (
    Name,
    NonNegativeInt,
    PositiveInt,
    Section,
    TypeBlockField,
    should_be,
)
from oarlock.settings.schema.readers import ReadersConfig


def _parse_validation(value: object) -> TypeBlock | dict[str, TypeBlock] | None:
    """Parses one dataset, or a mapping without a `type` that has a dataset under each name."""
    if value is None:
        return None
    if type(value) is not dict or "type" in value:
        return TypeBlock.parse(value)
    given = {name: item for name, item in value.items() if item is not None}
    if not all(map(_may_be_dataset, given.values())):
        raise ValueError("it needs a 'type', such as 'file.py:Name', or a dataset under each name")
    return TypeAdapter(dict[Name, TypeBlockField]).validate_python(given) or None


def _may_be_dataset(value: object) -> bool:
    if isinstance(value, str):
        return not any(mark in value for mark in "./") or ":" in value
    return not isinstance(value, bool | int | float)


def _parse_weights(value: object) -> TypeBlock | list[Any] | None:
    return value if value is None or isinstance(value, list) else TypeBlock.parse(value)


class DataConfig(Section):
    """The `data` section: the datasets, and how they are loaded."""

    train: TypeBlockField
    """The training dataset."""
    validation: Annotated[
        TypeBlock | dict[str, TypeBlock] | None, PlainValidator(_parse_validation)
    ] = None
    """The validation dataset, or several as `{NAME: dataset, ...}`."""
    predict: TypeBlockField | None = None
    """The dataset for `oarlock predict`. The default is the validation dataset."""
    path: Annotated[str | list[str] | None, should_be("a path, or a list of paths")] = None
    """The path of your data. It is passed to each dataset that takes a `path` and has none."""
    shuffle: bool = True
    """Reads the training data in a new random order in each epoch, unless it is a stream."""
    shuffle_buffer: PositiveInt | None = None
    """Shuffles a stream, with this many samples in memory. Ranks then divide its shards."""
    weights: Annotated[TypeBlock | list[Any] | None, PlainValidator(_parse_weights)] = None
    """Each training sample's chance of being drawn: a sequence, a tensor or a `type` block."""
    collate: TypeBlockField | None = None
    """Turns a list of samples into a batch. The default is PyTorch's `default_collate`."""
    workers: Annotated[NonNegativeInt, Field(le=MAX_PROCESSES)] | None = None
    """Background processes that load data for each rank: up to 4 for a GPU, none for a CPU."""
    prefetch: Annotated[PositiveInt, Field(le=1024)] = 2
    """Steps that each worker loads ahead."""
    share: bool = False
    """If several tensor or context ranks need the same batch, one reads it for the others."""
    pin_memory: bool = True
    """Page-locks batches, so that their copy to a GPU overlaps with computation."""
    readers: ReadersConfig | None = None

    @property
    def validation_sets(self) -> dict[str, TypeBlock]:
        """Each validation dataset by its split, which is `validation` or `validation/NAME`."""
        if isinstance(self.validation, dict):
            return {f"validation/{name}": block for name, block in self.validation.items()}
        return {} if self.validation is None else {"validation": self.validation}

    @model_validator(mode="after")
    def _check_is_shuffled(self) -> "DataConfig":
        for name in ("shuffle_buffer", "weights"):
            if getattr(self, name) is not None and not self.shuffle:
                raise ValueError(f"its {name} gives a random order, which shuffle=false rules out")
        return self


class BatchChange(Section):
    """An entry of `batch.schedule`."""

    step: PositiveInt
    """The first step that has this size."""
    size: PositiveInt
    """Replaces `batch.size` from that step on."""


class BatchConfig(Section):
    """The `batch` section: the sizes of the global batch and of a micro-batch."""

    size: PositiveInt
    """Samples in one step, over all ranks. With `batch.tokens` it is optional, and is the most."""
    micro: Annotated[
        PositiveInt | Literal["auto"] | None, should_be("a whole number above 0, or auto")
    ] = None
    """The most samples in one forward pass. The default is a rank's whole share of the batch, and
    `auto` is as many as fit in memory."""
    tokens: PositiveInt | None = None
    """A step takes as many samples as have this many tokens together, without their padding."""
    schedule: list[BatchChange] = []
    """Later sizes of the batch, as in `[{step: 1000, size: 128}]`."""

    @property
    def fixed_micro(self) -> int | None:
        """`micro`, if that is a number."""
        return None if self.micro == "auto" else self.micro

    @property
    def varies(self) -> bool:
        """Whether the steps may have different numbers of samples."""
        return self.tokens is not None or bool(self.schedule)

    @model_validator(mode="before")
    @classmethod
    def _default_size(cls, given: Any) -> Any:
        """Gives a budget of tokens a `size` that never limits it, since a sample has a token."""
        if isinstance(given, dict) and given.get("size") is None and given.get("tokens"):
            return given | {"size": given["tokens"]}
        return given

    @model_validator(mode="after")
    def _check_schedule(self) -> "BatchConfig":
        steps = [change.step for change in self.schedule]
        if steps != sorted(set(steps)):
            raise ValueError("the steps of its schedule should rise")
        if steps and self.tokens is not None:
            raise ValueError("it may have tokens or a schedule, not both")
        return self
