"""Builds the training and validation datasets, and this rank's loaders for them."""

import contextlib
import copy
import itertools
import logging
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch.distributed as dist
from torch.utils.data import Subset

from oarlock.checkpoint.saved_facts import used_facts
from oarlock.data.batch_split import BatchSplit, split_evenly
from oarlock.data.cutting import BatchCutter, Cut, Parts
from oarlock.data.dependence import declares_state
from oarlock.data.facts import pack_facts, unpack_facts
from oarlock.data.lengths import length_of
from oarlock.data.loader import BatchLoader, MicroBatch, broadcast_batches
from oarlock.data.one_process import as_one_process
from oarlock.data.regrouping import Reach, Regrouping
from oarlock.data.rows import padded_shapes
from oarlock.data.sources import DataSource, PositionsOnlySource
from oarlock.data.state import DataState
from oarlock.data.streams import StreamSource, open_source
from oarlock.data.traits import Traits
from oarlock.data.transfer import to_host
from oarlock.distributed.devices import cores_per_rank
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.objects import broadcast_object
from oarlock.engine.building.data_agreement import agree_on_traits, open_unsplit
from oarlock.errors import InputError
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.random.seeds import derive_key, seed_generators
from oarlock.readers.loader import (
    RemoteCutter,
    RemoteLoader,
    RemoteSource,
    fetch_facts,
    workers_per_rank,
)
from oarlock.readers.pool import ReaderPool
from oarlock.settings import Settings, TypeBlock

log = logging.getLogger(__name__)

Mode = Literal["train", "validation"]

_MAX_DEFAULT_WORKERS = 4
_MODES: tuple[Mode, ...] = ("train", "validation")


def make_batch_split(
    settings: Settings, layout: Layout, group: int = 1, fitted: int | None = None
) -> BatchSplit:
    """Divides a step's batch among the data ranks, and each rank's share into micro-batches.

    `group` is the number of consecutive samples that the task needs in one call, as a contrastive
    loss does. Each such group of samples stays within one micro-batch if the batch can be divided
    that way. Otherwise the result has `splits_groups` set. `fitted` is the number of samples that
    `batch.micro: auto` stands for, if that is less than the default.
    """
    size = settings.batch.size
    norm_group = settings.batch_norm.group or size
    if size % norm_group:
        raise InputError(f"batch_norm.group: {norm_group} does not divide batch.size, {size}.")
    micro = settings.batch.fixed_micro or fitted
    may_shrink = "auto" in (settings.batch.micro, settings.recompute)
    split = BatchSplit(size, micro, layout.data_ranks, group=group, may_shrink=may_shrink)
    if norm_group < size:  # The statistics of the whole batch are summed over the ranks.
        split = replace(split, norm_group=norm_group)
    if group > 1:
        with contextlib.suppress(InputError):
            return _fit_to_schedule(split, settings, layout)
    return _fit_to_schedule(replace(split, splits_groups=group > 1), settings, layout)


def _fit_to_schedule(split: BatchSplit, settings: Settings, layout: Layout) -> BatchSplit:
    """Checks the split, and gives it a number of micro-batches that the pipeline can take."""
    split.check()
    if layout.pipeline == 1:
        return split
    schedule = PipelineSchedule.from_settings(settings.pipeline, layout.pipeline)
    max_passes = split.min_units_per_rank
    passes = schedule.choose_micro_batches(split.micro and split.passes, max_passes)
    if passes is None:
        candidates = itertools.count(max(split.passes, max_passes))
        needed = next(count for count in candidates if schedule.accepts(count))
        raise InputError(
            f"batch.size: {schedule.name} needs {needed} micro-batches here, but a rank's share is "
            f"{max_passes} samples. Use {needed * split.ranks}, or another pipeline.schedule."
        )
    return replace(split, given_passes=passes)


class _DatasetSummary(NamedTuple):
    """What a rank that opens no dataset needs to know about the datasets."""

    facts: Mapping[str, Any] | None
    """The dataset's facts as `pack_facts` gives them, or None if a needed one cannot be sent."""
    train_size: int | None
    validation_size: int | None
    validation_parts: Sequence[int]
    validation_is_stream: bool


class Datasets:
    """The run's data on this rank. All ranks construct it together.

    Some ranks need not open the datasets: the middle stages of a pipeline may need no batch, and
    under `data.share` one rank reads for all ranks of its tensor and context groups. Which ranks
    need them is known only once the model is built. So on such layouts only rank 0 opens the
    datasets at first, and sends the other ranks a summary. `open_where_needed` later opens them on
    each rank that has to read.

    Attributes:
        batch_split: How a step's batch is divided among ranks and micro-batches.
        facts: What the training dataset publishes about itself, such as its vocabulary's size.
            Other settings refer to these as `${facts.name}`.
    """

    train_loader: BatchLoader
    validation_loader: BatchLoader

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._settings = settings
        self._mesh = mesh
        layout = mesh.layout
        self.batch_split = make_batch_split(settings, layout)
        self.has_validation = settings.data.validation is not None
        self.facts: Mapping[str, Any] = {}
        self._is_open = False
        self._traits: dict[Mode, Traits] = {"train": Traits(), "validation": Traits()}
        self._needs_batches = True
        self._changed_by_reads: set[tuple[int, object]] = set()
        self._stream_context = as_one_process() if settings.layout_independent else None
        # The first rank of this group reads batches, and broadcasts them to the others.
        self._sharing_group: dist.ProcessGroup | None = None
        if settings.data.share and layout.copies > 1:
            self._sharing_group = mesh.new_host_group("context", "tensor")
        # Over this process group, a pipeline's first stage tells the later stages where an iterable
        # validation dataset ends.
        self._pipeline_group: dist.ProcessGroup | None = None
        # Over this one it tells the stages that read no data how a batch has been regrouped.
        self._positions_group: dist.ProcessGroup | None = None
        self._regroups = False
        self._tokens: int | None = None
        self._reader_pool = self._connect_to_readers() if settings.data.readers else None
        if layout.pipeline > 1 or self._sharing_group is not None:
            self._open_on_main_rank()
        else:
            self._open_together(True)

    def set_group_size(self, group: int) -> None:
        """Divides the batch anew, for a task that needs `group` consecutive samples together."""
        self._set_split(make_batch_split(self._settings, self._mesh.layout, group))

    def split_for(self, samples: int | None) -> BatchSplit:
        """Returns the cut that `batch.micro: auto` makes with at most this many samples a pass."""
        return make_batch_split(self._settings, self._mesh.layout, self.batch_split.group, samples)

    def limit_passes(self, samples: int | None, tokens: int | None) -> None:
        """Cuts batches anew for `batch.micro: auto`. Their loading then has to be started again."""
        self._set_split(self.split_for(samples))
        self._tokens = tokens
        self.set_regrouping(self._regroups)

    def _set_split(self, split: BatchSplit) -> None:
        self.batch_split = split
        self.train_loader = replace(self.train_loader, batch_split=split)
        self.validation_loader = replace(self.validation_loader, batch_split=split)

    def possible_regrouping(self) -> Regrouping | None:
        """Returns how training batches could be regrouped, if the data and the cut allow it."""
        traits = self._traits["train"]
        split = self.batch_split
        settings = self._settings
        if not traits.can_regroup or self._reader_pool or split.splits_groups or not split.is_cut:
            return None
        assert traits.length_rule is not None
        reach: Reach = "exchange" if traits.can_travel else "share"
        if traits.is_stream or split.ranks == 1:
            reach = "batch"
        if reach == "share" and split.passes == 1:
            return None
        regrouping = Regrouping(traits.length_rule, reach, traits.is_mostly_length)
        if regrouping.is_elastic and reach != "share" and self._tokens:
            least_passes = self.split_for(None).passes
            regrouping = replace(regrouping, tokens=self._tokens, least_passes=least_passes)
        if self._mesh.layout.pipeline > 1:
            schedule = PipelineSchedule.from_settings(settings.pipeline, self._mesh.layout.pipeline)
            regrouping = replace(regrouping, schedule=schedule)
        return regrouping

    def set_regrouping(self, is_on: bool) -> None:
        """Regroups training batches from the next one on, if that is possible, or ends that."""
        regrouping = self.possible_regrouping() if is_on else None
        self._regroups = regrouping is not None
        is_read = not isinstance(self.train_loader.source, PositionsOnlySource)
        self.train_loader.cutter.regrouping = regrouping if is_read else None

    @property
    def loads_together(self) -> bool:
        """Whether ranks wait for each other while they load a training batch."""
        groups = (self._sharing_group, self._positions_group)
        return self._regroups or any(group is not None for group in groups)

    @property
    def lengths_vary(self) -> bool:
        """Whether the training samples have been seen to give batches of different lengths."""
        return bool(self._traits["train"].length_rule)

    @property
    def regroups(self) -> bool:
        """Whether training batches are regrouped by their samples' lengths."""
        return self._regroups

    @property
    def counts_tokens(self) -> bool:
        """Whether a limit on the tokens decides the passes of a training batch."""
        regrouping = self.possible_regrouping() if self._regroups else None
        return regrouping is not None and regrouping.tokens is not None

    def lengths_at(self, positions: range) -> list[int]:
        """Returns the lengths of training samples, if they have any. All ranks call it together."""
        rule = self._traits["train"].length_rule
        if not rule or self._reader_pool:
            return []
        split = self.batch_split
        share = split_evenly(positions, split.ranks, split.unit)[self._mesh.data_rank]

        def measure(source: DataSource) -> list[tuple[int, int]]:
            samples = source.for_trial(positions.stop).fetch(share)
            return [(n, length_of(sample, rule)) for n, sample in zip(share, samples, strict=True)]

        own = []
        with self._mesh.sync_errors():
            if self._is_open and self._needs_batches:
                own = self.train_loader.run_without_trace(measure)
        lengths = dict(itertools.chain(*self._mesh.all_gather_object(own)))
        return [lengths[position] for position in positions]

    def read_regrouped(self, positions: range, regrouping: Regrouping) -> list[MicroBatch]:
        """Is like `read_for_trial`, for this rank's passes of a regrouped training batch."""
        split = self.batch_split
        rank = self._mesh.data_rank
        lengths = dict(zip(positions, self.lengths_at(positions), strict=True))
        span = positions
        if regrouping.reach == "share":
            span = split_evenly(positions, split.ranks, split.unit)[rank]
            rank = 0
        parts = regrouping.arrange(span, [lengths[position] for position in span], split)[rank]
        batches = self.read_for_trial("train", positions, parts, is_regrouped=True)
        return MicroBatch.of_regrouped(parts, batches, lengths)

    def fitting_norm_group(self) -> int:
        """Returns the largest `batch_norm.group` that this layout takes in passes of its size."""
        settings = self._settings
        split = self.batch_split
        for size in range(split.largest_pass, 1, -1):
            norm = settings.batch_norm.model_copy(update={"group": size})
            with contextlib.suppress(InputError):
                changed = settings.model_copy(update={"batch_norm": norm})
                found = make_batch_split(changed, self._mesh.layout, split.group)
                # The task may have batch norm too, and is given whole groups of coupled samples.
                if not found.splits_groups or split.group % size == 0:
                    return size
        return 1

    def sample_batch(self) -> MicroBatch | None:
        """Returns a small batch to try the model on, or None if no axis of the layout needs one."""
        layout = self._mesh.layout
        if layout.tensor == layout.pipeline == layout.context == 1:
            return None
        size = max(min(2, self.batch_split.size), self.batch_split.unit)
        loader = self.train_loader

        def peek() -> Any:
            if not self._settings.layout_independent:
                return loader.run_in_worker(lambda source: to_host(source.peek(size)))
            if isinstance(loader.source, StreamSource):
                loader.source.keep_first(self.batch_split.size)
            return loader.run_without_trace(
                lambda source: to_host(source.for_trial(size).read(range(size)))
            )

        return MicroBatch(0, size, self._mesh.run_on_main(peek))

    def open_where_needed(self, needs_batches: bool) -> None:
        """Opens the datasets on this rank if it is to read them. All ranks call this together."""
        self._needs_batches = needs_batches
        is_reader = self._sharing_group is None or self._sharing_group.rank() == 0
        should_open = needs_batches and is_reader and not self._is_open
        self._open_together(should_open)
        if not self._settings.layout_independent:
            return
        for mode in _MODES[: 1 + self.has_validation]:
            loader = self._loader(mode)
            traits = agree_on_traits(loader, self._mesh, self._settings.compile and mode == "train")
            if traits.depends_on and not self._traits[mode].depends_on:
                log.info(
                    "Each rank reads all of data.%s, without workers, because its batches depend "
                    "on what was read before, through %s.",
                    mode,
                    traits.depends_on,
                )
            self._traits[mode] |= traits
            self._apply_traits(mode)
        if self._traits["train"].can_regroup:
            self._connect_for_regrouping()

    def _connect_for_regrouping(self) -> None:
        mesh = self._mesh
        if mesh.layout.data_ranks > 1:
            group = mesh.new_host_group("replicate", "shard")
            self.train_loader = replace(self.train_loader, data_group=group)
        if not all(mesh.all_gather_object(self._needs_batches)):
            self._positions_group = mesh.new_host_group("pipeline")

    def state_dict(self) -> dict[str, Any]:
        """Returns what has changed in the datasets and the collate function, if anything has."""
        states = {mode: state.state_dict() for mode, state in self._states().items()}
        return {mode: state for mode, state in states.items() if state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Brings back what `state_dict` has returned."""
        for mode, state in self._states().items():
            state.load_state_dict(states.get(mode, {}))

    def _states(self) -> dict[str, DataState]:
        return {mode: state for mode in _MODES if (state := self._loader(mode).state)}

    def read_for_trial(
        self, mode: Mode, positions: range, parts: Parts, is_regrouped: bool = False
    ) -> list[Any]:
        """Returns the batch that the run would make of each part of the batch at `positions`.

        It leaves no trace. All ranks call it together, and one that reads no batches gets Nones.
        With `is_regrouped`, each part is collated by itself, even if it is from a stream.
        """
        loader = self._loader(mode)
        cutter = copy.copy(loader.cutter)
        if loader.state and loader.state.depends_on:
            cutter.follow_state(loader.state.depends_on)
        if is_regrouped:
            cutter.cut = min(cutter.cut, Cut.POSITIONS)

        def read(source: DataSource) -> list[Any]:
            cutter.source = source.for_trial(positions.stop)
            return to_host(cutter.read(positions, parts))

        batches = [None] * len(parts)
        with self._mesh.sync_errors():
            if self._is_open and self._needs_batches:
                batches = loader.run_without_trace(read)
        if self._sharing_group is not None and self._needs_batches:
            return broadcast_object(batches, self._sharing_group, name="batch")
        return batches

    def can_reread(self, mode: Mode) -> bool:
        """Returns whether `read_for_trial` can read any positions, and not only the first."""
        return not self._traits[mode].is_stream

    def has_state(self, mode: Mode) -> bool:
        """Returns whether reading the same positions again may give other samples."""
        state = self._loader(mode).state
        return bool(self._traits[mode].depends_on or (state and state.depends_on))

    def can_collate_whole(self, mode: Mode) -> bool:
        """Returns whether `collate_whole` is possible, and could change the micro-batches."""
        traits = self._traits[mode]
        is_whole = traits.cut >= Cut.ROWS_OR_SAMPLES
        return traits.has_batch_code and not traits.why_uncuttable and not is_whole

    def collate_whole(self, mode: Mode) -> None:
        """Takes the micro-batches out of the collated global batch, from the next batch on."""
        self._traits[mode].mixes = True
        self.set_regrouping(self._regroups)
        self._apply_traits(mode)

    def padded_shapes(self, mode: Mode, batch: Any) -> tuple[Any, ...]:
        """Returns the sizes of a micro-batch's dimensions, apart from the batch dimension."""
        return padded_shapes(batch, self._traits[mode].batch_dims)

    def _loader(self, mode: Mode) -> BatchLoader:
        return self.train_loader if mode == "train" else self.validation_loader

    def _apply_traits(self, mode: Mode) -> None:
        loader = self._loader(mode)
        traits = self._traits[mode]
        if not isinstance(loader.source, PositionsOnlySource):
            loader.cutter.cut = max(loader.cutter.cut, traits.cut)
        if loader.state:
            loader.state.depends_on = loader.state.depends_on or traits.depends_on

    def total_steps(self, finished: int = 0, position: int = 0) -> int:
        """Returns the length of the run in steps.

        A resumed run passes its number of `finished` steps and its `position` in samples. With
        `epochs`, both are needed because the finished steps may have had another batch size.
        """
        if self._settings.steps is not None:
            return self._settings.steps
        dataset_size = self.train_loader.source.size
        if dataset_size is None:
            raise InputError("epochs: the training dataset has no __len__. Give steps instead.")
        samples = Fraction(str(self._settings.epochs)) * dataset_size
        return finished + math.ceil((samples - position) / self.batch_split.size)

    def train_batches(self, position: int, steps: int) -> Generator[list[MicroBatch], None, None]:
        """Returns this rank's micro-batches for each of `steps` steps, from a sample's position."""
        batches = self._share(self.train_loader.training_batches(position, steps))
        if self._positions_group is None:
            return batches
        own_batches = batches if self._needs_batches else None
        return broadcast_batches(own_batches, self._positions_group, positions_only=True)

    def validation_batches(self) -> Iterator[list[MicroBatch]]:
        """Returns this rank's micro-batches for each batch of one evaluation."""
        batches = self._share(self.validation_loader.epoch_batches(self._settings.evaluate.samples))
        if self._pipeline_group is None:
            return batches
        # Only a rank that reads a stream sees where it ends.
        own_batches = batches if self._needs_batches else None
        return broadcast_batches(own_batches, self._pipeline_group, positions_only=True)

    def _share(
        self, batches: Generator[list[MicroBatch], None, None]
    ) -> Generator[list[MicroBatch], None, None]:
        """Under `data.share`, passes the batches from the rank that reads them to the others."""
        if self._sharing_group is None or not self._needs_batches:
            return batches
        return broadcast_batches(batches if self._is_open else None, self._sharing_group)

    def _connect_to_readers(self) -> ReaderPool:
        """Connects to the processes that `data.readers` names, which read the data remotely."""
        with self._mesh.sync_errors():
            pool = ReaderPool(self._settings, self._mesh.rank)
        pool.reference = self._mesh.run_on_main(pool.connect)
        return pool

    def _open_on_main_rank(self) -> None:
        """Opens the datasets on rank 0, and gives the others loaders that yield only positions."""
        mesh = self._mesh
        self._open_together(mesh.is_main)
        summary = mesh.broadcast_object(self._summarise() if mesh.is_main else None)
        assert summary is not None
        if summary.facts is None:  # Every rank has to get the facts from the dataset itself.
            self._open_together(not self._is_open)
        elif not self._is_open:
            self.facts = unpack_facts(summary.facts)
            self.train_loader = self._make_loader(PositionsOnlySource(summary.train_size))
            validation = PositionsOnlySource(summary.validation_size, summary.validation_parts)
            self.validation_loader = self._make_loader(validation)
        if mesh.layout.pipeline > 1 and summary.validation_is_stream:
            self._pipeline_group = mesh.new_host_group("pipeline")

    def _summarise(self) -> _DatasetSummary:
        facts = None
        with contextlib.suppress(InputError):
            facts = pack_facts(self.facts, used_facts(self._settings, "data"))
        validation = self.validation_loader.source
        return _DatasetSummary(
            facts,
            self.train_loader.source.size,
            validation.size,
            validation.parts,
            isinstance(validation, StreamSource),
        )

    def _open_together(self, should_open: bool) -> None:
        """Opens the datasets on the ranks that pass True. All ranks call this together."""
        mesh = self._mesh
        open_datasets = self._open if should_open else None
        if mesh.size == 1 or self._reader_pool or not self._settings.layout_independent:
            mesh.run_local_main_first(open_datasets)
        else:
            open_unsplit(mesh, open_datasets, self._open_loaders)

    def _open_loaders(self) -> list[BatchLoader]:
        return [self.train_loader, self.validation_loader] if self._is_open else []

    def _open(self) -> None:
        """Opens both datasets on this rank, and makes their loaders."""
        if self._reader_pool is None:
            train, validation = self._open_local_sources()
        else:
            train, validation = self._open_remote_sources(self._reader_pool)
        self.train_loader = self._make_loader(train)
        self.validation_loader = self._make_loader(validation)
        self._is_open = True

    def _open_local_sources(self) -> tuple[DataSource, DataSource]:
        """Builds the datasets, sets `facts`, and returns the training and validation sources."""
        config = self._settings.data
        seed = self._settings.seed
        context = self._stream_context
        self.facts = {}
        dataset = self._build_dataset(config.train)
        self.facts = _read_facts(dataset)
        collate = config.collate.build_function(1, self.facts) if config.collate else None
        train = open_source(dataset, "data.train", seed, collate, config.shuffle, context)
        if config.validation is None:
            return train, PositionsOnlySource(0)
        dataset = self._build_dataset(config.validation)
        validation = open_source(dataset, "data.validation", seed, collate, False, context)
        if isinstance(validation.dataset, Iterator):
            raise InputError("data.validation: it can be iterated only once. Give an iterable.")
        return train, validation

    def _open_remote_sources(self, pool: ReaderPool) -> tuple[DataSource, DataSource]:
        """Fetches `facts` from the readers, and returns the training and validation sources."""
        self.facts = fetch_facts(pool, used_facts(self._settings, "data"))
        validation: DataSource = PositionsOnlySource(0)
        if self.has_validation:
            validation = RemoteSource(pool, "data.validation")
        return RemoteSource(pool, "data.train"), validation

    def _build_dataset(self, block: TypeBlock) -> Any:
        # The seed is the same on every rank, so a dataset that is generated at random is the same
        # too.
        seed_generators(derive_key(self._settings.seed, block.key, "build") >> 1)
        return block.build(facts=self.facts)

    def _make_loader(self, source: DataSource) -> BatchLoader:
        """Returns a loader for the source, with a default number of workers if none is set."""
        config = self._settings.data
        is_on_cpu = self._mesh.device.type == "cpu"
        workers = config.workers
        pin_memory = config.pin_memory and not is_on_cpu
        split = self.batch_split
        rank = self._mesh.data_rank
        if isinstance(source, RemoteSource):
            if workers is None:
                workers = workers_per_rank(source.pool, split.ranks)
            remote = RemoteCutter(source)
            return RemoteLoader(remote, split, rank, workers, config.prefetch, pin_memory)
        if isinstance(source, PositionsOnlySource):
            return BatchLoader(BatchCutter(source), split, rank)
        # An iterator is read in this process, because the samples that a worker had taken could not
        # be read again if it failed, or if the data changed.
        is_read_once = isinstance(source.dataset, Iterator)
        is_independent = self._settings.layout_independent
        if workers is None:
            # So is a dataset with state, because checkpoints save only this process's copy of it.
            owners = [source.collate, None if isinstance(source, StreamSource) else source.dataset]
            if is_on_cpu or is_read_once or any(map(declares_state, owners)):
                workers = 0
            else:
                workers = min(_MAX_DEFAULT_WORKERS, cores_per_rank() - 1)
        elif is_read_once and is_independent:
            workers = 0
        state = DataState(source, self._changed_by_reads) if is_independent else None
        cutter = BatchCutter(source)
        return BatchLoader(cutter, split, rank, workers, config.prefetch, pin_memory, state)


def _read_facts(dataset: Any) -> Mapping[str, Any]:
    """Returns the mapping that a dataset's `facts` attribute or method gives, if it has one."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    facts = getattr(dataset, "facts", {})
    if callable(facts):
        facts = facts()
    return facts if isinstance(facts, Mapping) else {}
