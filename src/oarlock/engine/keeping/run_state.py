"""Everything that a run needs in order to continue, into a snapshot and out of a checkpoint."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from oarlock import compat, secrets
from oarlock.checkpoint import trees
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.weights import AVERAGE
from oarlock.data.sources import Given, Indexed
from oarlock.engine.keeping.agreement import confirmed_fingerprint
from oarlock.engine.keeping.journal import Journal
from oarlock.engine.stored import changes, optimizer_state, table_state
from oarlock.engine.stored.model_state import check_left_out
from oarlock.engine.training.guard import Guard
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import InputError, listing
from oarlock.mesh import Layout
from oarlock.mesh.parts import part_of
from oarlock.optim.average import Average
from oarlock.settings import to_stored_data
from oarlock.settings.blocks.registry import explain

log = logging.getLogger(__name__)


def _has_state(item: Any) -> bool:
    return all(callable(getattr(item, name, None)) for name in ("state_dict", "load_state_dict"))


def stateful_objects(trainer: Trainer, given: Mapping[str, Any]) -> dict[str, Any]:
    """The task, and the data's objects, if they declare state; and all that the user lists."""
    for name, item in given.items():
        if not _has_state(item) and not isinstance(item, dict):
            raise InputError(
                f"state: '{name}' is not a dict, and has no state_dict and load_state_dict."
            )
    source = trainer.data.train.source
    # A stream's place is found by reading up to it.
    data = {
        "dataset": source.dataset if isinstance(source, Indexed) else None,
        "collate": source.collate,
    }
    data = {name: item for name, item in data.items() if _has_state(item)}
    if source.has_state and trainer.data.train.workers:
        log.warning(
            "What data workers change in the state of the %s is not saved.", " or ".join(data)
        )
    task = {"task": trainer.task.object} if _has_state(trainer.task.object) else {}
    return task | data | {f"state/{name}": item for name, item in given.items()}


def _state_of(item: Any) -> Any:
    return item.state_dict() if _has_state(item) else item


def read_objects(
    objects: Mapping[str, Any], checkpoint: Checkpoint, rank: int | None, device: torch.device
) -> Callable[[], None]:
    """Returns a function that gives the objects their state."""
    present: dict[str, Tensor] = {}

    def load(key: str) -> Tensor:
        if key not in present or compat.local(present[key]) is present[key]:
            return checkpoint.read(checkpoint.key_for(key, rank))
        shards = torch.empty_like(present[key])
        checkpoint.read_into(key, part_of(shards))
        return shards

    states = {}
    for key, item in objects.items():
        if checkpoint.has_tree(key):
            trees.encode(_state_of(item), key, present.__setitem__)
            states[key] = checkpoint.tree(key, rank, device, load)
        else:
            log.warning("The checkpoint has nothing for %s, which starts as it is.", key)

    def apply() -> None:
        for key, state in states.items():
            try:
                if _has_state(objects[key]):
                    objects[key].load_state_dict(state)
                else:
                    objects[key].clear()
                    objects[key].update(state)
            except (KeyError, RuntimeError, ValueError, TypeError) as error:
                raise InputError(f"{key} cannot take its saved state: {explain(error)}") from error

    return apply


def _restore_average(average: Average, checkpoint: Checkpoint) -> None:
    parts = average.parts()
    new = [name for name in parts if AVERAGE + name not in checkpoint.tensors]
    for name in parts.keys() - new:
        checkpoint.read_into(AVERAGE + name, parts[name])
    if new:
        log.info("The average of %s starts from step %d.", listing(new, 3), checkpoint.step)
        average.restart(new)


class RunState:
    def __init__(
        self, trainer: Trainer, journal: Journal, guard: Guard, objects: Mapping[str, Any]
    ) -> None:
        self._trainer, self._journal, mesh = trainer, journal, trainer.mesh
        self.guard = guard
        with mesh.together():
            self._objects = stateful_objects(trainer, objects)
            for key, item in self._objects.items():  # Now, rather than hours from now.
                trees.encode(_state_of(item), key, lambda key, tensor: None)
        self.fingerprint = confirmed_fingerprint(trainer.data.train, mesh)
        self.given: Given | None = None
        """What a stream has given so far."""
        self._versions = {name: version(name) for name in ("oarlock", "torch")}
        self._settings = changes.as_json(to_stored_data(trainer.settings))
        self._environment = changes.environment_digests(trainer.settings)
        self._left_out: dict[str, Any] | None = None
        if trainer.settings.checkpoint.only_trainable:
            given = trainer.settings.init_from
            source = given.path if given else f"the constructor under seed {trainer.settings.seed}"
            self._left_out = {
                "source": secrets.with_references(source),
                "checksums": self._frozen_checksums,
            }

    @functools.cached_property
    def _frozen_checksums(self) -> dict[str, int]:
        return self._trainer.model.state.frozen_checksums(self._trainer.mesh)

    def capture(self, **extra: Any) -> Snapshot:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        snapshot = Snapshot(
            {
                "step": trainer.finished_steps,
                "steps": trainer.steps,
                "position": trainer.position,
                "layout": asdict(trainer.mesh.layout),
                "data_fingerprint": self.fingerprint,
                "optimizer": trainer.settings.optimizer.name,
                "rates": optimizer.rates_at(trainer.finished_steps),
                "left_out": self._left_out,
                "evaluated_weights": trainer.measured,
                "companions": trainer.companions.checksums,
                "guard": self.guard.state(),
                "recorded": {split: r["step"] for split, r in self._journal.latest.items()},
                "versions": self._versions,
                "settings": self._settings,
                **extra,
            }
        )
        if trainer.is_prepared:
            snapshot.run["prepared"] = True
        if trainer.pins:
            snapshot.run["pins"] = trainer.pins
        if self.given:
            snapshot.run["stream"] = [self.given.position, self.given.summary]
        if self._environment:
            snapshot.run["environment"] = self._environment
        on_meta = [companion.meta_device for companion in trainer.settings.companions.values()]
        if trainer.resets_in_tiles and (trainer.settings.meta_device or any(on_meta)):
            snapshot.run["resets_in_tiles"] = True
        trainer.model.state.capture(snapshot, (self._left_out or {}).get("checksums", ()))
        optimizer_state.capture(optimizer, snapshot)
        table_state.capture(optimizer, snapshot)
        if trainer.average:
            snapshot.shared |= {AVERAGE + n: part for n, part in trainer.average.parts().items()}
        snapshot.add_tree("loss_scale", optimizer.scale.state())
        snapshot.add_tree("gate", optimizer.gate.state())
        snapshot.add_tree("validation_losses", optimizer.validation_losses)
        snapshot.add_tree("totals", trainer.totals.state())
        snapshot.add_tree("journal", self._journal.state())
        for key, item in self._objects.items():
            if key != "task" or trainer.objective.runs_task:
                snapshot.add_tree(key, _state_of(item))
        return snapshot

    def restore(self, checkpoint: Checkpoint) -> None:
        """If it is damaged, only tensors have been touched, and another checkpoint can follow."""
        trainer, mesh, run = self._trainer, self._trainer.mesh, checkpoint.run
        optimizer, device = trainer.optimizer, mesh.device
        if run["left_out"]:
            check_left_out(checkpoint, self._frozen_checksums)
        saved_on = Layout(**run["layout"])
        rank = mesh.rank if saved_on == mesh.layout else None
        with mesh.together(), checkpoint:
            trainer.model.state.restore(checkpoint, rank, device)
            table_state.restore(optimizer, checkpoint)
            if trainer.average:
                _restore_average(trainer.average, checkpoint)
            updates = [
                optimizer_state.read(optimizer, checkpoint),
                read_objects(self._objects, checkpoint, rank, device),
            ]
            scale, gate, losses, journal = (
                checkpoint.tree(key, rank, device)
                for key in ("loss_scale", "gate", "validation_losses", "journal")
            )
            # Totals are summed over ranks in the end, so any rank can carry any other's.
            carried = range(mesh.rank, saved_on.ranks, mesh.size)
            totals = [checkpoint.tree("totals", saver, device) for saver in carried]
        with mesh.together():
            for update in updates:
                update()
            for state in totals:
                trainer.totals.absorb(state, device)
            optimizer.scale.load(scale)
            optimizer.gate.load(gate)
            self.guard.load(run["guard"])
            optimizer.validation_losses = losses
            trainer.move_to(run["step"], run["position"])
            self._journal.load(journal)
            self.given = Given(*run["stream"]) if "stream" in run else None
        if self._left_out:  # What was trained before it was frozen cannot be made again.
            before = (run["left_out"] or {}).get("checksums", {})
            self._left_out = self._left_out | {"checksums": before}
