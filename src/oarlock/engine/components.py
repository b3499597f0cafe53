"""Builds the parts that the training loop drives, and restores them from a checkpoint."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oarlock.checkpoint.manager import CheckpointManager
from oarlock.checkpoint.ownership import LaunchAttempt
from oarlock.checkpoint.resume import ResumePoint
from oarlock.checkpoint.run_state import RunState
from oarlock.checkpoint.storage import open_store
from oarlock.checkpoint.user_state import UserState
from oarlock.cpu.fp32_products import faster_fp32_products
from oarlock.distributed.devices import upcast_dtypes
from oarlock.distributed.mesh import Mesh
from oarlock.engine import consistency
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.guard import Guard
from oarlock.engine.metrics_logger import MetricsLogger
from oarlock.engine.stopping import StopListener
from oarlock.engine.trainer import Trainer
from oarlock.settings import Settings
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.run_logger import RunLogger, create_run_logger
from oarlock.watchdog.watchdog import Watchdog


@dataclass(frozen=True)
class Components:
    """The parts of a run on one rank.

    Attributes:
        settings: The run's settings.
        folder: The run folder.
        mesh: The parallel layout, this rank's coordinates in it, and the process groups.
        trainer: The model, the data, the task and the optimizer, and one step with them.
        guard: Reviews each update, and rolls back or ends a run that diverges.
        metrics_logger: Computes the training and validation records.
        run_logger: Writes records, events and messages to the folder, the terminal and trackers.
        checkpoints: Saves and restores the state of the trainer, the guard and the metrics logger.
        watchdog: Notices hangs and slow ranks.
        stop_listener: Turns signals and `timeout.run` into a request to stop.
        attempt: Says whether a launcher has restarted this run.
        cleanup: Releases everything when the run ends, however it ends.
        is_trial: Whether this is a trial of `oarlock check`, which logs nothing, leaves signals and
            the garbage collector alone, and does not save when its loop is left.
    """

    settings: Settings
    folder: RunFolder
    mesh: Mesh
    trainer: Trainer
    guard: Guard
    metrics_logger: MetricsLogger
    run_logger: RunLogger
    checkpoints: CheckpointManager
    watchdog: Watchdog
    stop_listener: StopListener
    attempt: LaunchAttempt
    cleanup: contextlib.ExitStack
    is_trial: bool

    def take_over_folder(self) -> None:
        """Begins to write in the run folder. All ranks call this together.

        It is called only after the checks at the start, so a run that they refuse does not delete
        or overwrite what an earlier run left in the folder.
        """
        mesh = self.mesh
        trainer = self.trainer
        with mesh.sync_errors():
            if mesh.is_main:
                self.checkpoints.take_over_folder(trainer.data.facts, trainer.tokenizer_to_save())
                self.attempt.record()
                self.guard.write_repeat_file(self.folder)
                if limits := trainer.memory_fit.state_dict():
                    self.folder.update_progress(pass_limits=limits)
            trainer.memory_fit.folder = self.folder
            self.run_logger.begin_run(trainer.finished_steps, trainer.steps)
        self.run_logger.log_event(
            "start",
            trainer.finished_steps,
            layout=str(mesh.layout),
            ranks=mesh.size,
            hosts=len(set(self.watchdog.hosts)),
            restart=self.attempt.is_restart,
        )


def build(
    settings: Settings,
    folder: RunFolder,
    cleanup: contextlib.ExitStack,
    overwrite: bool = False,
    user_objects: Mapping[str, Any] | None = None,
    is_trial: bool = False,
) -> Components:
    """Builds a run on this rank, at the state of its newest checkpoint. All ranks call this.

    Args:
        settings: The run's settings.
        folder: The run folder.
        cleanup: A stack that the caller closes when the run ends.
        overwrite: Whether to replace the run in the folder, rather than resume it.
        user_objects: The objects of `oarlock.train(state=...)`.
        is_trial: Whether this is a trial of `oarlock check`.
    """
    # Join the other ranks, and make the quick checks before anything slow is built.
    stop_listener = StopListener(settings.timeout.run)
    mesh = Mesh(settings)
    watchdog = cleanup.enter_context(Watchdog(settings, mesh, folder))
    consistency.check_same_settings(settings, mesh)
    cleanup.enter_context(mesh.configure_process())
    attempt = LaunchAttempt(folder, mesh)
    if is_trial:
        run_logger = RunLogger()
    else:
        run_logger = create_run_logger(folder, settings, mesh.rank, mesh.size)
    with mesh.sync_errors():
        if mesh.is_main:
            cleanup.enter_context(folder.lock(attempt.is_restart))
        cleanup.enter_context(run_logger.capture_logs())
        check_settings(settings, mesh.size)
        run_logger.prepare()
        store = open_store(settings.checkpoint.path or folder.checkpoints)
    consistency.check_same_code(mesh)
    resume = ResumePoint(settings, mesh, folder, store, overwrite and not attempt.is_restart)

    # Build the trainer, and the objects that watch its steps.
    trainer = Trainer(settings, mesh, resume.has_all_weights, watchdog.heartbeat, resume.checkpoint)
    cleanup.callback(trainer.close)
    resolved = trainer.resolved_settings
    is_widened = bool(upcast_dtypes(resolved, mesh.device))
    if mesh.device.type == "cpu" and resolved.precision == "fp32" and not is_widened:
        cleanup.enter_context(faster_fp32_products(trainer.model.module))
    trainer.create_optimizer(is_new_run=resume.checkpoint is None)
    trainer.stop_requested = stop_listener.stop_requested
    metrics_logger = MetricsLogger(trainer, run_logger)
    cleanup.callback(metrics_logger.close)
    guard = Guard(trainer, run_logger)

    # Restore them from the checkpoint, if there is one.
    loader = trainer.data.train_loader
    with mesh.sync_errors():
        changer = trainer.gradient_changer and trainer.gradient_changer.function
        user_state = UserState.of_run(
            trainer.task.user_task, changer, loader, user_objects or {}, trainer.data
        )
    data_fingerprint = consistency.check_same_data(loader, mesh)
    state = RunState(trainer, guard, metrics_logger, user_state, data_fingerprint)
    checkpoints = CheckpointManager(state, folder, store, resume)
    if trainer.memory_fit.is_on and (attempt.is_restart or not overwrite):
        limits = mesh.run_on_main(lambda: folder.read_progress().pass_limits)
        trainer.memory_fit.load_state_dict(limits)
    checkpoint = checkpoints.restore()
    if checkpoint is not None:  # The folder is this run's already.
        trainer.memory_fit.folder = folder

    # These run in reverse order. So an error is logged, and the other ranks hear of it, before
    # this rank waits for a save that is still being written.
    cleanup.push(checkpoints.wait_on_exit)
    cleanup.push(watchdog)
    cleanup.push(run_logger.log_error_on_exit)
    if checkpoint is not None:
        metrics_logger.reload_latest_records(folder, checkpoint)
    return Components(
        settings=settings,
        folder=folder,
        mesh=mesh,
        trainer=trainer,
        guard=guard,
        metrics_logger=metrics_logger,
        run_logger=run_logger,
        checkpoints=checkpoints,
        watchdog=watchdog,
        stop_listener=stop_listener,
        attempt=attempt,
        cleanup=cleanup,
        is_trial=is_trial,
    )
