"""Builds the datasets, and this rank's loaders for them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from torch.utils.data import Subset

from oarlock.checkpoint.saved_facts import used_facts
from oarlock.data.batch_split import BatchSplit
from oarlock.data.facts import pack_facts, unpack_facts
from oarlock.data.loader import BatchLoader, MicroBatch, broadcast_batches
from oarlock.data.sources import DataSource, PositionsOnlySource, StreamSource, open_source
from oarlock.data.transfer import to_host
from oarlock.distributed.devices import cores_per_rank
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.random.seeds import derive_key, seed_generators
from oarlock.readers.loader import RemoteLoader, RemoteSource, fetch_facts, workers_per_rank
from oarlock.readers.pool import ReaderPool
from oarlock.settings import Settings, TypeBlock


def _facts_of(dataset: Any) -> Mapping[str, Any]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    facts = getattr(dataset, "facts", {})
    facts = facts() if callable(facts) else facts
    return facts if isinstance(facts, Mapping) else {}


def make_batch_split(settings: Settings, layout: Layout, group: int = 1) -> BatchSplit:
    """Groups are split only where the ranks' passes cannot all be made of whole ones."""
    shares = BatchSplit(settings.batch.size, settings.batch.micro, layout.data_ranks, group=group)
    if group > 1:
        with contextlib.suppress(InputError):
            return _scheduled(shares, settings, layout)
    return _scheduled(replace(shares, splits_groups=group > 1), settings, layout)


def _scheduled(shares: BatchSplit, settings: Settings, layout: Layout) -> BatchSplit:
    shares.check()
    if layout.pipeline == 1:
        return shares
    schedule = PipelineSchedule.from_settings(settings.pipeline, layout.pipeline)
    most = shares.min_units_per_rank
    passes = schedule.choose_micro_batches(shares.micro and shares.passes, most)
    if passes is None:
        enough = next(n for n in itertools.count(max(shares.passes, most)) if schedule.accepts(n))
        raise InputError(
            f"batch.size: {schedule.name} needs {enough} micro-batches here, but a rank's share is "
            f"{most} samples. Use {enough * shares.ranks}, or another pipeline.schedule."
        )
    return replace(shares, given_passes=passes)


class _Outline(NamedTuple):
    """What a rank that opens no dataset needs to know of them."""

    facts: Mapping[str, Any] | None
    """Packed, unless one of them cannot be sent."""
    size: int | None
    validation_size: int | None
    validation_parts: Sequence[int]
    validation_is_stream: bool


class Datasets:
    """Where not all ranks may need the data, only the first opens it until that is known."""

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._settings = settings
        self._mesh = mesh
        layout = mesh.layout
        self.batch_split = make_batch_split(settings, layout)
        self.has_validation = settings.data.validation is not None
        self.facts: Mapping[str, Any] = {}
        self._sharing = self._stages = None
        if settings.data.share and layout.tensor * layout.context > 1:
            self._sharing = mesh.new_host_group("context", "tensor")
        self._is_open = False
        self._needs_batches = True
        is_gradual = layout.pipeline > 1 or self._sharing is not None
        self._pool = self._meet_readers() if settings.data.readers else None
        mesh.run_local_main_first(self._open if mesh.is_main or not is_gradual else None)
        if is_gradual:
            outline = mesh.broadcast_object(self._outline() if mesh.is_main else None)
            assert outline is not None
            if outline.facts is None:
                mesh.run_local_main_first(None if self._is_open else self._open)
            elif not self._is_open:
                self.facts = unpack_facts(outline.facts)
                self.train_loader = self._loader(PositionsOnlySource(outline.size))
                held_out = PositionsOnlySource(outline.validation_size, outline.validation_parts)
                self.validation_loader = self._loader(held_out)
            if layout.pipeline > 1 and outline.validation_is_stream:
                self._stages = mesh.new_host_group("pipeline")

    def _meet_readers(self) -> ReaderPool:
        with self._mesh.sync_errors():
            pool = ReaderPool(self._settings, self._mesh.rank)
        pool.reference = self._mesh.run_on_main(pool.connect)
        return pool

    def _open(self) -> None:
        train, held_out = self._sources() if self._pool is None else self._remote(self._pool)
        self.train_loader, self.validation_loader, self._is_open = (
            self._loader(train),
            self._loader(held_out),
            True,
        )

    def _remote(self, pool: ReaderPool) -> tuple[DataSource, DataSource]:
        self.facts = fetch_facts(pool, used_facts(self._settings, "data"))
        held_out = (
            RemoteSource(pool, "data.validation") if self.has_validation else PositionsOnlySource(0)
        )
        return RemoteSource(pool, "data.train"), held_out

    def _sources(self) -> tuple[DataSource, DataSource]:
        settings = self._settings
        data = self._settings.data
        self.facts = {}
        dataset = self._build(data.train)
        self.facts = _facts_of(dataset)
        collate = data.collate.build_function(1, self.facts) if data.collate else None
        train = open_source(dataset, "data.train", settings.seed, collate, data.shuffle)
        source: DataSource = PositionsOnlySource(0)
        if data.validation is not None:
            source = open_source(
                self._build(data.validation), "data.validation", settings.seed, collate, False
            )
            if isinstance(source.dataset, Iterator):
                raise InputError("data.validation: it can be iterated only once. Give an iterable.")
        return train, source

    def _outline(self) -> _Outline:
        facts = None
        with contextlib.suppress(InputError):
            facts = pack_facts(self.facts, used_facts(self._settings, "data"))
        validation = self.validation_loader.source
        return _Outline(
            facts,
            self.train_loader.source.size,
            validation.size,
            validation.parts,
            isinstance(validation, StreamSource),
        )

    def set_group_size(self, group: int) -> None:
        self.batch_split = make_batch_split(self._settings, self._mesh.layout, group)
        self.train_loader = replace(self.train_loader, batch_split=self.batch_split)
        self.validation_loader = replace(self.validation_loader, batch_split=self.batch_split)

    def sample_batch(self) -> MicroBatch | None:
        """A small batch, for the axes that try the model before they split it."""
        layout = self._mesh.layout
        if layout.tensor == layout.pipeline == layout.context == 1:
            return None
        size = max(min(2, self.batch_split.size), self.batch_split.unit)
        peek = functools.partial(
            self.train_loader.run_in_worker, lambda source: to_host(source.peek(size))
        )
        return MicroBatch(0, size, self._mesh.run_on_main(peek))

    def open_where_needed(self, needs_batches: bool) -> None:
        self._needs_batches = needs_batches
        reads = needs_batches and (self._sharing is None or self._sharing.rank() == 0)
        self._mesh.run_local_main_first(self._open if reads and not self._is_open else None)

    def train_batches(self, position: int, steps: int) -> Generator[list[MicroBatch], None, None]:
        return self._shared(self.train_loader.training_batches(position, steps))

    def validation_batches(self) -> Iterator[list[MicroBatch]]:
        batches = self._shared(
            self.validation_loader.epoch_batches(self._settings.evaluate.samples)
        )
        if self._stages is None:
            return batches
        # Only a rank that reads a stream sees where it ends.
        return broadcast_batches(
            batches if self._needs_batches else None, self._stages, positions_only=True
        )

    def _shared(
        self, batches: Generator[list[MicroBatch], None, None]
    ) -> Generator[list[MicroBatch], None, None]:
        if self._sharing is None or not self._needs_batches:
            return batches
        return broadcast_batches(batches if self._is_open else None, self._sharing)

    def _build(self, block: TypeBlock) -> Any:
        # Alike on every rank, so that data drawn at random is one dataset.
        seed_generators(derive_key(self._settings.seed, block.key, "build") >> 1)
        return block.build(facts=self.facts)

    def _loader(self, source: DataSource) -> BatchLoader:
        data = self._settings.data
        on_host = self._mesh.device.type == "cpu"
        workers = data.workers
        pin_memory = data.pin_memory and not on_host
        rank = self._mesh.data_rank
        if isinstance(source, RemoteSource):
            if workers is None:
                workers = workers_per_rank(source.pool, self.batch_split.ranks)
            return RemoteLoader(source, self.batch_split, rank, workers, data.prefetch, pin_memory)
        if workers is None:
            # What a worker took from an iterator before it failed might be lost to this process.
            is_read_once = isinstance(source.dataset, Iterator)
            needs_this_process = is_read_once or source.has_state
            workers = 0 if on_host or needs_this_process else min(4, cores_per_rank() - 1)
        if isinstance(source, PositionsOnlySource):
            workers = 0
            pin_memory = False
        return BatchLoader(source, self.batch_split, rank, workers, data.prefetch, pin_memory)

    def total_steps(self, finished: int = 0, position: int = 0) -> int:
        """The run's length. The steps so far may have had another batch size."""
        if self._settings.steps is not None:
            return self._settings.steps
        if self.train_loader.source.size is None:
            raise InputError("epochs: the training dataset has no __len__. Give steps instead.")
        samples = Fraction(str(self._settings.epochs)) * self.train_loader.source.size
        return finished + math.ceil((samples - position) / self.batch_split.size)
