"""Makes a rank's micro-batches of a global batch, such that they are one process's rows of it.

Reading and collating each micro-batch by itself is cheapest, because no rank loads another's
samples. It is wrong if the user's code treats the batch as a whole, or has state.
"""

import contextlib
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock.data.batch_split import BatchSplit
from oarlock.data.isolation import run_without_trace
from oarlock.data.regrouping import Regrouping
from oarlock.data.rows import BatchRows, CannotCut, equals_apart_from_padding
from oarlock.data.sources import DataSource
from oarlock.data.transfer import copy_arrays
from oarlock.errors import InputError
from oarlock.object_state import ObjectSnapshot

Parts = Sequence[Sequence[int]]


class Cut(enum.IntEnum):
    """At which stage of loading a global batch is cut into micro-batches."""

    UNCHECKED = 0
    """Each micro-batch is read and collated by itself, whatever the user's code does."""
    POSITIONS = 1
    """The same, except for a batch for which the collate function or `__getitems__` draws."""
    SAMPLES = 2
    """All samples are read, and each micro-batch is collated by itself unless that draws."""
    ROWS_OR_SAMPLES = 3
    """As `ROWS`, but as `SAMPLES` for a batch that has no rows to take out."""
    ROWS = 4
    """The whole batch is read and collated, and the micro-batches are taken out of it."""


class _Loaded:
    """The samples of a global batch, and their batch, which is collated when it is first needed.

    If it `is_kept` for a second use, it hands out copies, which the user's code may change.
    """

    def __init__(self, source: DataSource, positions: range, is_kept: bool = False) -> None:
        self.positions = positions
        self._source = source
        self._samples = source.fetch(positions)
        self._is_kept = is_kept

    @property
    def samples(self) -> Any:
        return copy_arrays(self._samples) if self._is_kept else self._samples

    @property
    def batch(self) -> Any:
        return copy_arrays(self._batch) if self._is_kept else self._batch

    @functools.cached_property
    def _batch(self) -> Any:
        return self._source.to_batch(self.samples, len(self.positions))


class BatchCutter:
    """Reads parts of global batches from a source.

    Attributes:
        source: The source.
        cut: At which stage the batches are cut.
        rows: Where the samples lie in a batch, or None if that has not been learned.
        regrouping: How training batches are rearranged by their samples' lengths, if they are.
    """

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.cut = Cut.UNCHECKED
        self.rows: BatchRows | None = None
        self.regrouping: Regrouping | None = None
        # If the user's code has state, or is a stream, a step that is repeated gets the samples and
        # the batch of its first try.
        self._latest: _Loaded | None = None
        self._is_repeating = False

    def repeat_latest(self) -> None:
        """Has the next read use what the latest has loaded, if both are of the same positions."""
        self._is_repeating = True

    def load(self, positions: range, split: BatchSplit | None) -> _Loaded:
        """Returns the samples at these positions, which can be collated once as a whole."""
        is_kept = split is not None and split.may_shrink and self.cut > Cut.POSITIONS
        loaded = self._latest
        if not (self._is_repeating and loaded is not None and loaded.positions == positions):
            loaded = _Loaded(self.source, positions, is_kept)
        self._is_repeating = False
        self._latest = loaded if is_kept else None
        return loaded

    def follow_state(self, depends_on: str) -> None:
        """Reads all samples from now on, and collates them whole if it can, because of state."""
        self.regrouping = None
        if depends_on.startswith("collate"):
            self.cut = Cut.ROWS
        else:
            self.cut = max(self.cut, Cut.ROWS_OR_SAMPLES if self.rows else Cut.SAMPLES)

    def read(self, positions: range, parts: Parts, split: BatchSplit | None = None) -> list[Any]:
        """Returns a batch for each part of the global batch at `positions`.

        Args:
            positions: The global batch.
            parts: The positions of each part. An empty part gets a dummy batch of `split.unit`.
            split: How the run divides this batch among all ranks, or None in a trial.
        """
        source = self.source
        if list(parts) == [positions]:
            is_plain = self.cut <= Cut.POSITIONS or split is None or not split.may_shrink
            return [source.read(positions) if is_plain else self.load(positions, split).batch]
        dummy_size = split.unit if split else 1
        if self.cut == Cut.UNCHECKED or (self.cut == Cut.POSITIONS and not source.has_batch_code):
            return [source.read(part or range(dummy_size)) for part in parts]
        dummy = [positions[row % len(positions)] for row in range(dummy_size)]
        parts = [part or dummy for part in parts]
        if self.cut == Cut.POSITIONS:
            with source.noting_draws() as draws:
                batches = [source.read(part) for part in parts]
            if not draws:
                return batches
        by_rank = None
        if split is not None:
            by_rank = [split.micro_batches(positions, rank) for rank in range(split.ranks)]
        return self._cut_whole(self.load(positions, split), parts, by_rank)

    def read_uncollated(self, positions: range, parts: Parts, split: BatchSplit) -> list[list[Any]]:
        """Is like `read`, but returns each part's samples as they are. An empty part has none."""
        own = [position for part in parts for position in part]
        read: Sequence[int] = positions if self.cut > Cut.POSITIONS else own
        samples = []
        if read:
            samples = self.load(range(read[0], read[-1] + 1), split).samples
        if not isinstance(samples, list):
            raise InputError(
                f"{self.source.key}: the task's prepare_samples needs a list of samples, but "
                "__getitems__ returns a batch."
            )
        return [[samples[position - read[0]] for position in part] for part in parts]

    def collate_regrouped(
        self, positions: range, samples: Mapping[int, Any], parts: Parts, by_rank: Sequence[Parts]
    ) -> list[Any]:
        """Returns a batch for each part of the batch at `positions`, given samples by position.

        `by_rank` has the parts of all ranks. A sample that is missing is read.
        """
        source = self.source
        with source.noting_draws() as draws:
            batches = []
            for part in parts:
                chosen = [samples[n] if n in samples else source.fetch([n])[0] for n in part]
                batches.append(source.to_batch(chosen, len(part)))
        if not draws:
            return batches
        if self.cut == Cut.POSITIONS:
            return self._cut_whole(_Loaded(source, positions), parts, by_rank)
        raise InputError(
            f"{source.batch_code_name} draws random numbers only for some samples of the stream. "
            "Begin it with the line `torch.rand(())`, so that every batch is collated whole."
        )

    def _cut_whole(
        self, loaded: _Loaded, parts: Parts, by_rank: Sequence[Parts] | None
    ) -> list[Any]:
        """Makes the parts' batches from all the samples of the global batch."""
        source = self.source
        positions = loaded.positions
        samples = loaded.samples
        if self.cut == Cut.SAMPLES and isinstance(samples, list):
            return self._collate_parts(samples, positions, parts)
        batch = loaded.batch
        try:
            batches = self._take(batch, positions, parts, samples)
            if self.cut == Cut.POSITIONS and by_rank is not None:
                self._check_other_parts(batch, positions, by_rank, len(parts))
        except CannotCut as error:
            if self.cut == Cut.ROWS_OR_SAMPLES and isinstance(samples, list):
                return self._collate_parts(samples, positions, parts)
            need = "draws random numbers" if self.cut == Cut.POSITIONS else "needs the whole batch"
            raise cannot_cut_error(source, need, str(error)) from None
        return batches

    def _collate_parts(self, samples: Any, positions: range, parts: Parts) -> list[Any]:
        source = self.source
        with source.noting_draws() as draws:
            batches = [
                source.to_batch([samples[n - positions.start] for n in part], len(part))
                for part in parts
            ]
        if draws:
            raise cannot_cut_error(source, "draws random numbers", "it joins the samples")
        return batches

    def _take(self, batch: Any, positions: range, parts: Parts, samples: Any = None) -> list[Any]:
        """Takes the parts' rows out of a batch, and learns anew where they are if it must."""

        def take(rows: BatchRows) -> list[Any]:
            numbers = ([position - positions.start for position in part] for part in parts)
            return [rows.take(batch, each, len(positions)) for each in numbers]

        if self.rows is not None:
            with contextlib.suppress(CannotCut):
                return take(self.rows)
        learn = functools.partial(learn_rows, self.source, positions, samples)
        rows = run_without_trace(learn, self.source.user_objects, has_workers=False)
        batches = take(rows)
        self.rows = rows
        return batches

    def _check_other_parts(
        self, batch: Any, positions: range, by_rank: Sequence[Parts], parts_per_read: int
    ) -> None:
        """Refuses draws that change the rows of a read which saw none, and so kept its own."""
        source = self.source
        all_parts = [part for parts in by_rank for part in parts]
        for first in range(0, len(all_parts), parts_per_read):
            parts = list(filter(None, all_parts[first : first + parts_per_read]))
            with source.noting_draws() as draws:
                alone = [source.read(part) for part in parts]
            rows = self._take(batch, positions, parts)
            if not draws and not all(map(equals_apart_from_padding, alone, rows)):
                raise InputError(
                    f"{source.batch_code_name} draws random numbers only for some samples, and "
                    "changes other samples of the batch with them. Begin it with the line "
                    "`torch.rand(())`, so that every rank collates every batch whole."
                )


def learn_rows(source: DataSource, positions: range, samples: Any = None) -> BatchRows:
    """Learns where the samples lie in a batch, from those at `positions`. It leaves traces.

    A stream needs the `samples` to be given, unless they are its first.
    """
    snapshot = ObjectSnapshot(source.user_objects)
    return BatchRows(source.rebatcher(positions, samples), len(positions), snapshot.restore)


def cannot_cut_error(source: DataSource, need: str, reason: str) -> InputError:
    """Returns the error for code that needs the whole batch, and makes one that has no rows."""
    return InputError(
        f"{source.batch_code_name} {need}, so its result depends on how the batch is cut. Its "
        f"batch cannot be cut afterwards either, because {reason}. Do that work for each sample in "
        "the dataset's __getitem__, or add `layout_independent: false`."
    )
