"""Continues a run from its newest whole checkpoint, or says why it cannot."""

import logging
import math

from oarlock.checkpoint import model_structure, settings_changes
from oarlock.checkpoint.manifest import CorruptCheckpoint
from oarlock.checkpoint.model_state import check_same_model
from oarlock.checkpoint.ownership import check_places
from oarlock.checkpoint.reader import Checkpoint, open_on_all_ranks
from oarlock.checkpoint.run_state import RunState
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.data import fingerprint
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.engine.trainer import Trainer
from oarlock.errors import InputError
from oarlock.settings import Settings
from oarlock.settings.ds_config import fit_batch_to_ranks
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)


class ResumePoint:
    """Its first part comes before the build, so that a refusal is quick."""

    def __init__(
        self, settings: Settings, mesh: Mesh, folder: RunFolder, store: CheckpointStore, anew: bool
    ) -> None:
        self._settings = settings
        self._mesh = mesh
        self._folder = folder
        self._store = store
        self.damaged: dict[int, str] = {}
        self._untried = mesh.run_on_main(lambda: self._saved_steps(anew))
        self.checkpoint = self._open_next()
        if self.checkpoint is not None:
            self._changes = self._checked_changes(self.checkpoint)

    def _saved_steps(self, anew: bool) -> list[int]:
        """Accounts for those that should be there, and are not."""
        steps = self._store.steps()
        progress = self._folder.read_progress()
        check_places(self._store, self._folder, self._settings)
        if anew:
            return []
        if progress.saved is not None and not steps:
            elsewhere = progress.location != self._store.location
            raise InputError(
                f"The run in {self._folder.path} saved step {progress.saved} to "
                f"{progress.location}, but {self._store.location if elsewhere else 'that'} "
                "has no checkpoint now. Put them back, or add --overwrite to start anew."
            )
        if steps and (progress.saved or 0) > steps[-1]:
            log.warning("The checkpoint of step %d was saved, but is gone.", progress.saved)
        if self._folder.contains_run() and not steps:
            self._check_never_saved(self._folder)
        return steps

    def _check_never_saved(self, folder: RunFolder) -> None:
        if not folder.has_progress() and folder.metrics.is_file() and folder.metrics.stat().st_size:
            raise InputError(
                f"The run in {folder.path} has records, but no checkpoint in "
                f"{self._store.location}. Put them back, or add --overwrite to start anew."
            )
        log.warning(
            "The run in %s stopped before its first checkpoint. It starts again.", folder.path
        )

    def _open_next(self) -> Checkpoint | None:
        while self._untried:
            step = self._untried.pop()
            try:
                return open_on_all_ranks(self._store, step, self._mesh)
            except CorruptCheckpoint as error:
                self._note_damage(step, error)
        if self.damaged:
            lines = "".join(f"\n  {problem}" for problem in self.damaged.values())
            raise InputError(
                f"The run in {self._folder.path} has no usable checkpoint.{lines}\n"
                "Restore one from a copy, or add --overwrite to start anew."
            )
        return None

    def _note_damage(self, step: int, error: CorruptCheckpoint) -> None:
        self.damaged[step] = str(error)
        if self._untried:
            log.warning("%s Falling back to step %d.", error, self._untried[-1])

    def _checked_changes(self, checkpoint: Checkpoint) -> list[settings_changes.SettingChange]:
        saved = checkpoint.metadata["settings"]
        fit_batch_to_ranks(self._settings, self._mesh.layout.data_ranks, saved["batch"]["size"])
        found = settings_changes.changes_since(checkpoint.metadata, self._settings)
        is_known = bool(checkpoint.metadata["data_fingerprint"].keys() & {"own", "exact"})
        accepted = self._settings.resume.accept
        bad = [
            c
            for c in found
            if settings_changes.corrupts(c, is_known)
            and not settings_changes.is_accepted(c.key, accepted)
        ]
        if bad:
            raise settings_changes.resume_error(
                self._folder.path, list(map(str, bad)), [*accepted, *(c.key for c in bad)]
            )
        return found

    @property
    def has_all_weights(self) -> bool:
        """Whether nothing is needed from `init_from` or from `reset_parameters`."""
        is_partial = self._settings.checkpoint.only_trainable
        return (
            self.checkpoint is not None
            and not self.checkpoint.metadata["left_out"]
            and not is_partial
        )

    def restore(self, trainer: Trainer, state: RunState) -> None:
        while self.checkpoint is not None:
            try:
                self._check_fit(self.checkpoint, trainer, state)
                state.restore(self.checkpoint)
                return
            except CorruptCheckpoint as error:
                self._note_damage(self.checkpoint.step, error)
            self.checkpoint = self._open_next()
            if self.checkpoint is not None:
                self._changes = self._checked_changes(self.checkpoint)

    def _check_fit(self, checkpoint: Checkpoint, trainer: Trainer, state: RunState) -> None:
        accepted = self._settings.resume.accept
        others = trainer.companions.changed_since(checkpoint)
        with self._mesh.sync_errors(), checkpoint:
            for key in (f"companions.{name}" for name in others):
                if not settings_changes.is_accepted(key, accepted):
                    problems = [f"{key} does not have the weights that it had."]
                    raise settings_changes.resume_error(
                        self._folder.path, problems, [*accepted, key]
                    )
            problem = fingerprint.describe_difference(
                checkpoint.metadata["data_fingerprint"], state.fingerprint
            )
            if problem and not settings_changes.is_accepted("data.train", accepted):
                shown = [
                    str(c) for c in self._changes if c.key.startswith(("data.train", "data.path"))
                ]
                problems = [f"The training data is not the same: {problem}.", *shown]
                raise settings_changes.resume_error(
                    self._folder.path, problems, [*accepted, "data"]
                )
            check_same_model(trainer.model.module, checkpoint, self._settings)
            if problems := trainer.model.state.find_mismatches(checkpoint):
                raise settings_changes.resume_error(self._folder.path, problems[:8], [])
            before = checkpoint.metadata.get("structure", trainer.model.state.structure)
            problems = model_structure.differences(before, trainer.model.state.structure)
            # An accepted argument may change any module.
            is_accepted = any(key.startswith("model.") for key in accepted)
            if problems and not is_accepted and not settings_changes.is_accepted("model", accepted):
                raise settings_changes.resume_error(
                    self._folder.path, problems[:8], [*accepted, "model"]
                )

    def refuse_another_stream(self) -> None:
        accepted = self._settings.resume.accept
        if not settings_changes.is_accepted("data.train", accepted):
            problem = "The training data is not the same: the stream gives other samples now."
            raise settings_changes.resume_error(self._folder.path, [problem], [*accepted, "data"])

    def refuse_idle_changes(self) -> None:
        """A finished run would return its old records, as if these settings had made them."""
        accepted = self._settings.resume.accept
        idle = [c for c in self._changes if settings_changes.shapes_the_result(c)]
        if idle := [c for c in idle if not settings_changes.is_accepted(c.key, accepted)]:
            lines = "".join(f"\n  {change}" for change in idle)
            raise InputError(
                f"The run in {self._folder.path} is already finished, with other settings:{lines}\n"
                "For a new run, give another --out, or add --overwrite. To train on with these, "
                "raise steps."
            )

    def report(self, trainer: Trainer) -> None:
        if self.checkpoint is None:
            return
        run = self.checkpoint.metadata
        step = self.checkpoint.step
        saved_on = Layout(**run["layout"])
        other = "" if saved_on == trainer.mesh.layout else f", saved on {saved_on}"
        log.info("Resuming from step %d%s", step, other)
        for change in self._changes:
            log.info("Changed %s", change)
        for name, rate in trainer.optimizer.learning_rates_at(step).items():
            before = run["rates"].get(name, rate)
            if not math.isclose(before, rate, rel_tol=1e-9):
                log.warning(
                    "%s jumps: at step %d it was %.4g, and these settings give it %.4g.",
                    *(name, step, before, rate),
                )
