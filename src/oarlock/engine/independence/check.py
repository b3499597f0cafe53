"""Runs each batch so that it gives the result of one process with one pass.

Before the first update, a trial finds out what the model and the task need for that (`trial`).
A later batch may still do something that the trial has not seen: take a branch with a new random
draw or a new mean, change another buffer, or be the first to be padded. So after each batch the
ranks tell each other of any such news. If there is some, they take the batch back, make a trial on
it, and run it again.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from oarlock import compat
from oarlock.checkpoint.metadata import CutMetadata
from oarlock.data.loader import MicroBatch, in_place_of
from oarlock.engine.batch_result import BatchResult
from oarlock.engine.batch_runner import Batch, BatchRunner
from oarlock.engine.building.datasets import Datasets, Mode
from oarlock.engine.independence.rehearsal import Rehearsal
from oarlock.engine.independence.remedies import Remedies
from oarlock.engine.independence.small_passes import SmallPasses
from oarlock.engine.independence.trial import CutTrial
from oarlock.engine.whole_batch.merge_rules import Rule
from oarlock.object_state import MAX_BYTES_COPIED, ObjectSnapshot, RepeatedSnapshots
from oarlock.parallel.buffers import buffer_slots
from oarlock.parallel.pipeline.stages import missing_value_error
from oarlock.random.batch_dims import DrawKind
from oarlock.random.seeds import generator_fingerprint, seed_for_place
from oarlock.settings import Settings
from oarlock.settings.patterns import wildcard_indices

Result = TypeVar("Result")

_MAX_REPEATS = 4

# What a rank can have to tell after a batch.
_NEW_DRAW = "a random draw"
_NEW_DRAW_IN_MODEL = "a random draw, before the task has been called"
_UNKEYED_DRAW = "a draw from a global generator"
_NEW_MEAN = "a mean"
_NEW_BUFFER = "a changed buffer"
_NEW_PADDING = "other padding"
_MISWEIGHTED = "counts that are out of proportion"
_REMOTE_TENSOR = "a use of another stage's tensor"
_MISSING_VALUE = "a use of a result that an earlier stage has not sent"
_DRAW_NEWS = {_NEW_DRAW, _UNKEYED_DRAW}


class _ModelHasNewDraw(Exception):
    """Ends the only pass of a batch between the model and the task."""


def _count_writes(batch: Batch) -> int:
    """Returns a number that grows whenever a tensor of the batch is changed in place."""
    leaves = compat.tree_leaves([micro.batch for micro in batch.micro_batches])
    return sum(compat.version_of(leaf) for leaf in leaves if isinstance(leaf, Tensor))


class LayoutCheck:
    """Makes the trials of a run, and runs its batches. All ranks call each method together.

    Args:
        runner: Runs the batches.
        settings: The run's settings, with the precision decided.
        data: The run's datasets.
        companions: The modules of the run's companions.

    Attributes:
        runner: Runs the batches.
        is_on: Whether the promise is kept. If not, batches are run as they come.
        on_trial: Returns a context for each trial, with which an observer can look away.
    """

    def __init__(
        self,
        runner: BatchRunner,
        settings: Settings,
        data: Datasets,
        companions: Sequence[nn.Module],
    ) -> None:
        self.is_on = settings.layout_independent
        self.on_trial: Callable[[], contextlib.AbstractContextManager[object]]
        self.on_trial = contextlib.nullcontext
        self.runner = runner
        self._settings = settings
        self._data = data
        self._companions = companions
        self._remedies: dict[Mode, Remedies] = {"train": Remedies(), "validation": Remedies()}
        self._prepared: set[Mode] = set()
        self._roots = [runner.model.module, runner.objective.task.user_task]
        self._snapshots = {mode: RepeatedSnapshots(self._roots) for mode in self._remedies}
        # The tensors that only a trial has seen written to, because they are too large to compare.
        self._written: dict[Mode, list[object]] = {"train": [], "validation": []}
        self._has_count_unit = False
        # The draws that a trial could not explain, by the pattern of their modules' paths.
        self._guessed_draws: dict[Mode, set[tuple[str, DrawKind]]] = defaultdict(set)
        self._uses_generator: set[Mode] = set()
        self._counted_in_advance = False
        self._missed: set[str] = set()
        # It undoes the passes that are running, if an error should end them.
        self._undo: Callable[[], object] | None = None

    @property
    def _is_cut(self) -> bool:
        return self._data.batch_split.is_cut

    @property
    def is_prepared(self) -> bool:
        """Whether `prepare` has been called for training, since the cut last changed."""
        return not self.is_on or "train" in self._prepared

    def needs_trial(self, mode: Mode) -> bool:
        """Returns whether `prepare` would make a trial for validation, or may for training."""
        is_due = self.is_on and mode not in self._prepared
        return is_due and (self._is_cut or mode == "train")

    def forget_cut(self) -> None:
        """Has `prepare` make new trials, because batches are cut in another way from now on."""
        self._prepared.clear()

    def take_back(self) -> None:
        """Undoes the trial or the batch that an error has ended on all ranks."""
        if self._undo is not None:
            self._undo()
        self._undo = None

    def measure_activations(self, step: int, start: int) -> float:
        """Returns the bytes that a copy of the sample at a position adds to a training pass."""
        batch = Batch("train", step, step, [])
        with self.on_trial(), Rehearsal(self.runner, self._companions, "train") as rehearsal:
            return SmallPasses(rehearsal, self._data, batch, start).saved_bytes_per_sample()

    def prepare(self, mode: Mode, step: int) -> bool:
        """Makes the first trial of a mode, if it is still to be made and cannot wait.

        One process with one pass needs a trial only if it draws, which its first batch will show.
        But that batch could not be taken back if it wrote to weights that are too large to copy.
        Returns whether batches that have been loaded already are out of date.
        """
        if not self.is_on or mode in self._prepared:
            return False
        self._prepared.add(mode)
        can_wait = not self._is_cut and not self._is_compiled(mode)
        if can_wait and (mode != "train" or self._fits_in_snapshot()):
            return False
        loading = self._loading(mode)
        batch = Batch(mode, step, step if mode == "train" else 0, [])
        self._prepared.remove(mode)  # An error may end the trial, which is then made again.
        if self._make_trial(batch, 0, calls_task=self._is_cut):
            self._prepared.add(mode)
        return self._loading(mode) != loading

    def _loading(self, mode: Mode) -> tuple[bool, bool]:
        """Returns what a trial may change about the way in which batches are loaded."""
        return self._remedies[mode].collates_whole, mode == "train" and self._data.regroups

    def _fits_in_snapshot(self) -> bool:
        parameters = self.runner.model.module.parameters()
        size = sum(compat.local_tensor(parameter).nbytes for parameter in parameters)
        return all(self.runner.mesh.all_gather_distinct(size <= MAX_BYTES_COPIED))

    def run(self, batch: Batch, undo_buffers: Callable[[], None] | None = None) -> BatchResult:
        """Runs a batch, and again if it had news. `undo_buffers` takes back what it did to them."""
        runner = self.runner
        if not self.is_on or batch.mode not in self._prepared:
            runner.begin(batch)
            return runner.run(batch)
        snapshots = self._snapshots[batch.mode]
        snapshot = snapshots.take()

        def take_back() -> None:
            runner.discard(batch.mode)
            if undo_buffers is not None:
                undo_buffers()
            snapshot.restore()

        self._undo = take_back
        writes = _count_writes(batch)
        result, news = self._run_once(batch, may_stop=True)
        for _ in range(_MAX_REPEATS):
            if not news:
                break
            changed = self._gather_unexplained_changes() if _NEW_BUFFER in news else []
            tried = self._unexplained_draws(batch.mode)
            take_back()
            batch = self._adapt(self._as_loaded(batch, writes), news, changed)
            self._undo = take_back
            writes = _count_writes(batch)
            result, news = self._run_once(batch)
            if news & _DRAW_NEWS and self._is_compiled(batch.mode):
                take_back()
                result, news = self._run_eagerly_if_that_helps(batch, take_back)
            self._accept_draws(batch.mode, news, tried)
        if _MISSING_VALUE in news:
            raise missing_value_error(min(self._missed))
        self._undo = None
        if batch.mode == "train":
            runner.keep()
        if snapshots.is_first:
            self._cover_changes(batch.mode, snapshot)
        return result

    def _as_loaded(self, batch: Batch, writes: int) -> Batch:
        """Reads a batch again, if the model or the task has changed its tensors in place."""
        own = _count_writes(batch) != writes, self._data.has_state(batch.mode)
        is_changed, has_state = zip(*self.runner.mesh.all_gather_object(own), strict=True)
        return self.reload(batch) if any(is_changed) and not any(has_state) else batch

    def _cover_changes(self, mode: Mode, snapshot: ObjectSnapshot) -> None:
        """Has later batches note what the first has changed, unless that is undone elsewhere."""
        model = self.runner.model
        model.gradients.reshard()
        backed_up = set()
        if mode == "train":
            slots = (slot for slot in buffer_slots(model.module) if compat.is_persistent(*slot))
            backed_up = {id(getattr(*slot)) for slot in slots}
            for part in self.runner.objective.changed_tensors:
                backed_up.update(id(t) for name, t in part.tensors().items() if name in part.rules)
        changed = [*snapshot.changed(), *self._written[mode]]
        self._snapshots[mode].cover(item for item in changed if id(item) not in backed_up)

    def predict(
        self, number: int, micro_batches: list[MicroBatch], predict: Callable[[MicroBatch], Result]
    ) -> list[Result]:
        """Predicts the micro-batches of the batch with this number, with their draws keyed."""
        runner = self.runner
        batch = Batch("validation", 0, number, micro_batches)

        def run() -> list[Result]:
            seed_for_place(
                self._settings.seed, runner.mesh.device, "predict", micro_batches[0].start
            )
            runner.model.scope.begin_batch(number)
            return list(map(predict, micro_batches))

        snapshot = ObjectSnapshot(self._roots if self.is_on and not number else [])
        results = run()
        has_news = self.is_on and bool(self._unexplained_draws("validation"))
        if any(runner.mesh.all_gather_distinct(has_news)):
            runner.model.gradients.reshard()
            snapshot.restore()
            with Rehearsal(runner, self._companions, "validation") as rehearsal:
                SmallPasses(rehearsal, self._data, batch, 0, predict).learn_draws()
            results = run()
            self._accept_guesses("validation")
        return results

    def reload(self, batch: Batch) -> Batch:
        """Returns the batch as the loader makes it now, after a trial has changed how it does."""
        positions = self._positions_of(batch)
        data = self._data
        if positions.start and not data.can_reread(batch.mode):
            return batch
        regrouping = data.possible_regrouping() if self._loading(batch.mode)[1] else None
        if regrouping is not None:
            micro_batches = data.read_regrouped(positions, regrouping)
        else:
            split = data.batch_split.for_size(len(positions))
            parts = split.micro_batches(positions, self.runner.mesh.data_rank)
            samples = iter(data.read_for_trial(batch.mode, positions, list(filter(None, parts))))
            micro_batches = [
                MicroBatch(part.start, len(part), next(samples), split.splits_groups, split.unit)
                if part
                else batch.micro_batches[number]
                for number, part in enumerate(parts)
            ]
        return batch._replace(micro_batches=in_place_of(batch.micro_batches, micro_batches))

    def _run_once(self, batch: Batch, may_stop: bool = False) -> tuple[BatchResult, set[str]]:
        """Runs a batch, and returns what any rank has met in it for the first time.

        With `may_stop`, a run of one pass ends the batch if the model makes a new draw. The task,
        whose effects may be harder to take back, is then called only once.
        """
        runner = self.runner
        objective = runner.objective
        mode = batch.mode
        remedies = self._remedies[mode]
        runner.begin(batch)
        device = runner.mesh.device
        may_matter = self._is_cut or self._is_compiled(mode)
        watches_generator = may_matter and mode not in self._uses_generator
        fingerprint = generator_fingerprint(device) if watches_generator else None

        def stop_at_new_draw(_: object) -> None:
            if self._unexplained_draws(mode):
                raise _ModelHasNewDraw

        if may_stop and not self._is_cut and runner.model.stages is None:
            objective.output_observer = stop_at_new_draw
        try:
            micro_batches = remedies.apply(batch.micro_batches)
            with self._deferring_misses():
                result = runner.run(batch._replace(micro_batches=micro_batches))
        except _ModelHasNewDraw:
            runner.model.gradients.abandon_pass()
            return BatchResult(is_duplicate_rank=False), {_NEW_DRAW_IN_MODEL}
        finally:
            objective.output_observer = None

        news = [_NEW_DRAW] if self._unexplained_draws(mode) else []
        if watches_generator and fingerprint != generator_fingerprint(device):
            news.append(_UNKEYED_DRAW)
        if self._is_cut:
            news += self._news_of_cut(batch)
        stages = runner.model.stages
        if stages is not None and stages.remote.used:
            news.append(_REMOTE_TENSOR)
        if stages is not None and stages.missing:
            news.append(_MISSING_VALUE)
        mesh = runner.mesh
        if mesh.size == mesh.layout.copies:  # Tensor and context ranks all meet the same things.
            return result, set(news)
        all_news = {item for each in mesh.all_gather_distinct(news) for item in each}
        if stages is not None and _REMOTE_TENSOR in all_news:
            with mesh.sync_errors():
                stages.remote.refuse_use_by_task()
        if stages is not None and _MISSING_VALUE in all_news:
            self._missed = set().union(*mesh.all_gather_object(stages.missing))
            stages.send_from_now_on(self._missed)
        return result, all_news

    def _deferring_misses(self) -> contextlib.AbstractContextManager[None]:
        """Lets a pipeline's passes go on without a value that was not sent. They are run again."""
        stages = self.runner.model.stages
        return stages.deferring_misses() if stages else contextlib.nullcontext()

    def _news_of_cut(self, batch: Batch) -> Iterator[str]:
        objective = self.runner.objective
        remedies = self._remedies[batch.mode]
        means = objective.means[batch.mode]
        if means.watches != "nothing" and not means.signs <= remedies.known_signs:
            yield _NEW_MEAN
        elif means.watches != "nothing" and means.was_misweighted:
            yield _MISWEIGHTED
        if batch.mode == "train" and self._unexplained_changes():
            yield _NEW_BUFFER
        if remedies.unchecked_padding is not None:
            loaded = (m.batch for m in batch.micro_batches if m.size and m.batch is not None)
            shapes = {repr(self._data.padded_shapes(batch.mode, samples)) for samples in loaded}
            if not shapes <= remedies.unchecked_padding:
                yield _NEW_PADDING

    def _unexplained_draws(self, mode: Mode) -> set[tuple[str, DrawKind]]:
        scope = self.runner.model.scope
        unknown = [*scope.unknown_draws, *(scope.frame.counts.unknown if scope.frame else ())]
        draws = {(wildcard_indices(scope.paths[site]), kind) for site, kind in unknown}
        return draws - self._guessed_draws[mode]

    def _is_compiled(self, mode: Mode) -> bool:
        return self._settings.compile and mode == "train"

    def _run_eagerly_if_that_helps(
        self, batch: Batch, take_back: Callable[[], None]
    ) -> tuple[BatchResult, set[str]]:
        """Runs a batch eagerly, and gives up compiling if only compiled code has unkeyed draws."""
        compiler = self.runner.model.compiler
        assert compiler is not None
        with compiler.suspended():
            result, news = self._run_once(batch)
        if not news & _DRAW_NEWS:
            compiler.give_up("a random draw would depend on the layout in compiled code.")
            return result, news
        take_back()
        return self._run_once(batch)

    def _accept_draws(self, mode: Mode, news: set[str], tried: set[tuple[str, DrawKind]]) -> None:
        """Takes the draws that a trial has left unexplained for known, and drops their news."""
        gather = self.runner.mesh.all_gather_object
        if _NEW_DRAW in news:
            self._guessed_draws[mode].update(*gather(tried & self._unexplained_draws(mode)))
            # With one draw learned, the batch may have taken a branch that has another.
            if not any(gather(self._unexplained_draws(mode))):
                news.remove(_NEW_DRAW)
        if _UNKEYED_DRAW in news:
            self._uses_generator.add(mode)
            news.remove(_UNKEYED_DRAW)

    def _accept_guesses(self, mode: Mode) -> None:
        for draws in self.runner.mesh.all_gather_object(self._unexplained_draws(mode)):
            self._guessed_draws[mode] |= draws

    def _unexplained_changes(self) -> list[str]:
        parts = self.runner.objective.changed_tensors
        return [name for tensors in parts for name in tensors.unexplained_changes()]

    def _gather_unexplained_changes(self) -> list[str]:
        own = self._unexplained_changes()
        return [name for names in self.runner.mesh.all_gather_object(own) for name in names]

    def _adapt(self, batch: Batch, news: set[str], changed: list[str]) -> Batch:
        """Adapts the run to the news of a batch, and returns the batch to run in its place."""
        mesh = self.runner.mesh
        mode = batch.mode
        remedies = self._remedies[mode]
        means = self.runner.objective.means[mode]
        if news == {_MISWEIGHTED}:
            means.counts_in_advance = any(mesh.all_gather_object(means.counts_in_advance))
            self._counted_in_advance = means.counts_in_advance
            return batch
        # The trial decides this, because a new mean may turn out to be no mean over the batch.
        means.counts_in_advance = self._counted_in_advance and mode == "train"
        signs: set[Any] = set().union(*mesh.all_gather_object(means.signs))
        for tensors in self.runner.objective.changed_tensors:
            tensors.track(changed)
        loading = self._loading(mode)
        start = self._positions_of(batch).start if self._data.can_reread(mode) else 0
        self._make_trial(batch, start, calls_task=_NEW_DRAW_IN_MODEL not in news)
        # A mean that the trial has not met stays weighted by the samples.
        means.tracker.ignored |= signs - remedies.known_signs
        remedies.known_signs |= signs
        return batch if self._loading(mode) == loading else self.reload(batch)

    def _positions_of(self, batch: Batch) -> range:
        own = [(min(m.positions), max(m.positions) + 1) for m in batch.micro_batches if m.size]
        spans = [span for spans in self.runner.mesh.all_gather_object(own) for span in spans]
        return range(min(start for start, _ in spans), max(stop for _, stop in spans))

    def _make_trial(self, batch: Batch, start: int, calls_task: bool) -> bool:
        """Makes a trial on the batch at a position, and returns whether that was possible."""
        if self._is_cut:
            self._connect_ranks()
        mode = batch.mode
        remedies = self._remedies[mode]
        rehearsal = Rehearsal(self.runner, self._companions, mode)
        was_possible = True
        with self.on_trial(), self._deferring_misses(), rehearsal:
            self._undo = rehearsal.take_back
            small = SmallPasses(rehearsal, self._data, batch, start, calls_task=calls_task)
            if self._is_cut:
                trial = CutTrial(rehearsal, self._settings, self._data, remedies, batch, start)
                was_possible = trial.run(small, mode == "train" and not self._has_count_unit)
                self._has_count_unit |= mode == "train"
                self._share_count_unit(mode)
                self._accept_guesses(mode)
            else:
                small.learn_draws()
        self._undo = None
        self._written[mode] += rehearsal.written.values()
        self._counted_in_advance = self.runner.objective.means["train"].counts_in_advance
        return was_possible

    def _share_count_unit(self, mode: Mode) -> None:
        """Gives the last stage's unit to the other stages, of which the first saves it."""
        objective = self.runner.objective
        means = objective.means[mode]
        by_rank = self.runner.mesh.all_gather_object((objective.runs_task, means.count_unit))
        means.count_unit = next(unit for runs_task, unit in by_rank if runs_task)

    def _connect_ranks(self) -> None:
        """Creates the process groups over which counts and changed tensors are summed."""
        objective = self.runner.objective
        mesh = self.runner.mesh
        for means in objective.means.values():
            means.connect()
            means.tracker.breaks_graphs = self.runner.model.is_compiled_whole
        for tensors in objective.changed_tensors:
            tensors.connect(mesh)

    def state_dict(self) -> dict[str, CutMetadata]:
        """Returns the remedies that are in use, by mode. They change the rounding of a step."""
        state: dict[str, CutMetadata] = {}
        for mode, remedies in self._remedies.items():
            means = self.runner.objective.means[mode]
            if self._is_cut and mode in self._prepared:
                state[mode] = {
                    "split": str(self._data.batching.typical),
                    "collates_whole": remedies.collates_whole,
                    "gathers_outputs": remedies.gathers_outputs,
                    "counts_in_advance": means.counts_in_advance,
                    "count_unit": means.count_unit,
                    "summed": sorted(means.summed),
                    "merge_rules": {n: list(rules) for n, rules in remedies.merge_rules.items()},
                }
                if mode == "train" and self._data.regroups:
                    state[mode]["regroups"] = True
        return state

    def load_state_dict(self, state: dict[str, CutMetadata]) -> None:
        """Takes up the saved remedies, if the batch is cut as it was."""
        objective = self.runner.objective
        split = self._data.batching.typical
        for mode, remedies in self._remedies.items():
            saved = state.get(mode)
            if not self.is_on or saved is None or saved["split"] != str(split):
                continue
            if saved["collates_whole"] and self._data.can_collate_whole(mode):
                self._data.collate_whole(mode)
                remedies.collates_whole = True
            if mode == "train":
                self._data.set_regrouping(saved.get("regroups", False), objective)
            if saved["gathers_outputs"]:
                objective.couple_whole_batch(mode, split.size)
                remedies.gathers_outputs = True
            objective.means[mode].counts_in_advance |= saved["counts_in_advance"]
            objective.means[mode].count_unit = saved["count_unit"]
            objective.means[mode].summed = set(saved["summed"])
            self._has_count_unit |= mode == "train"
            remedies.merge_rules = cast(dict[str, list[Rule]], dict(saved["merge_rules"]))
            for tensors in objective.changed_tensors:
                tensors.set_rules(remedies.merge_rules)
