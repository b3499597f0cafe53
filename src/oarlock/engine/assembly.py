"""Builds the parts of a run on this rank, and brings them to a checkpoint's state."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.storage import open_store
from oarlock.engine.building import library
from oarlock.engine.building.checks import check_settings
from oarlock.engine.keeping import agreement
from oarlock.engine.keeping.attempts import Attempt
from oarlock.engine.keeping.journal import Journal
from oarlock.engine.keeping.keeper import Keeper
from oarlock.engine.keeping.resume import Resume
from oarlock.engine.keeping.rollback import restore_before, write_repeat
from oarlock.engine.keeping.run_state import RunState
from oarlock.engine.keeping.takeover import take_over
from oarlock.engine.oversight import Oversight
from oarlock.engine.stopping import Stopper
from oarlock.engine.stored.kept_facts import keep_facts
from oarlock.engine.training.guard import Guard
from oarlock.engine.training.trainer import Trainer
from oarlock.mesh import Mesh
from oarlock.settings import Settings
from oarlock.tracking.folder import RunFolder
from oarlock.tracking.recorder import Recorder, recorder_for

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
        self.settings, self.folder, self.cleanup = settings, folder, cleanup
        self.is_quiet, self.stopper = is_quiet, Stopper(settings.timeout.run)
        self.mesh = mesh = Mesh(settings)
        self.oversight = cleanup.enter_context(Oversight(settings, mesh, folder))
        agreement.confirm_settings(settings, mesh)
        cleanup.enter_context(mesh.tuned())
        self._attempt = Attempt(folder, mesh)
        self.recorder = (
            Recorder() if is_quiet else recorder_for(folder, settings, mesh.rank, mesh.size)
        )
        with mesh.together():
            if mesh.is_main:
                cleanup.enter_context(folder.claimed(self._attempt.is_restart))
            cleanup.enter_context(self.recorder.listening())
            check_settings(settings, mesh.size)
            self.recorder.prepare()
            self._store = open_store(settings.checkpoint.path or folder.checkpoints)
        agreement.confirm_code(mesh)
        self._anew = overwrite and not self._attempt.is_restart
        self.resume = Resume(settings, mesh, folder, self._store, self._anew)
        self._build(objects, cleanup)
        cleanup.push(self._finish_last_write)
        cleanup.push(self.oversight)  # Again, so that the others hear of an error at once.
        cleanup.push(self.recorder.note_ending)
        if self.resume.checkpoint is not None:
            self.keeper.continue_from(self.resume.checkpoint.run, self.resume.damaged)
            self._recall_records(self.resume.checkpoint)

    def _build(self, objects: Mapping[str, Any], cleanup: contextlib.ExitStack) -> None:
        settings, mesh, resume, pulse = self.settings, self.mesh, self.resume, self.oversight.pulse
        trainer = Trainer(settings, mesh, resume.has_all_weights, pulse, resume.checkpoint)
        self.trainer = trainer
        cleanup.callback(trainer.close)
        trainer.create_optimizer(is_new_run=resume.checkpoint is None)
        self.journal = Journal(trainer, self.recorder, pulse)
        cleanup.callback(self.journal.close)
        self.guard = Guard(trainer, self.recorder)
        self.state = RunState(trainer, self.journal, self.guard, objects)
        resume.restore(trainer, self.state)
        self.keeper = Keeper(settings.checkpoint, mesh, self.folder, self._store, self.state)
        self._recorded_decisions: int | None = None

    def _finish_last_write(self, kind: type[BaseException] | None, *_: object) -> None:
        self.keeper.saver.wait(1 if kind is KeyboardInterrupt else _SECONDS_FOR_A_LAST_WRITE)

    def _recall_records(self, checkpoint: Checkpoint) -> None:
        """Its own step may have been evaluated since, by a resume."""
        mesh, steps = self.mesh, {*checkpoint.run["recorded"].values(), checkpoint.step}
        self.journal.latest.clear()
        self.journal.latest |= mesh.from_main(self.folder.records_at(steps) if mesh.is_main else {})
        for split, step in checkpoint.run["recorded"].items():
            if (
                self.folder.metrics.exists()
                and self.journal.latest.get(split, {}).get("step", -1) < step
            ):
                log.warning(
                    "%s has lost the %s record of step %d.", self.folder.metrics, split, step
                )

    def take_over_folder(self) -> None:
        checkpoint, mesh, trainer = self.resume.checkpoint, self.mesh, self.trainer
        with mesh.together():
            if mesh.is_main:
                resumed_at = checkpoint.step if checkpoint else None
                ranks = mesh.layout.data_ranks
                take_over(self.folder, self._store, self.settings, resumed_at, ranks, self._anew)
                keep_facts(self.folder, self.settings, trainer.data.facts, self._tokenizer())
                self._attempt.note()
            self.record_decisions()
            self.recorder.begin(trainer.finished_steps, trainer.steps)
        hosts, restart = len(set(self.oversight.hosts)), self._attempt.is_restart
        layout = {"layout": str(mesh.layout), "ranks": mesh.size, "hosts": hosts}
        self.recorder.event("start", trainer.finished_steps, **layout, restart=restart)

    def _tokenizer(self) -> Any:
        trainer = self.trainer
        if hasattr(trainer.task.object, "write_files"):
            return None
        source = trainer.data.train.source
        holders = trainer.task.object, source.collate, source.dataset
        return library.tokenizer_for(trainer.model.module, holders)

    def record_decisions(self) -> None:
        """The guard's, if it has made new ones."""
        if self.mesh.is_main and len(self.guard.decided) != self._recorded_decisions:
            self._recorded_decisions = len(self.guard.decided)
            write_repeat(self.folder, self.settings, self.guard.decided)

    def roll_back(self, steps: range) -> None:
        """To before these steps, which will be passed over."""
        self.keeper.saver.wait()
        checkpoint = restore_before(steps.start, self.trainer, self.state, self._store)
        self.keeper.continue_from(checkpoint.run, ())
        self.mesh.on_main(lambda: self.keeper.remove_after(checkpoint.step))
        self.recorder.rewind(checkpoint.step)
        self.recorder.event("rollback", steps[-1], to=checkpoint.step, passed_over=list(steps))
        log.warning(
            "Going back to step %d, and passing over steps %d to %d.",
            *(checkpoint.step, steps[0], steps[-1]),
        )
        self._recall_records(checkpoint)
