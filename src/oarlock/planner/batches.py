"""Real micro-batches for rehearsals, from data that is opened once."""

import functools
from typing import Any

from torch import Tensor

from oarlock.data.batch_split import BatchSplit
from oarlock.data.loader import MicroBatch
from oarlock.data.sources import StreamSource
from oarlock.data.transfer import map_tensors
from oarlock.engine.building.data_only import open_data
from oarlock.settings import Settings, TypeBlock, schema

_MOST_READS = 8
_ENOUGH_SAMPLES = 512
_MOST_BYTES = 128 << 20


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def bytes_of(batch: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_of(batch))


class Batches:
    def __init__(self, settings: Settings) -> None:
        alone = settings.model_copy(update={"mesh": schema.MeshConfig()})
        self.data = open_data(alone)
        self.vary = False
        """Whether micro-batches with as many samples differ in size."""
        self._read = functools.cache(self._largest)

    def reopened(self, given: schema.DataConfig) -> schema.DataConfig:
        """Settings that name the very datasets, so that the engine does not build them again."""
        sources = {
            "train": self.data.train_loader.source,
            "validation": self.data.validation_loader.source,
        }
        blocks = {
            name: TypeBlock(source.dataset, key=source.key)
            for name, source in sources.items()
            if getattr(given, name) is not None
        }
        return given.model_copy(update=blocks | {"share": False, "readers": None})

    def _largest(self, size: int) -> list[Any]:
        source = self.data.train_loader.source
        if size > 2 and bytes_of(pair := source.peek(2)) // 2 * size > _MOST_BYTES:
            return [_repeated(pair, size)]
        if isinstance(source, StreamSource):
            return [source.peek(size)]
        starts = range(0, max(2 * size, _ENOUGH_SAMPLES), size)[:_MOST_READS]
        batches = [source.read(range(starts[0], size))]
        for start in starts[1 : max(2, _MOST_BYTES // max(1, bytes_of(batches[0])))]:
            batches.append(source.read(range(start, start + size)))
        if len(set(map(bytes_of, batches))) == 1:
            return batches
        self.vary = True
        return [max(batches, key=bytes_of)]

    def of_first_rank(self, shares: BatchSplit, passes: int) -> list[MicroBatch]:
        """It has the largest share. With fewer passes than the step has, they are its first."""
        micro_batches = []
        for number, part in enumerate(shares.micro_batches(range(shares.size), 0)[:passes]):
            read = self._read(len(part))
            how = shares.splits_groups, shares.unit
            micro_batches.append(MicroBatch(part.start, len(part), read[number % len(read)], *how))
        return micro_batches


def _repeated(batch: Any, size: int) -> Any:
    """A batch too large to read: its floats are one sample's, with no memory of their own."""

    def longer(field: Tensor) -> Tensor:
        if not field.ndim:
            return field
        many = field[:1].expand(size, *field.shape[1:])
        return many if field.is_floating_point() or field.ndim > 2 else many.contiguous()

    return map_tensors(longer, batch)
