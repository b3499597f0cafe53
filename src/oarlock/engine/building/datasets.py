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

from oarlock.data.loader import Loader, MicroBatch
from oarlock.data.relay import relayed
from oarlock.data.remote.facts import packed, unpacked
from oarlock.data.remote.loading import Remote, RemoteLoader, facts_from, share_of_workers
from oarlock.data.remote.pool import Pool
from oarlock.data.shares import Shares
from oarlock.data.sources import Absent, Source, Stream, open_source
from oarlock.data.transfer import to_host
from oarlock.engine.stored.kept_facts import used_facts
from oarlock.errors import InputError
from oarlock.mesh import Layout, Mesh
from oarlock.mesh.devices import cores_per_rank
from oarlock.parallel.pipeline.schedules import Schedule
from oarlock.random.seeds import derive, seed_generators
from oarlock.settings import Block, Settings


def _facts_of(dataset: Any) -> Mapping[str, Any]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    facts = getattr(dataset, "facts", {})
    facts = facts() if callable(facts) else facts
    return facts if isinstance(facts, Mapping) else {}


def shares_for(settings: Settings, layout: Layout, group: int = 1) -> Shares:
    """Groups are split only where the ranks' passes cannot all be made of whole ones."""
    shares = Shares(settings.batch.size, settings.batch.micro, layout.data_ranks, group=group)
    if group > 1:
        with contextlib.suppress(InputError):
            return _scheduled(shares, settings, layout)
    return _scheduled(replace(shares, splits_groups=group > 1), settings, layout)


def _scheduled(shares: Shares, settings: Settings, layout: Layout) -> Shares:
    shares.check()
    if layout.pipeline == 1:
        return shares
    schedule, most = Schedule.of(settings.pipeline, layout.pipeline), shares.fewest_units
    passes = schedule.micro_batches(shares.micro and shares.passes, most)
    if passes is None:
        enough = next(n for n in itertools.count(max(shares.passes, most)) if schedule.takes(n))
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
        self._settings, self._mesh, layout = settings, mesh, mesh.layout
        self.shares = shares_for(settings, layout)
        self.has_validation = settings.data.validation is not None
        self.facts: Mapping[str, Any] = {}
        self._sharing = self._stages = None
        if settings.data.share and layout.tensor * layout.context > 1:
            self._sharing = mesh.new_host_group("context", "tensor")
        self._is_open, self._needs_batches = False, True
        is_gradual = layout.pipeline > 1 or self._sharing is not None
        self._pool = self._meet_readers() if settings.data.readers else None
        mesh.one_rank_first(self._open if mesh.is_main or not is_gradual else None)
        if is_gradual:
            outline = mesh.from_main(self._outline() if mesh.is_main else None)
            assert outline is not None
            if outline.facts is None:
                mesh.one_rank_first(None if self._is_open else self._open)
            elif not self._is_open:
                self.facts = unpacked(outline.facts)
                self.train = self._loader(Absent(outline.size))
                held_out = Absent(outline.validation_size, outline.validation_parts)
                self.held_out = self._loader(held_out)
            if layout.pipeline > 1 and outline.validation_is_stream:
                self._stages = mesh.new_host_group("pipeline")

    def _meet_readers(self) -> Pool:
        with self._mesh.together():
            pool = Pool(self._settings, self._mesh.rank)
        pool.standard = self._mesh.on_main(pool.meet)
        return pool

    def _open(self) -> None:
        train, held_out = self._sources() if self._pool is None else self._remote(self._pool)
        self.train, self.held_out, self._is_open = self._loader(train), self._loader(held_out), True

    def _remote(self, pool: Pool) -> tuple[Source, Source]:
        self.facts = facts_from(pool, used_facts(self._settings, "data"))
        held_out = Remote(pool, "data.validation") if self.has_validation else Absent(0)
        return Remote(pool, "data.train"), held_out

    def _sources(self) -> tuple[Source, Source]:
        settings, data = self._settings, self._settings.data
        self.facts = {}
        dataset = self._build(data.train)
        self.facts = _facts_of(dataset)
        collate = data.collate.build_function(1, self.facts) if data.collate else None
        train = open_source(dataset, "data.train", settings.seed, collate, data.shuffle)
        source: Source = Absent(0)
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
            facts = packed(self.facts, used_facts(self._settings, "data"))
        validation = self.held_out.source
        return _Outline(
            facts,
            self.train.source.size,
            validation.size,
            validation.parts,
            isinstance(validation, Stream),
        )

    def couple(self, group: int) -> None:
        self.shares = shares_for(self._settings, self._mesh.layout, group)
        self.train = replace(self.train, shares=self.shares)
        self.held_out = replace(self.held_out, shares=self.shares)

    def sample(self) -> MicroBatch | None:
        """A small batch, for the axes that try the model before they split it."""
        layout = self._mesh.layout
        if layout.tensor == layout.pipeline == layout.context == 1:
            return None
        size = max(min(2, self.shares.size), self.shares.unit)
        peek = functools.partial(self.train.aside, lambda source: to_host(source.peek(size)))
        return MicroBatch(0, size, self._mesh.on_main(peek))

    def open_where_needed(self, needs_batches: bool) -> None:
        self._needs_batches = needs_batches
        reads = needs_batches and (self._sharing is None or self._sharing.rank() == 0)
        self._mesh.one_rank_first(self._open if reads and not self._is_open else None)

    def training(self, position: int, steps: int) -> Generator[list[MicroBatch], None, None]:
        return self._shared(self.train.training(position, steps))

    def validation(self) -> Iterator[list[MicroBatch]]:
        batches = self._shared(self.held_out.one_epoch(self._settings.evaluate.samples))
        if self._stages is None:
            return batches
        # Only a rank that reads a stream sees where it ends.
        return relayed(batches if self._needs_batches else None, self._stages, positions_only=True)

    def _shared(
        self, batches: Generator[list[MicroBatch], None, None]
    ) -> Generator[list[MicroBatch], None, None]:
        if self._sharing is None or not self._needs_batches:
            return batches
        return relayed(batches if self._is_open else None, self._sharing)

    def _build(self, block: Block) -> Any:
        # Alike on every rank, so that data drawn at random is one dataset.
        seed_generators(derive(self._settings.seed, block.key, "build") >> 1)
        return block.build(facts=self.facts)

    def _loader(self, source: Source) -> Loader:
        data, on_host = self._settings.data, self._mesh.device.type == "cpu"
        workers, pin_memory, rank = (
            data.workers,
            data.pin_memory and not on_host,
            self._mesh.data_rank,
        )
        if isinstance(source, Remote):
            if workers is None:
                workers = share_of_workers(source.pool, self.shares.ranks)
            return RemoteLoader(source, self.shares, rank, workers, data.prefetch, pin_memory)
        if workers is None:
            # What a worker took from an iterator before it failed might be lost to this process.
            is_read_once = isinstance(source.dataset, Iterator)
            needs_this_process = is_read_once or source.has_state
            workers = 0 if on_host or needs_this_process else min(4, cores_per_rank() - 1)
        if isinstance(source, Absent):
            workers, pin_memory = 0, False
        return Loader(source, self.shares, rank, workers, data.prefetch, pin_memory)

    def steps(self, finished: int = 0, position: int = 0) -> int:
        """The run's length. The steps so far may have had another batch size."""
        if self._settings.steps is not None:
            return self._settings.steps
        if self.train.source.size is None:
            raise InputError("epochs: the training dataset has no __len__. Give steps instead.")
        samples = Fraction(str(self._settings.epochs)) * self.train.source.size
        return finished + math.ceil((samples - position) / self.shares.size)
