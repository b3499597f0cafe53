"""Collects the state of every part of a run into a snapshot, and restores it from a checkpoint.

Every stateful part has `state_dict` and `load_state_dict`. This module is the one list of those
parts, and it knows the key under which each is stored. The parts that belong to the engine are
described by protocols here, because the engine imports this package and not the other way round.
"""

import functools
import logging
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, Protocol

from oarlock import secrets
from oarlock.checkpoint import optimizer_state, settings_changes
from oarlock.checkpoint.metadata import (
    GuardMetadata,
    LeftOutWeights,
    RetentionMetadata,
    RunMetadata,
    SettingsMetadata,
    TableMetadata,
    TrainerMetadata,
)
from oarlock.checkpoint.model_state import ModelState, check_left_out_weights
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.user_state import UserState
from oarlock.checkpoint.weights.sources import EMA_PREFIX
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.errors import join_names
from oarlock.metrics.accumulators import MetricTotals
from oarlock.optim.ema import ExponentialMovingAverage
from oarlock.optim.loss_scaling import FixedLossScaler
from oarlock.optim.optimizer import Optimizer
from oarlock.optim.skip_step import SkipStepPolicy
from oarlock.optim.validation_history import ValidationHistory
from oarlock.settings import Settings, to_stored_data

log = logging.getLogger(__name__)


class StatefulTaskParameters(Protocol):
    """What a checkpoint needs from `engine.building.task_parameters.TaskParameters`."""

    def add_to_snapshot(self, snapshot: Snapshot) -> None: ...

    def restore(self, checkpoint: Checkpoint) -> None: ...

    def put_back(self) -> None: ...


class StatefulTrainer(Protocol):
    """What a checkpoint needs from `engine.trainer.Trainer`, where each member is explained."""

    settings: Settings
    mesh: Mesh
    model_state: ModelState
    validation_history: ValidationHistory
    ema: ExponentialMovingAverage | None
    totals: MetricTotals
    runs_task: bool

    @property
    def optimizers(self) -> dict[str, Optimizer]: ...

    @property
    def task_parameters(self) -> StatefulTaskParameters: ...

    def state_dict(self) -> TrainerMetadata: ...

    def load_state_dict(self, state: TrainerMetadata) -> None: ...

    def gather_bookmarks(self) -> dict[Any, Any]: ...

    def load_bookmarks(self, bookmarks: dict[Any, Any]) -> None: ...

    def reset_for_rollback(self) -> None: ...

    def changed_companions(self, checkpoint: Checkpoint) -> list[str]: ...


class StatefulGuard(Protocol):
    """What a checkpoint needs from `engine.guard.Guard`, where each member is explained."""

    skipped_in_a_row: int
    last_good_checkpoint: int | None
    rollback_reach: int | None

    def state_dict(self) -> GuardMetadata: ...

    def load_state_dict(self, state: GuardMetadata) -> None: ...


class StatefulLogger(Protocol):
    """What a checkpoint needs from `engine.metrics_logger.MetricsLogger`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def last_recorded_steps(self) -> dict[str, int]: ...


class RunState:
    """Everything that a run needs in order to continue exactly. All ranks use it together."""

    def __init__(
        self,
        trainer: StatefulTrainer,
        guard: StatefulGuard,
        metrics_logger: StatefulLogger,
        user_state: UserState,
        data_fingerprint: dict[str, Any],
    ) -> None:
        self.trainer = trainer
        self.guard = guard
        self.data_fingerprint = data_fingerprint
        self._metrics_logger = metrics_logger
        self._user_state = user_state
        settings = trainer.settings
        self._settings_metadata: SettingsMetadata = {
            "settings": settings_changes.as_json(to_stored_data(settings)),
            "versions": {name: version(name) for name in ("oarlock", "torch")},
        }
        if digests := settings_changes.environment_digests(settings):
            self._settings_metadata["environment"] = digests
        self._left_out: LeftOutWeights | None = None
        if settings.checkpoint.only_trainable:
            source = f"the constructor under seed {settings.seed}"
            if settings.init_from:
                source = settings.init_from.path
            self._left_out = {
                "source": secrets.with_references(source),
                "checksums": self._frozen_checksums,
            }

    @functools.cached_property
    def _frozen_checksums(self) -> dict[str, int]:
        return self.trainer.model_state.frozen_checksums(self.trainer.mesh)

    def snapshot(self, retention: RetentionMetadata, evaluation_failed: bool) -> Snapshot:
        """Returns this rank's state. It refers to the live tensors, and copies none of them."""
        trainer = self.trainer
        tables: dict[str, TableMetadata] = {}
        for update, optimizer in trainer.optimizers.items():
            tables |= optimizer_state.table_metadata(optimizer, update)
        metadata: RunMetadata = {
            **trainer.state_dict(),
            **trainer.model_state.metadata(),
            **retention,
            **self._settings_metadata,
            "data_fingerprint": self.data_fingerprint,
            "guard": self.guard.state_dict(),
            "tables": tables,
            "recorded": self._metrics_logger.last_recorded_steps(),
            "left_out": self._left_out,
            "evaluation_failed": evaluation_failed,
        }

        snapshot = Snapshot(metadata)
        left_out = self._left_out["checksums"] if self._left_out else {}
        trainer.model_state.add_to_snapshot(snapshot, left_out)
        trainer.task_parameters.add_to_snapshot(snapshot)
        for update, optimizer in trainer.optimizers.items():
            optimizer_state.add_optimizer_state(optimizer, update, snapshot)
            optimizer_state.add_table_state(optimizer, update, snapshot)
        if trainer.ema:
            for name, shard in trainer.ema.state_dict().items():
                snapshot.shared[EMA_PREFIX + name] = shard
        for key, part in self._update_controls().items():
            snapshot.add_tree(key, part.state_dict())
        snapshot.add_tree("validation_losses", trainer.validation_history.state_dict())
        if bookmarks := trainer.gather_bookmarks():
            snapshot.add_tree("bookmarks", bookmarks)
        snapshot.add_tree("totals", trainer.totals.state_dict())
        snapshot.add_tree("journal", self._metrics_logger.state_dict())
        # In a pipeline only the last stage runs the task, so only its copy has the right state.
        for key, state in self._user_state.state_dict(with_task=trainer.runs_task).items():
            snapshot.add_tree(key, state)
        return snapshot

    def _update_controls(self) -> dict[str, FixedLossScaler | SkipStepPolicy]:
        """Returns each update's loss scaler and skip policy, by their keys in a checkpoint."""
        controls: dict[str, FixedLossScaler | SkipStepPolicy] = {}
        for update, optimizer in self.trainer.optimizers.items():
            controls[optimizer_state.key_of("loss_scale", update)] = optimizer.loss_scaler
            controls[optimizer_state.key_of("gate", update)] = optimizer.skip_policy
        return controls

    def restore(self, checkpoint: Checkpoint) -> None:
        """Brings every part of the run to the checkpoint's state, whatever layout saved it.

        It works in two phases. The first does all the reading, and changes only tensors that it
        fills in place, such as the weights. The second gives the other objects their state. So if
        the checkpoint proves corrupt, which shows in the first phase, an earlier checkpoint can
        still be restored.
        """
        trainer = self.trainer
        mesh = trainer.mesh
        device = mesh.device
        metadata = checkpoint.metadata
        saved_left_out = metadata["left_out"]
        if saved_left_out:
            check_left_out_weights(checkpoint, self._frozen_checksums)
        saved_layout = Layout(**metadata["layout"])
        # Values that were saved separately for each rank are given back to the same ranks only if
        # the layout is unchanged. Otherwise `rank` is None, and all ranks read the first saved
        # rank's values.
        rank = mesh.rank if saved_layout == mesh.layout else None

        with mesh.sync_errors(), checkpoint:
            trainer.model_state.restore(checkpoint, rank, device)
            trainer.task_parameters.restore(checkpoint)
            if trainer.ema:
                _restore_ema(trainer.ema, checkpoint)
            optimizer_states = {}
            for update, optimizer in trainer.optimizers.items():
                optimizer_state.restore_table_state(optimizer, update, checkpoint)
                state = optimizer_state.read_optimizer_state(optimizer, update, checkpoint)
                optimizer_states[update] = state
            user_states = self._user_state.read(checkpoint, rank, device)
            controls = [
                (part, checkpoint.read_optional_tree(key, rank, device))
                for key, part in self._update_controls().items()
            ]
            bookmarks = checkpoint.read_optional_tree("bookmarks", None, device)
            validation_history = checkpoint.read_tree("validation_losses", rank, device)
            logger_state = checkpoint.read_tree("journal", rank, device)
            # Metric totals are summed over the ranks in the end, so it does not matter which rank
            # loads which. With 4 saved ranks and 2 now, rank 0 loads the totals of ranks 0 and 2.
            carried_ranks = range(mesh.rank, saved_layout.ranks, mesh.size)
            totals = [checkpoint.read_tree("totals", other, device) for other in carried_ranks]

        with mesh.sync_errors():
            for update, optimizer in trainer.optimizers.items():
                optimizer.load_state_dict(optimizer_states[update])
            self._user_state.load_state_dict(user_states)
            trainer.task_parameters.put_back()
            for rank_totals in totals:
                trainer.totals.merge_state_dict(rank_totals, device)
            for part, part_state in controls:
                part.load_state_dict(part_state)
            self.guard.load_state_dict(metadata["guard"])
            trainer.validation_history.load_state_dict(validation_history)
            trainer.load_bookmarks(bookmarks)
            trainer.load_state_dict(metadata)
            self._metrics_logger.load_state_dict(logger_state)

        if self._left_out:
            # Later checkpoints leave out only the weights that this one left out. A weight that was
            # trained earlier and is frozen now cannot be made again from `init_from` or the seed,
            # so it has to be saved.
            checksums = saved_left_out["checksums"] if saved_left_out else {}
            self._left_out = {"source": self._left_out["source"], "checksums": checksums}


def _restore_ema(ema: ExponentialMovingAverage, checkpoint: Checkpoint) -> None:
    """Reads the EMA in place. If a weight has no saved average, that starts from the weight."""
    shards = ema.state_dict()
    missing = [name for name in shards if EMA_PREFIX + name not in checkpoint.tensors]
    saved = {name: shard for name, shard in shards.items() if name not in missing}
    for name, shard in saved.items():
        checkpoint.read_into(EMA_PREFIX + name, shard)
    ema.load_state_dict(saved)
    if missing:
        log.info("The average of %s starts from step %d.", join_names(missing, 3), checkpoint.step)
