"""Builds the training and validation datasets, and this rank's loaders for them."""

import collections
import contextlib
import copy
import itertools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch.distributed as dist

from oarlock.checkpoint.saved_facts import used_facts
from oarlock.data.batch_sizes import (
    SAMPLES_FOR_THE_RULE,
    BatchSizes,
    IndexedTokenBudget,
    StreamTokenBudget,
    measure_lengths,
)
from oarlock.data.batch_split import BatchSplit, split_evenly
from oarlock.data.cutting import BatchCutter, Cut, Parts
from oarlock.data.dependence import declares_state
from oarlock.data.facts import pack_facts, unpack_facts
from oarlock.data.lengths import length_of
from oarlock.data.loader import BatchLoader, MicroBatch, broadcast_batches
from oarlock.data.one_process import as_one_process
from oarlock.data.regrouping import Reach, Regrouping
from oarlock.data.rows import padded_shapes
from oarlock.data.sources import DataSource, IndexedSource, ListedSource, PositionsOnlySource
from oarlock.data.state import DataState
from oarlock.data.streams import StreamSource
from oarlock.data.traits import Traits
from oarlock.data.transfer import to_host
from oarlock.distributed.devices import cores_per_rank
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.objects import broadcast_object
from oarlock.engine.building.batching import Batching, make_batch_split, unit_of_budget
from oarlock.engine.building.data_agreement import agree_on_traits, open_unsplit
from oarlock.engine.building.data_sources import key_of_split, open_sources
from oarlock.errors import InputError
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.readers.loader import (
    RemoteCutter,
    RemoteLoader,
    RemoteSource,
    fetch_facts,
    workers_per_rank,
)
from oarlock.readers.pool import ReaderPool
from oarlock.settings import Settings

log = logging.getLogger(__name__)

Mode = Literal["train", "validation"]

_MAX_DEFAULT_WORKERS = 4


class _DatasetSummary(NamedTuple):
    """What a rank that opens no dataset needs to know about the datasets."""

    facts: Mapping[str, Any] | None
    """The dataset's facts as `pack_facts` gives them, or None if a needed one cannot be sent."""
    sizes: dict[str, tuple[int | None, Sequence[int]]]
    """For each split, the `size` and the `parts` of its source."""
    validation_is_stream: bool


class Datasets:
    """The run's data on this rank. All ranks construct it together.

    Some ranks need not open the datasets: the middle stages of a pipeline may need no batch, and
    under `data.share` one rank reads for all ranks of its tensor and context groups. Which ranks
    need them is known only once the model is built. So on such layouts only rank 0 opens the
    datasets at first, and sends the other ranks a summary. `open_where_needed` later opens them on
    each rank that has to read.

    Attributes:
        loaders: The loader of each split: `train`, and `validation` or each `validation/NAME`.
        batch_split: How the batch that is being run is divided among ranks and micro-batches.
        facts: What the training dataset publishes about itself, such as its vocabulary's size.
            Other settings refer to these as `${facts.name}`.
    """

    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._settings = settings
        self._mesh = mesh
        layout = mesh.layout
        self.loaders: dict[str, BatchLoader] = {}
        self.validation_splits = list(settings.data.validation_sets)
        # The split that the mode `validation` stands for at present.
        self._validation_split = next(iter(self.validation_splits), "validation")
        self.batching = Batching(settings, layout, BatchSizes(settings.batch))
        self.batch_split = (
            BatchSplit(1, None, 1) if settings.batch.tokens else self.batching.typical
        )
        # By split, the latest batch that the task has prepared. Trials use it for any positions.
        self._prepared: dict[str, DataSource] = {}
        self._collates = True
        self.facts: Mapping[str, Any] = {}
        self._is_open = False
        self._traits: dict[str, Traits] = collections.defaultdict(Traits)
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
        self._regrouping_vetoes: set[int] = set()
        self._tokens: int | None = None
        self._reader_pool = self._connect_to_readers() if settings.data.readers else None
        if layout.pipeline > 1 or self._sharing_group is not None:
            self._open_on_main_rank()
        else:
            self._open_together(True)
        if settings.batch.tokens is not None:
            self._set_sizes(self._token_budget())

    @property
    def has_validation(self) -> bool:
        """Whether the run has any validation data."""
        return bool(self.validation_splits)

    @property
    def train_loader(self) -> BatchLoader:
        """The loader of the training data."""
        return self.loaders["train"]

    @property
    def validation_loader(self) -> BatchLoader:
        """The loader of the validation set that is being evaluated, or else of the first."""
        return self.loaders[self._validation_split]

    @contextlib.contextmanager
    def evaluating(self, split: str) -> Iterator[None]:
        """Makes the mode `validation` stand for one of the validation sets, within a block."""
        outer = self._validation_split, self.batch_split
        self._validation_split = split
        self.batch_split = self.batching.typical
        try:
            yield
        finally:
            self._validation_split, self.batch_split = outer

    def _token_budget(self) -> BatchSizes:
        """Measures the samples on the first rank, and returns the sizes that follow from that."""
        config = self._settings.batch
        if self._reader_pool:
            raise InputError("batch.tokens: readers do not report lengths. Load the data locally.")

        def measure() -> tuple[Any, ...]:
            source = self.train_loader.source
            if isinstance(source, StreamSource):
                source.keep_first(SAMPLES_FOR_THE_RULE)
            lengths, rule = self.train_loader.run_without_trace(measure_lengths)
            return lengths, rule, isinstance(source, StreamSource)

        lengths, rule, is_stream = self._mesh.run_on_main(measure)
        self._open_together(not self._is_open)  # Every rank has to find the batches' ends.
        source = self.train_loader.source
        if is_stream:
            return StreamTokenBudget(config, lengths, rule, source)
        assert isinstance(source, IndexedSource)
        return IndexedTokenBudget(config, lengths, source.order)

    def _set_sizes(self, sizes: BatchSizes, group_for: Callable[[int], int] = lambda _: 1) -> None:
        self.batching = Batching(self._settings, self._mesh.layout, sizes, group_for)
        self._update_splits()

    def fit_to_task(self, coupled: object, group_for: Callable[[int], int]) -> None:
        """Divides batches anew for a task, given its `coupled` and its `group_size` method."""
        sizes = self.batching.sizes
        sizes.unit = unit_of_budget(self._settings, coupled)
        self._set_sizes(sizes, group_for)
        self.batching.check_all_sizes(self.total_steps() if self._settings.batch.varies else 0)
        self._update_splits()

    def begin_batch(self, size: int) -> None:
        """Sets `batch_split` for a training batch of this size."""
        self.batch_split = self.batching.split(size)

    def split_for(self, samples: int | None) -> BatchSplit:
        """Returns the cut that `batch.micro: auto` makes with at most this many samples a pass."""
        return self.batching.split_within(self.batch_split.size, samples)

    def limit_passes(self, samples: int | None, tokens: int | None) -> None:
        """Cuts batches anew for `batch.micro: auto`. Their loading then has to be started again."""
        size = self.batch_split.size
        self.batching.fitted = samples
        self._update_splits()
        self.begin_batch(size)
        self._tokens = tokens
        self._update_regrouping(self._regroups)

    def _update_splits(self) -> None:
        self.batch_split = self.batching.typical
        for split, loader in self.loaders.items():
            self.loaders[split] = self._with_batching(split, loader)

    def _with_batching(self, split: str, loader: BatchLoader) -> BatchLoader:
        loader = replace(loader, batch_split=self.batch_split, collates=self._collates)
        if split == "train" and self._settings.batch.varies:
            return replace(loader, sizes=self.batching.sizes, split_for=self.batching.split)
        return loader

    def set_collating(self, collates: bool) -> None:
        """With False, has the loaders yield `Uncollated` samples, for a task that prepares them."""
        if not collates and (self._reader_pool or self._settings.data.share):
            raise InputError(
                "task: its prepare_samples needs every rank to collate, which data.readers and "
                "data.share rule out."
            )
        self._collates = collates
        self._update_splits()

    def collate_prepared(
        self, mode: Mode, positions: range, samples: list[Any]
    ) -> list[MicroBatch]:
        """Returns this rank's micro-batches of a batch whose samples the task has prepared."""
        loader = self._loader(mode)
        source = ListedSource(samples, loader.source.key, loader.source.collate, positions.start)
        self._prepared[self._split_of(mode)] = source
        cutter = copy.copy(loader.cutter)
        cutter.source = source
        split = loader.split_of(positions)
        regrouping = self.possible_regrouping() if self._regroups and mode == "train" else None
        if regrouping is not None:
            lengths = [length_of(sample, regrouping.rule) for sample in samples]
            arranged = regrouping.arrange(positions, lengths, split)[self._mesh.data_rank]
            batches = cutter.read(positions, arranged)
            return MicroBatch.of_regrouped(
                arranged, batches, dict(zip(positions, lengths, strict=True))
            )
        parts = split.micro_batches(positions, self._mesh.data_rank)
        return [
            MicroBatch(part.start, len(part), batch, split.splits_groups, split.unit)
            for part, batch in zip(parts, cutter.read(positions, parts, split), strict=True)
        ]

    def _for_trial(self, mode: Mode, source: DataSource, count: int) -> DataSource:
        return self._prepared.get(self._split_of(mode), source).for_trial(count)

    def possible_regrouping(self) -> Regrouping | None:
        """Returns how training batches could be regrouped, if the data and the cut allow it."""
        traits = self._traits["train"]
        split = self.batch_split
        settings = self._settings
        if not traits.can_regroup or self._reader_pool or split.splits_groups or not split.is_cut:
            return None
        assert traits.length_rule is not None
        reach: Reach = "exchange" if traits.can_travel else "share"
        if traits.is_read_whole or split.ranks == 1 or not self._collates:
            reach = "batch"
        if reach == "share" and not split.accumulates:
            return None
        regrouping = Regrouping(traits.length_rule, reach, traits.is_mostly_length)
        if regrouping.is_elastic and reach != "share" and self._tokens:
            least_passes = self.split_for(None).passes
            regrouping = replace(regrouping, tokens=self._tokens, least_passes=least_passes)
        if self._mesh.layout.pipeline > 1:
            schedule = PipelineSchedule.from_settings(settings.pipeline, self._mesh.layout.pipeline)
            regrouping = replace(regrouping, schedule=schedule)
        return regrouping

    def set_regrouping(self, is_on: bool, voter: object) -> None:
        """Regroups training batches from the next one on, if that is possible, or ends that.

        Each update of a step is a `voter`, and all of them have to allow it.
        """
        self._regrouping_vetoes.discard(id(voter))
        if not is_on:
            self._regrouping_vetoes.add(id(voter))
        self._update_regrouping(not self._regrouping_vetoes)

    def _update_regrouping(self, is_on: bool) -> None:
        regrouping = self.possible_regrouping() if is_on else None
        self._regroups = regrouping is not None
        is_read = not isinstance(self.train_loader.source, PositionsOnlySource)
        self.train_loader.cutter.regrouping = regrouping if is_read and self._collates else None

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
            samples = self._for_trial("train", source, positions.stop).fetch(share)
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
                found = make_batch_split(changed, self._mesh.layout, split.group, size=split.size)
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
        needs_batches |= self._settings.batch.tokens is not None or not self._collates
        self._needs_batches = needs_batches
        is_reader = self._sharing_group is None or self._sharing_group.rank() == 0
        should_open = needs_batches and is_reader and not self._is_open
        self._open_together(should_open)
        if not self._settings.layout_independent:
            return
        for split in ("train", *self.validation_splits):
            needs_lengths = self._settings.compile and split == "train"
            traits = agree_on_traits(self.loaders[split], self._mesh, needs_lengths)
            if traits.depends_on and not self._traits[split].depends_on:
                log.info(
                    "Each rank reads all of %s, without workers, because its batches depend on "
                    "what was read before, through %s.",
                    key_of_split(split),
                    traits.depends_on,
                )
            self._traits[split] |= traits
            self._apply_traits(split)
        if self._traits["train"].can_regroup:
            self._connect_for_regrouping()

    def _connect_for_regrouping(self) -> None:
        mesh = self._mesh
        if mesh.layout.data_ranks > 1:
            group = mesh.new_host_group("replicate", "shard")
            self.loaders["train"] = replace(self.train_loader, data_group=group)
        if not all(mesh.all_gather_object(self._needs_batches)):
            self._positions_group = mesh.new_host_group("pipeline")

    def state_dict(self) -> dict[str, Any]:
        """Returns what has changed in the datasets and the collate function, if anything has."""
        states = {split: state.state_dict() for split, state in self._states().items()}
        return {split: state for split, state in states.items() if state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Brings back what `state_dict` has returned."""
        for split, state in self._states().items():
            state.load_state_dict(states.get(split, {}))

    def _states(self) -> dict[str, DataState]:
        return {split: loader.state for split, loader in self.loaders.items() if loader.state}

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
            cutter.source = self._for_trial(mode, source, positions.stop)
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
        return not self._traits_of(mode).is_stream or not self._collates

    def has_state(self, mode: Mode) -> bool:
        """Returns whether reading the same positions again may give other samples."""
        state = self._loader(mode).state
        return bool(self._traits_of(mode).depends_on or (state and state.depends_on))

    def can_collate_whole(self, mode: Mode) -> bool:
        """Returns whether `collate_whole` is possible, and could change the micro-batches."""
        traits = self._traits_of(mode)
        is_whole = traits.cut >= Cut.ROWS_OR_SAMPLES
        return traits.has_batch_code and not traits.why_uncuttable and not is_whole

    def collate_whole(self, mode: Mode) -> None:
        """Takes the micro-batches out of the collated global batch, from the next batch on."""
        self._traits_of(mode).mixes = True
        self._update_regrouping(self._regroups)
        self._apply_traits(self._split_of(mode))

    def padded_shapes(self, mode: Mode, batch: Any) -> tuple[Any, ...]:
        """Returns the sizes of a micro-batch's dimensions, apart from the batch dimension."""
        return padded_shapes(batch, self._traits_of(mode).batch_dims)

    def _split_of(self, mode: Mode) -> str:
        return "train" if mode == "train" else self._validation_split

    def _loader(self, mode: Mode) -> BatchLoader:
        return self.loaders[self._split_of(mode)]

    def _traits_of(self, mode: Mode) -> Traits:
        return self._traits[self._split_of(mode)]

    def _apply_traits(self, split: str) -> None:
        loader = self.loaders[split]
        traits = self._traits[split]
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
        stop = math.ceil(Fraction(str(self._settings.epochs)) * dataset_size)
        return finished + self.batching.sizes.steps_until(stop, finished + 1, position)

    def train_batches(
        self, position: int, steps: int, first_step: int = 1
    ) -> Generator[list[MicroBatch], None, None]:
        """Returns this rank's micro-batches for each of `steps` steps, from a sample's position."""
        batches = self._share(self.train_loader.training_batches(position, steps, first_step))
        if self._positions_group is None:
            return batches
        own_batches = batches if self._needs_batches else None
        return broadcast_batches(own_batches, self._positions_group, positions_only=True)

    def validation_batches(self) -> Generator[list[MicroBatch], None, None]:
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
        is_reader = self._sharing_group.rank() == 0
        is_own = is_reader or (self._is_open and self._settings.batch.tokens is None)
        return broadcast_batches(batches if is_own else None, self._sharing_group)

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
            self._make_loaders({s: PositionsOnlySource(*size) for s, size in summary.sizes.items()})
        if mesh.layout.pipeline > 1 and summary.validation_is_stream:
            self._pipeline_group = mesh.new_host_group("pipeline")

    def _summarise(self) -> _DatasetSummary:
        facts = None
        with contextlib.suppress(InputError):
            facts = pack_facts(self.facts, used_facts(self._settings, "data"))
        sources = {split: loader.source for split, loader in self.loaders.items()}
        sizes = {split: (source.size, source.parts) for split, source in sources.items()}
        has_stream = any(isinstance(sources[s], StreamSource) for s in self.validation_splits)
        return _DatasetSummary(facts, sizes, has_stream)

    def _open_together(self, should_open: bool) -> None:
        """Opens the datasets on the ranks that pass True. All ranks call this together."""
        mesh = self._mesh
        open_datasets = self._open if should_open else None
        if mesh.size == 1 or self._reader_pool or not self._settings.layout_independent:
            mesh.run_local_main_first(open_datasets)
        else:
            open_unsplit(mesh, open_datasets, self._open_loaders)

    def _open_loaders(self) -> list[BatchLoader]:
        return list(self.loaders.values()) if self._is_open else []

    def _open(self) -> None:
        """Opens the datasets on this rank, and makes their loaders."""
        pool = self._reader_pool
        if pool is None:
            self.facts, sources = open_sources(self._settings, self._stream_context)
        else:
            self.facts = fetch_facts(pool, used_facts(self._settings, "data"))
            splits = ("train", *self.validation_splits)
            sources = {split: RemoteSource(pool, key_of_split(split)) for split in splits}
        self._make_loaders(sources)
        self._is_open = True

    def _make_loaders(self, sources: Mapping[str, DataSource]) -> None:
        for split, source in sources.items():
            self.loaders[split] = self._with_batching(split, self._make_loader(source))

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
