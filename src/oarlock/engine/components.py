"""Builds the parts of a run on this rank, and brings them to a checkpoint's state."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from oarlock.checkpoint.manager import CheckpointManager, restore_before, write_repeat
from oarlock.checkpoint.ownership import LaunchAttempt, take_over
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.resume import ResumePoint
from oarlock.checkpoint.run_state import RunState
from oarlock.checkpoint.saved_facts import save_facts
from oarlock.checkpoint.storage import open_store
from oarlock.distributed.mesh import Mesh
from oarlock.engine import consistency
from oarlock.engine.building import huggingface
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.guard import Guard
from oarlock.engine.metrics_logger import MetricsLogger
from oarlock.engine.stopping import StopListener
from oarlock.engine.trainer import Trainer
from oarlock.settings import Settings
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.run_logger import RunLogger, create_run_logger
from oarlock.watchdog.watchdog import Watchdog

log = logging.getLogger(__name__)

_SECONDS_FOR_A_LAST_WRITE = 300


class Assembly:
    """Nothing is written in the folder until `take_over_folder`."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        overwrite: bool,
        objects: Mapping[str, Any],
        cleanup: contextlib.ExitStack,
        is_quiet: bool = False,
    ) -> None:
        self.settings = settings
        self.folder = folder
        self.cleanup = cleanup
        self.is_quiet = is_quiet
        self.stopper = StopListener(settings.timeout.run)
        self.mesh = mesh = Mesh(settings)
        self.oversight = cleanup.enter_context(Watchdog(settings, mesh, folder))
        consistency.confirm_settings(settings, mesh)
        cleanup.enter_context(mesh.configure_process())
        self._attempt = LaunchAttempt(folder, mesh)
        self.recorder = (
            RunLogger() if is_quiet else create_run_logger(folder, settings, mesh.rank, mesh.size)
        )
        with mesh.sync_errors():
            if mesh.is_main:
                cleanup.enter_context(folder.lock(self._attempt.is_restart))
            cleanup.enter_context(self.recorder.capture_logs())
            check_settings(settings, mesh.size)
            self.recorder.prepare()
            self._store = open_store(settings.checkpoint.path or folder.checkpoints)
        consistency.confirm_code(mesh)
        self._anew = overwrite and not self._attempt.is_restart
        self.resume = ResumePoint(settings, mesh, folder, self._store, self._anew)
        self._build(objects, cleanup)
        cleanup.push(self._finish_last_write)
        cleanup.push(self.oversight)  # Again, so that the others hear of an error at once.
        cleanup.push(self.recorder.log_error_on_exit)
        if self.resume.checkpoint is not None:
            self.keeper.continue_from(self.resume.checkpoint.metadata, self.resume.damaged)
            self._recall_records(self.resume.checkpoint)

    def _build(self, objects: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        settings = self.settings
        mesh = self.mesh
        resume = self.resume
        pulse = self.oversight.heartbeat
        trainer = Trainer(settings, mesh, resume.has_all_weights, pulse, resume.checkpoint)
        self.trainer = trainer
        cleanup.callback(trainer.close)
        trainer.create_optimizer(is_new_run=resume.checkpoint is None)
        self.journal = MetricsLogger(trainer, self.recorder, pulse)
        cleanup.callback(self.journal.close)
        self.guard = Guard(trainer, self.recorder)
        self.state = RunState(trainer, self.journal, self.guard, objects)
        resume.restore(trainer, self.state)
        self.keeper = CheckpointManager(
            settings.checkpoint, mesh, self.folder, self._store, self.state
        )
        self._recorded_decisions: int | None = None

    def _finish_last_write(self, kind: type[BaseException] | None, *_: object) -> None:
        self.keeper.saver.wait(1 if kind is KeyboardInterrupt else _SECONDS_FOR_A_LAST_WRITE)

    def _recall_records(self, checkpoint: Checkpoint) -> None:
        """Its own step may have been evaluated since, by a resume."""
        mesh = self.mesh
        steps = {*checkpoint.metadata["recorded"].values(), checkpoint.step}
        self.journal.latest.clear()
        self.journal.latest |= mesh.broadcast_object(
            self.folder.read_records_at(steps) if mesh.is_main else {}
        )
        for split, step in checkpoint.metadata["recorded"].items():
            if (
                self.folder.metrics.exists()
                and self.journal.latest.get(split, {}).get("step", -1) < step
            ):
                log.warning(
                    "%s has lost the %s record of step %d.", self.folder.metrics, split, step
                )

    def take_over_folder(self) -> None:
        checkpoint = self.resume.checkpoint
        mesh = self.mesh
        trainer = self.trainer
        with mesh.sync_errors():
            if mesh.is_main:
                resumed_at = checkpoint.step if checkpoint else None
                ranks = mesh.layout.data_ranks
                take_over(self.folder, self._store, self.settings, resumed_at, ranks, self._anew)
                save_facts(self.folder, self.settings, trainer.data.facts, self._tokenizer())
                self._attempt.note()
            self.record_decisions()
            self.recorder.begin_run(trainer.finished_steps, trainer.steps)
        hosts = len(set(self.oversight.hosts))
        restart = self._attempt.is_restart
        layout = {"layout": str(mesh.layout), "ranks": mesh.size, "hosts": hosts}
        self.recorder.log_event("start", trainer.finished_steps, **layout, restart=restart)

    def _tokenizer(self) -> Any:
        trainer = self.trainer
        if hasattr(trainer.task.user_task, "write_files"):
            return None
        source = trainer.data.train_loader.source
        holders = trainer.task.user_task, source.collate, source.dataset
        return huggingface.find_tokenizer(trainer.model.module, holders)

    def record_decisions(self) -> None:
        """The guard's, if it has made new ones."""
        if self.mesh.is_main and len(self.guard.decided) != self._recorded_decisions:
            self._recorded_decisions = len(self.guard.decided)
            write_repeat(self.folder, self.settings, self.guard.decided)

    def roll_back(self, steps: range) -> None:
        """To before these steps, which will be passed over."""
        self.keeper.saver.wait()
        checkpoint = restore_before(steps.start, self.trainer, self.state, self._store)
        self.keeper.continue_from(checkpoint.metadata, ())
        self.mesh.run_on_main(lambda: self.keeper.remove_after(checkpoint.step))
        self.recorder.rewind(checkpoint.step)
        self.recorder.log_event("rollback", steps[-1], to=checkpoint.step, passed_over=list(steps))
        log.warning(
            "Going back to step %d, and passing over steps %d to %d.",
            *(checkpoint.step, steps[0], steps[-1]),
        )
        self._recall_records(checkpoint)
