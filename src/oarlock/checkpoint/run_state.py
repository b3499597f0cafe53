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
from oarlock.checkpoint import optimizer_state, settings_changes
from oarlock.checkpoint.model_state import check_left_out
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot, encode_tree
from oarlock.checkpoint.weights.sources import EMA_PREFIX
from oarlock.data.sources import IndexedSource, StreamDigest
from oarlock.distributed.layout import Layout
from oarlock.distributed.shards import local_shard
from oarlock.engine.consistency import confirmed_fingerprint
from oarlock.engine.guard import Guard
from oarlock.engine.metrics_logger import MetricsLogger
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError, join_names
from oarlock.optim.ema import ExponentialMovingAverage
from oarlock.settings import to_stored_data
from oarlock.settings.registry import format_error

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
    source = trainer.data.train_loader.source
    # A stream's place is found by reading up to it.
    data = {
        "dataset": source.dataset if isinstance(source, IndexedSource) else None,
        "collate": source.collate,
    }
    data = {name: item for name, item in data.items() if _has_state(item)}
    if source.has_state and trainer.data.train_loader.workers:
        log.warning(
            "What data workers change in the state of the %s is not saved.", " or ".join(data)
        )
    task = {"task": trainer.task.user_task} if _has_state(trainer.task.user_task) else {}
    return task | data | {f"state/{name}": item for name, item in given.items()}


def _state_of(item: Any) -> Any:
    return item.state_dict() if _has_state(item) else item


def read_user_state(
    objects: Mapping[str, Any], checkpoint: Checkpoint, rank: int | None, device: torch.device
) -> Callable[[], None]:
    """Returns a function that gives the objects their state."""
    present: dict[str, Tensor] = {}

    def load(key: str) -> Tensor:
        if key not in present or compat.local_tensor(present[key]) is present[key]:
            return checkpoint.read(checkpoint.key_for(key, rank))
        shards = torch.empty_like(present[key])
        checkpoint.read_into(key, local_shard(shards))
        return shards

    states = {}
    for key, item in objects.items():
        if checkpoint.has_tree(key):
            encode_tree(_state_of(item), key, present.__setitem__)
            states[key] = checkpoint.read_tree(key, rank, device, load)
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
                raise InputError(
                    f"{key} cannot take its saved state: {format_error(error)}"
                ) from error

    return apply


def _restore_average(average: ExponentialMovingAverage, checkpoint: Checkpoint) -> None:
    parts = average.state_dict()
    new = [name for name in parts if EMA_PREFIX + name not in checkpoint.tensors]
    for name in parts.keys() - new:
        checkpoint.read_into(EMA_PREFIX + name, parts[name])
    if new:
        log.info("The average of %s starts from step %d.", join_names(new, 3), checkpoint.step)
        average.restart(new)


class RunState:
    def __init__(
        self, trainer: Trainer, journal: MetricsLogger, guard: Guard, objects: Mapping[str, Any]
    ) -> None:
        self._trainer = trainer
        self._journal = journal
        mesh = trainer.mesh
        self.guard = guard
        with mesh.sync_errors():
            self._objects = stateful_objects(trainer, objects)
            for key, item in self._objects.items():  # Now, rather than hours from now.
                encode_tree(_state_of(item), key, lambda key, tensor: None)
        self.fingerprint = confirmed_fingerprint(trainer.data.train_loader, mesh)
        self.given: StreamDigest | None = None
        """What a stream has given so far."""
        self._versions = {name: version(name) for name in ("oarlock", "torch")}
        self._settings = settings_changes.as_json(to_stored_data(trainer.settings))
        self._environment = settings_changes.environment_digests(trainer.settings)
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
        trainer = self._trainer
        optimizer = self._trainer.optimizer
        snapshot = Snapshot(
            {
                "step": trainer.finished_steps,
                "steps": trainer.steps,
                "position": trainer.position,
                "layout": asdict(trainer.mesh.layout),
                "data_fingerprint": self.fingerprint,
                "optimizer": trainer.settings.optimizer.name,
                "rates": optimizer.learning_rates_at(trainer.finished_steps),
                "left_out": self._left_out,
                "evaluated_weights": trainer.evaluated_weights,
                "companions": trainer.companions.checksums,
                "guard": self.guard.state(),
                "recorded": {split: r["step"] for split, r in self._journal.latest.items()},
                "versions": self._versions,
                "settings": self._settings,
                **extra,
            }
        )
        if trainer.is_prepared:
            snapshot.metadata["prepared"] = True
        if trainer.pins:
            snapshot.metadata["pins"] = trainer.pins
        if self.given:
            snapshot.metadata["stream"] = [self.given.position, self.given.summary]
        if self._environment:
            snapshot.metadata["environment"] = self._environment
        on_meta = [companion.meta_device for companion in trainer.settings.companions.values()]
        if trainer.resets_in_tiles and (trainer.settings.meta_device or any(on_meta)):
            snapshot.metadata["resets_in_tiles"] = True
        trainer.model.state.add_to_snapshot(snapshot, (self._left_out or {}).get("checksums", ()))
        optimizer_state.add_optimizer_state(optimizer, snapshot)
        optimizer_state.add_table_state(optimizer, snapshot)
        if trainer.ema:
            snapshot.shared |= {
                EMA_PREFIX + n: part for n, part in trainer.ema.state_dict().items()
            }
        snapshot.add_tree("loss_scale", optimizer.loss_scaler.state_dict())
        snapshot.add_tree("gate", optimizer.skip_policy.state_dict())
        snapshot.add_tree("validation_losses", optimizer.validation_losses)
        snapshot.add_tree("totals", trainer.totals.state_dict())
        snapshot.add_tree("journal", self._journal.state())
        for key, item in self._objects.items():
            if key != "task" or trainer.objective.runs_task:
                snapshot.add_tree(key, _state_of(item))
        return snapshot

    def restore(self, checkpoint: Checkpoint) -> None:
        """If it is damaged, only tensors have been touched, and another checkpoint can follow."""
        trainer = self._trainer
        mesh = self._trainer.mesh
        run = checkpoint.metadata
        optimizer = trainer.optimizer
        device = mesh.device
        if run["left_out"]:
            check_left_out(checkpoint, self._frozen_checksums)
        saved_on = Layout(**run["layout"])
        rank = mesh.rank if saved_on == mesh.layout else None
        with mesh.sync_errors(), checkpoint:
            trainer.model.state.restore(checkpoint, rank, device)
            optimizer_state.restore_table_state(optimizer, checkpoint)
            if trainer.ema:
                _restore_average(trainer.ema, checkpoint)
            updates = [
                optimizer_state.read_optimizer_state(optimizer, checkpoint),
                read_user_state(self._objects, checkpoint, rank, device),
            ]
            scale, gate, losses, journal = (
                checkpoint.read_tree(key, rank, device)
                for key in ("loss_scale", "gate", "validation_losses", "journal")
            )
            # Totals are summed over ranks in the end, so any rank can carry any other's.
            carried = range(mesh.rank, saved_on.ranks, mesh.size)
            totals = [checkpoint.read_tree("totals", saver, device) for saver in carried]
        with mesh.sync_errors():
            for update in updates:
                update()
            for state in totals:
                trainer.totals.merge_state_dict(state, device)
            optimizer.loss_scaler.load_state_dict(scale)
            optimizer.skip_policy.load_state_dict(gate)
            self.guard.load(run["guard"])
            optimizer.validation_losses = losses
            trainer.move_to(run["step"], run["position"])
            self._journal.load(journal)
            self.given = StreamDigest(*run["stream"]) if "stream" in run else None
        if self._left_out:  # What was trained before it was frozen cannot be made again.
            before = (run["left_out"] or {}).get("checksums", {})
            self._left_out = self._left_out | {"checksums": before}
