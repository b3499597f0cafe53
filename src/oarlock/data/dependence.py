"""Finds out whether what a dataset or a collate function returns depends on earlier calls.

A counter or a random generator makes it so. A cache or a file that is opened at first use does not:
the samples are the same with and without it, and a second reading of them changes nothing more.
"""

import collections
import contextlib
import dis
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.data import variables
from oarlock.data.digest import Digest, DigestSummary, summaries_differ
from oarlock.data.isolation import run_without_trace
from oarlock.data.sources import DataSource, IndexedSource, has_state_methods
from oarlock.data.variables import CONTENTS, CannotSave, Path
from oarlock.data.watching import THOROUGH, Change, ObjectWatch
from oarlock.object_graph import code_objects
from oarlock.object_state import is_generator

# Prepares a trial, and returns its two calls: one to be compared, and another to come before it.
_Calls = Callable[[], tuple[Callable[[], object], Callable[[], object]]]

FIRST_POSITIONS = range(4)
"""The samples on which to try a dataset before the run."""

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__call__", "forward")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")


def declares_state(item: Any) -> bool:
    """Returns whether an object has a `state_dict` that is not empty, as most modules' is."""
    return has_state_methods(item) and bool(item.state_dict())


def find_state(
    source: DataSource, positions: Sequence[int], has_workers: bool, is_wary: bool = False
) -> str:
    """Returns the name of the state that the batches depend on, such as `dataset.count`, or "".

    It does not try a stream's dataset, which every rank reads whole and in order anyway.

    With `is_wary`, a generator or a counter counts if the code that makes a batch uses it at all,
    even if it did not for the samples at these positions.
    """
    found = ""
    if source.collate is not None:
        found = _find_state(
            "collate", source, _collate_calls(source, positions), has_workers, is_wary
        )
    if not found and isinstance(source, IndexedSource) and not source.is_inert:
        found = _find_state(
            "dataset", source, _fetch_calls(source, positions), has_workers, is_wary
        )
    return found


def _fetch_calls(source: IndexedSource, positions: Sequence[int]) -> _Calls:
    def calls() -> tuple[Callable[[], object], Callable[[], object]]:
        trial = source.for_trial(0)
        other_seeds = source.for_trial(0, reseed=True)

        def read_in_reverse() -> None:
            samples = other_seeds.fetch(positions[::-1])
            with contextlib.suppress(Exception):  # Collating may change the samples in place.
                other_seeds.to_batch(samples, len(positions))

        return lambda: trial.fetch(positions), read_in_reverse

    return calls


def _collate_calls(source: DataSource, positions: Sequence[int]) -> _Calls:
    def calls() -> tuple[Callable[[], object], Callable[[], object]]:
        collate = source.collator(positions)
        rows = range(len(positions))
        return lambda: collate(rows), lambda: collate(rows[::-1])

    return calls


class _Outcome(NamedTuple):
    result: DigestSummary
    state: str


def _find_state(
    name: str, source: DataSource, calls: _Calls, has_workers: bool, is_wary: bool
) -> str:
    def first_call() -> DigestSummary:
        return _summary(calls()[0]())

    def later_call() -> _Outcome:
        call, earlier_call = calls()
        owner = getattr(source, name)
        watch = ObjectWatch({name: owner}, THOROUGH)
        earlier_call()
        result = _summary(call())
        before = _values(watch.changes())
        call()
        changes = watch.changes()
        after = _values(changes)
        moving = [path for path in after if not variables.are_equal(after[path], before.get(path))]
        uses = _Uses(watch)
        if not declares_state(owner):
            moving = [path for path in moving if not uses.is_only_counted(path)]
        if is_wary:
            moving += uses.unused_state(changes)
        return _Outcome(result, variables.describe(moving[0]) if moving else "")

    def run(trial: Callable[[], Any]) -> Any:
        return run_without_trace(trial, source.user_objects, has_workers)

    try:
        outcome = run(later_call)
        if outcome.state:
            return outcome.state
        first = run(first_call)
        if not summaries_differ(first, outcome.result):
            return ""
        # If two first calls differ too, the code draws from the system's entropy or the clock.
        return "" if summaries_differ(first, run(first_call)) else name
    except Exception:  # If the run's own batches fail too, it raises that in its time.
        return ""


def _summary(value: object) -> DigestSummary:
    digest = Digest()
    digest.add(value)
    return digest.summary()


def _values(changes: list[Change]) -> dict[Path, object]:
    """Returns a copy of each changed value. For one that cannot be copied, it takes the length."""
    values: dict[Path, object] = {}
    for change in changes:
        value = change.now
        try:
            values[change.path] = variables.to_saved(change.path[-1], value)
        except CannotSave:
            values[change.path] = len(value) if isinstance(value, variables.CONTAINERS) else -1
    return values


class _Uses:
    """How the user's code uses each name on its way from reading a sample or collating a batch."""

    def __init__(self, watch: ObjectWatch) -> None:
        self._objects = watch.objects
        self._loads: collections.Counter[str] = collections.Counter()
        self._increments: collections.Counter[str] = collections.Counter()
        # A method counts once code that counts has named it. Any other function always does.
        methods: dict[str, list[types.FunctionType]] = collections.defaultdict(list)
        pending: list[types.FunctionType] = []
        for path, item in watch.objects:
            if isinstance(item, types.FunctionType):
                is_method = "__class__" in path and item.__name__ not in _ENTRY_POINTS
                (methods[item.__name__] if is_method else pending).append(item)
        while pending:
            loads, increments = _count_uses(pending.pop().__code__)
            self._loads += loads
            self._increments += increments
            for name in loads:
                pending += methods.pop(name, ())

    def is_only_counted(self, path: Path) -> bool:
        """Returns whether the code adds to a variable and never looks at it, as with cache hits."""
        return 0 < self._loads[path[-1]] <= self._increments[path[-1]]

    def unused_state(self, changes: list[Change]) -> list[Path]:
        """Returns the generators and counters that the code uses, but that have not changed."""
        changed = {change.place for change in changes}
        found = []
        for path, item in self._objects:
            if is_generator(item):
                if self._loads[path[-1]] and (id(item), CONTENTS) not in changed:
                    found.append(path)
            elif not isinstance(item, variables.CONTAINERS) and not variables.is_array(item):
                found += [
                    (*path, key)
                    for key, value in variables.of(item).items()
                    if type(value) in (int, float)
                    and 0 < self._increments[key] < self._loads[key]
                    and (id(item), key) not in changed
                    and not isinstance(item, type)
                ]
        return found


@functools.cache
def _count_uses(code: types.CodeType) -> tuple[collections.Counter[str], collections.Counter[str]]:
    """Counts how often code loads each name, and how often it does so for `+=` or the like."""
    loads: collections.Counter[str] = collections.Counter()
    increments: collections.Counter[str] = collections.Counter()
    for each in code_objects(code):
        is_in_place = False
        for instruction in dis.get_instructions(each):
            if instruction.opname in _LOADS:
                loads[instruction.argval] += 1
            elif instruction.opname in _STORES and is_in_place:
                increments[instruction.argval] += 1
            if instruction.opname != "SWAP":
                is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr[-1] == "="
    return loads, increments
