"""Tries a dataset and its collate function on the first samples, to learn how they may be read."""

import contextlib
import functools
from dataclasses import dataclass, fields
from typing import Any

from oarlock import wire
from oarlock.data.batch_split import BatchSplit
from oarlock.data.cutting import Cut, learn_rows
from oarlock.data.dependence import FIRST_POSITIONS, find_state
from oarlock.data.isolation import is_forked_trial, run_without_trace
from oarlock.data.lengths import LengthRule, is_mostly_length, learn_length_rule, length_of
from oarlock.data.rows import BatchRows, CannotCut, equals_apart_from_padding, padded_shapes
from oarlock.data.sample_exchange import encode_sample
from oarlock.data.sources import DataSource
from oarlock.data.streams import StreamSource

_MAX_SAMPLES = 16
_MAX_LENGTHS = 64
# Larger samples, such as images and sound, are left to the workers of the rank that reads them.
_MAX_TRAVELLING_BYTES = 256 << 10


@dataclass
class Traits:
    """What a trial has shown of a dataset and its collate function.

    Attributes:
        is_stream: Whether the dataset is iterable.
        is_read_in_parts: Whether a rank can read its samples of that stream without the others.
        has_batch_code: Whether there is a collate function or a `__getitems__`.
        depends_on: The name of the state that makes batches depend on earlier ones, or "".
        fetches_batch: Whether `__getitems__` returns a batch, and not a list of samples.
        fetch_draws: Whether `__getitems__` draws random numbers for a list of samples.
        collate_draws: Whether the code that makes the batch draws random numbers.
        mixes: Whether a part that is collated alone differs from the whole batch's rows by more
            than padding.
        why_uncuttable: Why rows cannot be taken out of a batch, or "" if they can.
        batch_dims: The batch dimension of each field, as `BatchRows.batch_dims` gives it.
        length_rule: What a sample's length is, if the collate function pads samples to the longest.
        is_mostly_length: Whether a sample's cost is about in proportion to that length.
        can_travel: Whether the samples are cheap to send to another rank, and arrive unchanged.
    """

    is_stream: bool = False
    is_read_in_parts: bool = False
    has_batch_code: bool = False
    depends_on: str = ""
    fetches_batch: bool = False
    fetch_draws: bool = False
    collate_draws: bool = False
    mixes: bool = False
    why_uncuttable: str = ""
    batch_dims: Any = None
    length_rule: LengthRule | None = None
    is_mostly_length: bool = False
    can_travel: bool = False

    @property
    def is_read_whole(self) -> bool:
        """Whether the dataset is a stream of which every rank has to read every sample."""
        return self.is_stream and not self.is_read_in_parts

    @property
    def can_regroup(self) -> bool:
        """Whether any samples of a batch may be collated together, with less padding."""
        is_whole = self.mixes or self.fetch_draws or self.collate_draws or bool(self.depends_on)
        return bool(self.length_rule) and not is_whole

    @property
    def cut(self) -> Cut:
        """The cheapest stage at which the batches can be cut."""
        needs_all_samples = self.is_read_whole or self.fetch_draws or bool(self.depends_on)
        if self.has_batch_code and not self.why_uncuttable:
            if self.mixes or self.depends_on.startswith("collate"):
                return Cut.ROWS
            if needs_all_samples:
                return Cut.ROWS_OR_SAMPLES
        return Cut.SAMPLES if needs_all_samples else Cut.POSITIONS

    @property
    def unmet_need(self) -> str:
        """Why the batches would have to be made whole, if they cannot be cut afterwards, or ""."""
        if not self.why_uncuttable:
            return ""
        if self.depends_on.startswith("collate") or (self.depends_on and self.fetches_batch):
            return f"has state, in {self.depends_on}"
        return "draws random numbers" if self.collate_draws else ""

    def __or__(self, other: "Traits") -> "Traits":
        """Returns the traits that either of two trials has found."""
        names = [field.name for field in fields(self)]
        either = Traits(**{name: getattr(self, name) or getattr(other, name) for name in names})
        either.batch_dims = other.batch_dims if self.batch_dims is None else self.batch_dims
        return either


def examine(
    source: DataSource, split: BatchSplit, has_workers: bool, needs_lengths: bool = False
) -> tuple[Traits, BatchRows | None]:
    """Returns a source's traits, and where the rows of its batches are. It leaves no trace."""
    traits = Traits(is_stream=isinstance(source, StreamSource))
    rows = None
    if source.has_batch_code and (split.may_be_cut or needs_lengths):
        trial = functools.partial(try_batch_code, source, split.size)
        found, rows = run_without_trace(trial, source.user_objects, has_workers)
        traits |= found
    # A rank cannot see state appear later in the samples of another rank.
    is_wary = split.ranks > 1
    traits.depends_on = find_state(source, FIRST_POSITIONS, has_workers, is_wary)
    return traits, rows


def try_batch_code(source: DataSource, batch_size: int) -> tuple[Traits, BatchRows | None]:
    """Returns what the collate function and `__getitems__` do, and where the rows are."""
    traits = Traits(has_batch_code=True)
    positions = range(max(2, min(batch_size, _MAX_SAMPLES, *source.parts[:1])))
    try:
        source = source.for_trial(max(len(positions), min(batch_size, _MAX_LENGTHS)))
        with source.noting_draws() as draws:
            samples = source.fetch(positions)
            source.to_batch(samples, len(positions))
        traits.fetches_batch = not isinstance(samples, list)
        traits.fetch_draws = "samples" in draws
        traits.collate_draws = "batch" in draws
        rows = learn_rows(source, positions)
    except CannotCut as error:
        traits.why_uncuttable = str(error)
        return traits, None
    except Exception as error:  # If the run's own batches fail too, it raises that in its time.
        if is_forked_trial():  # It may work in the process itself.
            raise
        traits.why_uncuttable = f"it fails at another batch size, with {error!r}"
        return traits, None
    traits.batch_dims = rows.batch_dims
    traits.mixes = True
    with contextlib.suppress(Exception):
        traits.mixes = bool(draws) or _mixes(source, positions, rows)
        if not traits.fetches_batch:
            _try_lengths(traits, source, range(min(batch_size, _MAX_LENGTHS)))
    return traits, rows


def _try_lengths(traits: Traits, source: DataSource, positions: range) -> None:
    """Notes what the samples' length is, if a batch of long ones is larger than one of short."""
    samples = source.fetch(positions)
    rule = learn_length_rule(samples)
    by_length = sorted(samples, key=lambda sample: length_of(sample, rule))
    ends = [by_length[0], by_length[-1]]
    short, long = (source.collator(range(1), [sample])([0, 0]) for sample in ends)
    if padded_shapes(short, traits.batch_dims) == padded_shapes(long, traits.batch_dims):
        return
    traits.length_rule = rule
    traits.is_mostly_length = is_mostly_length(samples, rule)
    contents = list(map(encode_sample, samples))
    if all(contents) and sum(map(len, contents)) <= _MAX_TRAVELLING_BYTES * len(samples):
        arrived = [wire.from_bytes(content) for content in contents]
        batches = (source.collator(positions, each)(positions) for each in (samples, arrived))
        traits.can_travel = equals_apart_from_padding(*batches)


def _mixes(source: DataSource, positions: range, rows: BatchRows) -> bool:
    rebatch = source.rebatcher(positions)
    whole = rebatch(positions)
    half = len(positions) // 2
    return not all(
        equals_apart_from_padding(rebatch(part), rows.take(whole, part, len(positions)))
        for part in (positions[:half], positions[half:], positions[-1:])
    )
