"""Reads real micro-batches for dry runs, from training data that is opened only once."""

import functools
import statistics
from typing import Any

from torch import Tensor

from oarlock.data.batch_split import BatchSplit
from oarlock.data.lengths import length_of
from oarlock.data.loader import MicroBatch
from oarlock.data.regrouping import Regrouping
from oarlock.data.streams import StreamSource
from oarlock.data.traits import try_batch_code
from oarlock.data.transfer import map_tensors
from oarlock.engine.building.data_only import open_data
from oarlock.settings import Settings, TypeBlock, schema

# To see whether micro-batches differ in size, several are read, within each of these limits.
_MAX_READS = 8
_ENOUGH_SAMPLES = 512
_MAX_BYTES = 128 << 20


class SampleBatches:
    """The first micro-batches of the training data, in whatever sizes the layouts need.

    Attributes:
        data: The run's datasets, opened in this process.
        sizes_vary: Whether micro-batches with the same number of samples differed in bytes.
    """

    def __init__(self, settings: Settings) -> None:
        self.data = open_data(settings.model_copy(update={"mesh": schema.MeshConfig()}))
        self.sizes_vary = False
        self._read_cached = functools.cache(self._read)
        self._is_independent = settings.layout_independent
        self.mean_length = functools.cache(self._mean_length)

    @functools.cached_property
    def regrouping(self) -> Regrouping | None:
        """How the batches can be regrouped by their samples' lengths, if they can."""
        source = self.data.train_loader.source
        if not (self.sizes_vary and self._is_independent and source.has_batch_code):
            return None
        traits, _ = try_batch_code(source, _ENOUGH_SAMPLES)
        if not traits.can_regroup or traits.length_rule is None:
            return None
        return Regrouping(traits.length_rule, "batch", traits.is_mostly_length)

    @functools.cached_property
    def _lengths(self) -> list[int]:
        assert self.regrouping is not None
        source = self.data.train_loader.source.for_trial(_ENOUGH_SAMPLES)
        samples = (source.fetch([position])[0] for position in range(_ENOUGH_SAMPLES))
        return [length_of(sample, self.regrouping.rule) for sample in samples]

    def _mean_length(self, profiled: int, split: BatchSplit) -> float:
        """Returns the mean length of the slowest rank's passes, after regrouping.

        It is a share of the length of the batch that `for_first_rank` gives for `profiled` samples.
        """
        if self.regrouping is None or split.splits_groups:
            return 1.0
        lengths = self._lengths
        tokens = []
        for first in range(0, max(len(lengths) - split.size + 1, 1), split.size)[:_MAX_READS]:
            of_batch = [lengths[(first + n) % len(lengths)] for n in range(split.size)]
            by_rank = self.regrouping.arrange(range(split.size), of_batch, split)
            costs = ([len(p) * max(of_batch[n] for n in p) for p in parts] for parts in by_rank)
            tokens.append(max(map(sum, costs)))
        longest = max(lengths[: profiled * _MAX_READS])
        return statistics.fmean(tokens) / (split.passes * split.largest_pass * longest)

    def with_open_datasets(self, config: schema.DataConfig) -> schema.DataConfig:
        """Returns a copy of the data settings that holds the open datasets themselves.

        The engine then does not build them again.
        """
        blocks = {
            split: TypeBlock(loader.source.dataset, key=loader.source.key)
            for split, loader in self.data.loaders.items()
        }
        changes: dict[str, Any] = {"train": blocks.pop("train"), "share": False, "readers": None}
        named = {split.partition("/")[2]: block for split, block in blocks.items()}
        changes["validation"] = blocks.get("validation", named or None)
        collate = self.data.train_loader.source.collate
        if config.collate is None and collate is not None:  # It is a `DataLoader`'s.
            changes["collate"] = TypeBlock(lambda samples: collate(samples), key="data.collate")
        return config.model_copy(update=changes)

    def for_first_rank(self, split: BatchSplit, passes: int) -> list[MicroBatch]:
        """Returns the first `passes` micro-batches of rank 0, which gets the most samples."""
        micro_batches = []
        for number, positions in enumerate(split.micro_batches(range(split.size), 0)[:passes]):
            size = len(positions)
            batches = self._read_cached(size)
            batch = batches[number % len(batches)]
            micro_batches.append(
                MicroBatch(positions.start, size, batch, split.splits_groups, split.unit)
            )
        return micro_batches

    def _read(self, size: int) -> list[Any]:
        """Returns some batches of `size` samples, or only the largest if they differ in bytes."""
        source = self.data.train_loader.source
        if size > 2:
            two_samples = source.peek(2)
            if batch_bytes(two_samples) // 2 * size > _MAX_BYTES:
                return [_repeat_first_sample(two_samples, size)]
        if isinstance(source, StreamSource):
            return [source.peek(size)]
        starts = range(0, max(2 * size, _ENOUGH_SAMPLES), size)[:_MAX_READS]
        batches = [source.read(range(size))]
        max_batches = max(2, _MAX_BYTES // max(1, batch_bytes(batches[0])))
        for start in starts[1:max_batches]:
            batches.append(source.read(range(start, start + size)))
        if len(set(map(batch_bytes, batches))) == 1:
            return batches
        self.sizes_vary = True
        return [max(batches, key=batch_bytes)]


def batch_bytes(batch: Any) -> int:
    """Returns the size of all the tensors in a batch."""
    sizes = []

    def measure(tensor: Tensor) -> Tensor:
        sizes.append(tensor.numel() * tensor.itemsize)
        return tensor

    map_tensors(measure, batch)
    return sum(sizes)


def _repeat_first_sample(batch: Any, size: int) -> Any:
    """Stands in for a batch that is too large to read, by repeating one sample `size` times.

    Floats, and tensors of more than two dimensions, are expanded views that take no more memory.
    """

    def repeat(field: Tensor) -> Tensor:
        if not field.ndim:
            return field
        expanded = field[:1].expand(size, *field.shape[1:])
        if field.is_floating_point() or field.ndim > 2:
            return expanded
        return expanded.contiguous()

    return map_tensors(repeat, batch)
