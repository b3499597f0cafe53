"""Keeps track of what changes in a dataset and its collate function while a run reads them.

A change comes either from reading, as with a counter or a cache, or from outside, as when the body
of the loop calls `set_epoch`. The loader needs to know of both, because a worker has only a copy of
the dataset. So does a checkpoint, because a resumed run builds the dataset anew.
"""

import contextlib
import itertools
import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from oarlock.data import variables
from oarlock.data.dependence import FIRST_POSITIONS, declares_state, find_state
from oarlock.data.sources import DataSource, IndexedSource
from oarlock.data.streams import StreamSource
from oarlock.data.variables import ABSENT, CONTENTS, CannotSave, Path
from oarlock.data.watching import QUICK, THOROUGH, Change, ObjectWatch
from oarlock.errors import InputError
from oarlock.object_graph import is_users

log = logging.getLogger(__name__)

_MAX_LATE_TRIALS = 8
_MAX_HISTORY = 10_000
_SAMPLES_AHEAD = 4

# Pairs of a path and what `variables.to_saved` has returned for it.
_Saved = list[tuple[Path, Mapping[str, Any]]]


class DataState:
    """What has changed in one source's dataset and collate function.

    Args:
        source: The source.
        changed_by_reads: The places that reading has changed. The training and the validation data
            share this set, because they may share a cache.

    Attributes:
        depends_on: The name of the state that makes the batches depend on what was read before, or
            "" if none is known.
        position: The position of the next batch, which the loader keeps up to date.
    """

    def __init__(self, source: DataSource, changed_by_reads: set[tuple[int, object]]) -> None:
        self.depends_on = ""
        self.position = 0
        self._source = source
        self._roots = {
            "dataset": None if source.is_built_in or _reads_copies(source) else source.dataset,
            "collate": source.collate,
        }
        self._is_training = source.key == "data.train"
        self._is_stream = isinstance(source, StreamSource)
        self._watch: ObjectWatch | None = None
        self._changed_by_reads = changed_by_reads
        # The first change at each path, in the order in which a checkpoint has to repeat them.
        self._changed: dict[Path, Change] = {}
        # For a stream's dataset, the changes from outside with the positions that they came before.
        self._history: list[tuple[int, _Saved]] = []
        self._needs_replay = False
        # The changes from outside that the loader has not yet asked for.
        self._unreported: list[Change] = []
        self._latest: list[Change] = []
        self._trials = 0
        self._has_warned = False

    def watch(self, has_workers: bool) -> None:
        """Watches from now on as closely as the loader needs."""
        limits = THOROUGH if has_workers else QUICK
        if self._watch is None:
            self._watch = ObjectWatch(self._roots, limits)
        self.has_changed_from_outside()
        self._watch.set_limits(limits)

    @property
    def has_history(self) -> bool:
        """Whether a stream has been changed from outside, and so cannot be read anew as it is."""
        return bool(self._history)

    @property
    def was_changed_by_reads(self) -> bool:
        """Whether reading in this process has changed anything, such as by opening a file."""
        return any(change.place in self._changed_by_reads for change in self._changed.values())

    def has_changed_from_outside(self) -> bool:
        """Returns whether anything but reading has changed the data since the last call."""
        self._note_outside_changes()
        self._latest = self._unreported
        self._unreported = []
        return bool(self._latest)

    def _note_outside_changes(self) -> None:
        changes = self._watch.changes() if self._watch else []
        if not changes or not self._watch:
            return
        self._unreported += changes
        self._watch.accept(changes)
        self._remember(changes)
        if self._is_stream and self._is_training and len(self._history) < _MAX_HISTORY:
            of_dataset = [change for change in changes if change.path[0] == "dataset"]
            if of_dataset:
                self._history.append((self.position, self._save(of_dataset)[0]))

    def note_read_changes(self, parts: Iterable[Sequence[int]]) -> bool:
        """Returns whether the read of these positions has revealed state that was not known."""
        assert self._watch is not None
        is_inert = self._source.is_inert and self._source.collate is None
        changes = [] if is_inert else self._watch.changes()
        if not changes:
            return False
        self._latest = changes
        # The `_history` of a stream also needs the changes from outside to what it changes itself.
        is_kept = [self._is_stream and variables.is_atom(change.now) for change in changes]
        self._watch.accept(list(itertools.compress(changes, is_kept)))
        self._watch.ignore(list(itertools.compress(changes, map(operator.not_, is_kept))))
        self._remember(changes)
        self._changed_by_reads.update(change.place for change in changes)
        if self.depends_on or self._trials >= _MAX_LATE_TRIALS:
            return False
        self._trials += 1
        self.depends_on = self._find_state(changes, [each for part in parts for each in part])
        return bool(self.depends_on)

    def _find_state(self, changes: list[Change], positions: Sequence[int]) -> str:
        if self._is_stream:
            own = [variables.describe(each.path) for each in changes if _is_streams_own_state(each)]
            if any(change.path[0] == "collate" for change in changes):
                own.insert(0, find_state(self._source, FIRST_POSITIONS, has_workers=False))
            return next(filter(None, own), "")
        # Samples that have not been read yet show a cache that keeps what was drawn at random.
        ahead = max(positions, default=-1) + 1
        positions = [*positions, *range(ahead, ahead + _SAMPLES_AHEAD)]
        return find_state(self._source, positions, has_workers=False)

    def _remember(self, changes: list[Change]) -> None:
        for change in changes:
            self._changed[change.path] = self._changed.pop(change.path, change)._replace(
                owner=change.owner
            )

    def undo_latest(self) -> None:
        """Undoes the changes that were noted last."""
        for change in reversed(self._latest):
            if change.path[-1] is CONTENTS and change.before is ABSENT:
                raise InputError(
                    f"{self._source.key}: {variables.describe(change.path)} has been changed in "
                    "place, and Oarlock has no copy of it from before. Add `data.workers: 0` and "
                    "leave out batch.micro, or add `layout_independent: false`."
                )
            variables.assign(change.owner, change.path[-1], change.before)

    def catch_up_with_worker(self) -> None:
        """Reads a stream here as far as a worker had, before the changes that were noted last.

        The stream is then in the state that it would have had without a worker.
        """
        assert isinstance(self._source, StreamSource) and self._watch is not None
        latest = self._latest
        values = [
            variables.copy_contents(change.owner) if change.path[-1] is CONTENTS else change.now
            for change in latest
        ]
        self.undo_latest()
        self._source.give_up_bookmark()
        if self._is_training:
            self._source.skip_to(self.position)
        else:
            self._source.available(range(1))
            self._source.available(range(self.position, self.position))
        for change, value in zip(latest, values, strict=True):
            variables.assign(change.owner, change.path[-1], value)
        self._watch = None

    def replay(self, position: int, batches: Iterable[range]) -> None:
        """Reads again up to a resumed run's position, if nothing else restores the state there.

        `batches` has the positions of the run's batches, from its start.
        """
        source = self._source
        if not self._needs_replay:
            return
        if isinstance(source, StreamSource):
            source.give_up_bookmark()
            for changed_at, saved in self._history:
                source.skip_to(changed_at)
                self._load(saved)
        elif isinstance(source, IndexedSource) and position:
            log.info(
                "Reading the first %s samples of %s again, since Oarlock cannot save %s. A resume "
                "starts at once if it has state_dict and load_state_dict.",
                f"{position:,}",
                source.key,
                self.depends_on,
            )
            for batch in itertools.takewhile(lambda batch: batch.start < position, batches):
                source.read(range(batch.start, min(batch.stop, position)))
        self._needs_replay = False

    def begin_within_epoch(self, position: int) -> None:
        """Has `replay` read up to a position, if the batches from there on depend on that."""
        if position and isinstance(self._source, IndexedSource):
            found = self.depends_on or find_state(self._source, FIRST_POSITIONS, False)
            self.depends_on = found
            self._needs_replay = bool(found)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resumed run needs, which is empty if it needs nothing."""
        self._note_outside_changes()
        if not self.depends_on and not self._trials and self._holds_iterator():
            self._trials += 1
            self.depends_on = find_state(self._source, FIRST_POSITIONS, has_workers=False)
        changes = [change for change in self._changed.values() if self._should_save(change)]
        by_reads = [change for change in changes if change.place in self._changed_by_reads]
        is_hidden = self.depends_on in self._roots and not by_reads
        is_declared = declares_state(self._roots.get(self.depends_on.partition(".")[0]))
        can_replay = self._is_training and not is_declared
        needs_replay = False
        if self.depends_on and can_replay and not self._is_stream:
            needs_replay = is_hidden or self._holds_iterator() or bool(self._save(by_reads)[1])
        if needs_replay:
            changes = [change for change in changes if change.place not in self._changed_by_reads]
        values, unsaved = self._save(changes)
        self._warn_of(unsaved)
        state = {
            "depends_on": self.depends_on,
            "values": values,
            "history": list(self._history),
            "needs_replay": needs_replay,
        }
        return state if any(state.values()) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Brings back what `state_dict` has returned. After a rollback, it undoes later changes."""
        is_rollback = self._watch is not None
        if is_rollback:
            self._note_outside_changes()
            self._revert()
            self._watch = None
        self.depends_on = self.depends_on or state.get("depends_on", "")
        self._history = list(state.get("history", ()))
        # A map-style dataset that has been read can no longer be read as if it were new.
        is_replayed = state.get("needs_replay", False) and not is_rollback
        self._needs_replay = is_replayed or bool(self._history)
        self._load(state.get("values", ()))

    def _warn_of(self, unsaved: list[Change]) -> None:
        # A new attribute is most likely something that was made at its first use.
        lost = [each for each in unsaved if each.before is not ABSENT or each.path[-1] is CONTENTS]
        if lost and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%s: %s has changed during the run, and a checkpoint cannot hold it. For an exact "
                "resume, give the %s state_dict and load_state_dict.",
                self._source.key,
                variables.describe(lost[0].path),
                lost[0].path[0],
            )

    def _holds_iterator(self) -> bool:
        """Returns whether a map-style dataset, or its collate function, holds an iterator."""
        if self._is_stream or self._watch is None:
            return False
        return any(hasattr(type(item), "__next__") for _, item in self._watch.objects)

    def _should_save(self, change: Change) -> bool:
        root = change.path[0]
        if self._is_training and self._is_stream and root == "dataset":
            return False  # It is read again, with its `_history`.
        if self._is_training and declares_state(self._roots[root]):
            return False
        return bool(self.depends_on) or change.place not in self._changed_by_reads

    def _save(self, changes: list[Change]) -> tuple[_Saved, list[Change]]:
        """Returns copies of the values that a checkpoint can hold, and the other changes."""
        saved: _Saved = []
        unsaved = []
        for change in changes:
            *way, key = change.path
            try:
                along = variables.follow(self._roots, tuple(way))
                if along[-1] is change.owner and not any(map(_has_weights, along)):
                    variables.check_plain(change.path)
                    saved.append((change.path, variables.to_saved(key, change.now)))
            except CannotSave:
                unsaved.append(change)
            except LookupError:  # An object on the way has been replaced.
                continue
        return saved, unsaved

    def _load(self, saved: _Saved) -> None:
        for (*way, key), value in saved:
            with contextlib.suppress(LookupError):  # The code has been edited since.
                owner = variables.follow(self._roots, tuple(way))[-1]
                change = Change((*way, key), owner, ABSENT)
                before = variables.copy_contents(owner) if key is CONTENTS else change.now
                self._remember([change._replace(before=before)])
                variables.assign(owner, key, variables.from_saved(key, value))

    def _revert(self) -> None:
        """Gives back their first values to the variables that a checkpoint would hold."""
        for change in reversed(self._changed.values()):
            is_streams = self._is_stream and change.path[0] == "dataset"
            is_wanted = self._should_save(change) or (is_streams and self.has_history)
            has_copy = change.before is not ABSENT or change.path[-1] is not CONTENTS
            if is_wanted and has_copy and self._save([change])[0]:
                variables.assign(change.owner, change.path[-1], change.before)


def _reads_copies(source: DataSource) -> bool:
    return isinstance(source, StreamSource) and source.is_inert


def _has_weights(item: object) -> bool:
    """Returns whether this is a model or part of one, whose state is not the data's to save."""
    return isinstance(item, nn.Module) and next(item.parameters(), None) is not None


def _is_streams_own_state(change: Change) -> bool:
    """Returns whether a stream has changed something that is not a cache or an open file."""
    if change.path[0] != "dataset":
        return False
    if change.path[-1] is CONTENTS:
        return not isinstance(change.owner, dict)
    if isinstance(change.now, int | float):
        return True
    # A library's stream, such as those of `datasets`, keeps notes of its progress for itself.
    is_new = change.before is None or change.before is ABSENT
    owner = change.owner
    return not is_new and is_users(owner if isinstance(owner, FunctionType | type) else type(owner))
