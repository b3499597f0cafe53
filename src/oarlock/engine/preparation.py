"""Lets the task change each batch's samples with the help of the model, before they are collated.

That is how a policy samples its own completions. The task's `prepare_samples` gets the whole batch
on every rank, so its result cannot depend on the layout. It divides the costly work among the ranks
with `DataRanks.map`.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from oarlock.data.batch_split import split_evenly
from oarlock.data.loader import MicroBatch, in_place_of
from oarlock.data.transfer import to_host
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.companions import Companions
from oarlock.engine.building.datasets import Datasets, Mode
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.reference import find_reference
from oarlock.engine.building.task import Task
from oarlock.engine.forward_backward import ForwardBackward
from oarlock.errors import InputError, LayoutMismatch
from oarlock.random.seeds import generator_fingerprint, seed_for_place
from oarlock.settings import Settings
from oarlock.settings.blocks import Signature

Item = TypeVar("Item")
Result = TypeVar("Result")


class DataRanks:
    """Divides the work of `prepare_samples` among the data-parallel ranks.

    All ranks must call its methods together.
    """

    def __init__(
        self,
        mesh: Mesh,
        micro: int,
        is_lockstep: bool,
        is_strict: bool,
        seed_for: Callable[..., None],
    ) -> None:
        self.micro = micro
        """The most samples that a training pass has."""
        self.count = mesh.layout.data_ranks
        """The number of ranks among which `map` divides its items, in consecutive runs."""
        self.device = mesh.device
        """The device of this rank's model."""
        self._mesh = mesh
        self._seed_for = seed_for
        self._maps = 0
        self._is_strict = is_strict
        self._is_lockstep = is_lockstep and mesh.layout.data_ranks > 1

    def map(
        self,
        function: Callable[[list[Item]], Sequence[Result]],
        items: Sequence[Item],
        at_once: int | None = None,
    ) -> list[Result]:
        """Returns a result for each item, on the CPU. Each rank computes some of them.

        Args:
            function: Returns the results for a list of items. An item's result must not depend on
                the other items. The function may call the model.
            items: The items, which are the same on all ranks.
            at_once: The most items in one call. The default is all of a rank's share.
        """
        if not items:
            return []
        mesh = self._mesh
        shares = split_evenly(range(len(items)), mesh.layout.data_ranks)
        calls = -(-len(shares[0]) // (at_once or len(items)))
        results: list[Result] = []
        before = generator_fingerprint(mesh.device)
        for part in split_evenly(shares[mesh.data_rank], calls):
            if not part and self._is_lockstep:  # The other ranks need this one in their calls.
                function([items[0]])
            elif part:
                returned = function([items[number] for number in part])
                if len(returned) != len(part):
                    raise InputError(
                        f"ranks.map: it got {len(returned)} results for {len(part)} items."
                    )
                results += to_host(list(returned))
        has_drawn = generator_fingerprint(mesh.device) != before
        is_first = not any(mesh.coordinates[axis] for axis in ("pipeline", "context", "tensor"))
        by_rank = mesh.all_gather_object((results if is_first else [], has_drawn))
        is_cut = len(shares) > 1 or calls > 1
        if self._is_strict and is_cut and any(has_drawn for _, has_drawn in by_rank):
            raise LayoutMismatch(
                "ranks.map: the function draws from a global random generator, so its results "
                "would depend on the layout. Draw before the call, and pass each item its numbers, "
                "or add 'layout_independent: false'."
            )
        return [result for results, _ in by_rank for result in results]

    def map_without_model(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Returns `function(item)` for each item, which exactly one of all the ranks computes.

        The function must not call the model. The global generators are seeded for each item.
        """
        mesh = self._mesh
        results = []
        self._maps += 1
        with mesh.sync_errors():
            for number in split_evenly(range(len(items)), mesh.size)[mesh.rank]:
                self._seed_for("item", self._maps, number)
                results.append(function(items[number]))
        self._seed_for("after", self._maps)
        return list(itertools.chain(*mesh.all_gather_object(to_host(results))))

    def keep_going(self, has_work: bool) -> bool:
        """Returns whether to call the model once more, in a loop whose length varies by rank.

        The ranks of a sharded model have to call it equally often, so a rank goes on as long as any
        `has_work`.
        """
        return any(self._mesh.all_gather_distinct(has_work)) if self._is_lockstep else has_work


class SamplePreparation:
    """Calls the task's `prepare_samples`. All ranks use it together, in eval mode."""

    def __init__(
        self,
        task: Task,
        model: ParallelModel,
        passes: ForwardBackward,
        data: Datasets,
        mesh: Mesh,
        settings: Settings,
        companions: Companions,
    ) -> None:
        self._method = task.user_task.prepare_samples
        self._wanted = Signature(self._method).parameters
        self._model = model
        self._passes = passes
        self._data = data
        self._mesh = mesh
        self._seed = settings.seed
        self._is_strict = settings.layout_independent
        self._is_lockstep = model.gradients.needs_every_rank or companions.need_every_rank
        self._reference = find_reference(model, companions) if task.needs_reference else None
        # A step that runs out of memory is repeated with the samples of its first try.
        self._latest_step: tuple[int, list[Any]] | None = None

    def forget(self) -> None:
        """Has the next step prepared anew, after the run has gone back to a checkpoint."""
        self._latest_step = None

    def __call__(self, mode: Mode, step: int, loaded: list[MicroBatch]) -> list[MicroBatch]:
        """Returns the micro-batches to run in place of these, which have `Uncollated` samples."""
        own = [(micro.start, micro.batch.samples) for micro in loaded if micro.size]
        parts = dict(itertools.chain(*self._mesh.all_gather_object(own)))
        samples = [sample for start in sorted(parts) for sample in parts[start]]
        positions = range(min(parts), min(parts) + len(samples))
        if mode == "train" and self._latest_step is not None and self._latest_step[0] == step:
            samples = self._latest_step[1]
        else:
            samples = self._prepare(mode, step, positions, samples)
        if mode == "train":
            self._latest_step = (step, samples)
        return in_place_of(loaded, self._data.collate_prepared(mode, positions, samples))

    def _prepare(self, mode: Mode, step: int, positions: range, samples: list[Any]) -> list[Any]:
        model = self._model
        place = ("preparation", mode, positions.start)
        seed_for = functools.partial(seed_for_place, self._seed, self._mesh.device, *place)
        seed_for()
        model.scope.begin_batch(positions.start)
        micro = self._data.batch_split.largest_pass
        ranks = DataRanks(self._mesh, micro, self._is_lockstep, self._is_strict, seed_for)
        with self._passes.preparing(step, mode, positions) as context:
            offered = {
                "model": model.module,
                "reference": self._reference,
                "context": context,
                "ranks": ranks,
            }
            extra = {name: value for name, value in offered.items() if name in self._wanted}
            prepared = self._method(samples, **extra)
        model.output_layers.finish_batch()
        model.gradients.reshard()
        if not isinstance(prepared, list | tuple) or len(prepared) != len(positions):
            raise InputError(
                f"task: prepare_samples should return a list of {len(positions)} samples, one for "
                "each that it was given."
            )
        return to_host(list(prepared))
