"""Continues a run from its newest whole checkpoint, or says why it cannot."""

import logging
import math

from oarlock.checkpoint.manifest import Damaged
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.storage import Store
from oarlock.data import fingerprint
from oarlock.engine.keeping.run_state import RunState, settings_as_json
from oarlock.engine.stored import changes
from oarlock.engine.stored.model_state import check_same_model
from oarlock.engine.training.trainer import Trainer
from oarlock.errors import InputError, OarlockError
from oarlock.mesh import Mesh
from oarlock.settings import Settings
from oarlock.settings.ds_config import fit_batch
from oarlock.tracking.folder import RunFolder

log = logging.getLogger(__name__)


class Resume:
    """Its first part comes before the build, so that a refusal is quick."""

    def __init__(
        self, settings: Settings, mesh: Mesh, folder: RunFolder, store: Store, anew: bool
    ) -> None:
        self._settings, self._mesh, self._folder, self._store = settings, mesh, folder, store
        self.damaged: dict[int, str] = {}
        self._untried = [] if anew else mesh.on_main(self._saved_steps)
        self.checkpoint = self._open_next()
        if self.checkpoint is not None:
            self._changes = self._checked_changes(self.checkpoint)

    def _saved_steps(self) -> list[int]:
        """Accounts for those that should be there, and are not."""
        steps, progress = self._store.steps(), self._folder.progress()
        if progress.saved is not None and not steps:
            elsewhere = progress.location != self._store.location
            raise InputError(
                f"The run in {self._folder.path} saved step {progress.saved} to "
                f"{progress.location}, but {self._store.location if elsewhere else 'that'} "
                "has no checkpoint now. Put them back, or add --overwrite to start anew."
            )
        if steps and (progress.saved or 0) > steps[-1]:
            log.warning("The checkpoint of step %d was saved, but is gone.", progress.saved)
        if self._folder.holds_a_run() and not steps:
            log.warning(
                "The run in %s stopped before its first checkpoint. It starts again.",
                self._folder.path,
            )
        return steps

    def _open_next(self) -> Checkpoint | None:
        while self._untried:
            step = self._untried.pop()
            try:
                with self._mesh.together():
                    checkpoint = Checkpoint(self._store, step)
                return checkpoint
            except Damaged as error:
                self._note_damage(step, error)
        if self.damaged:
            lines = "".join(f"\n  {problem}" for problem in self.damaged.values())
            raise OarlockError(
                f"The run in {self._folder.path} has no usable checkpoint.{lines}\n"
                "Restore one from a copy, or add --overwrite to start anew."
            )
        return None

    def _note_damage(self, step: int, error: Damaged) -> None:
        self.damaged[step] = str(error)
        if self._untried:
            log.warning("%s Falling back to step %d.", error, self._untried[-1])

    def _checked_changes(self, checkpoint: Checkpoint) -> list[changes.Change]:
        saved = checkpoint.run["settings"]
        fit_batch(self._settings, self._mesh.layout.data_ranks, saved["batch"]["size"])
        found = changes.changes(saved, settings_as_json(self._settings))
        is_known = bool(checkpoint.run["data"].keys() & {"own", "exact"})
        accepted = self._settings.resume.accept
        origin, place = checkpoint.run["folder"], self._store.location
        is_ours = origin == str(self._folder.path) or self._folder.saves_to(place)
        is_ours = self._mesh.from_main(is_ours or place == str(self._folder.checkpoints))
        if not is_ours and not changes.is_accepted("checkpoint.path", accepted):
            raise InputError(
                f"{place} has the checkpoints of the run in {origin}. Give this run a "
                "checkpoint.path of its own, or take that run over with "
                "resume.accept=checkpoint.path."
            )
        bad = [
            c
            for c in found
            if changes.corrupts(c, is_known) and not changes.is_accepted(c.key, accepted)
        ]
        if bad:
            raise changes.refusal(
                self._folder.path, list(map(str, bad)), [*accepted, *(c.key for c in bad)]
            )
        return found

    @property
    def has_all_weights(self) -> bool:
        """Whether nothing is needed from `init_from` or from `reset_parameters`."""
        is_partial = self._settings.checkpoint.only_trainable
        return (
            self.checkpoint is not None and not self.checkpoint.run["left_out"] and not is_partial
        )

    def restore(self, trainer: Trainer, state: RunState) -> None:
        while self.checkpoint is not None:
            self._check_fit(self.checkpoint, trainer, state)
            try:
                state.restore(self.checkpoint)
                return
            except Damaged as error:
                self._note_damage(self.checkpoint.step, error)
            self.checkpoint = self._open_next()
            if self.checkpoint is not None:
                self._changes = self._checked_changes(self.checkpoint)

    def _check_fit(self, checkpoint: Checkpoint, trainer: Trainer, state: RunState) -> None:
        accepted, others = (
            self._settings.resume.accept,
            trainer.companions.changed_since(checkpoint),
        )
        with self._mesh.together():
            for key in (f"companions.{name}" for name in others):
                if not changes.is_accepted(key, accepted):
                    problems = [f"{key} does not have the weights that it had."]
                    raise changes.refusal(self._folder.path, problems, [*accepted, key])
            problem = fingerprint.difference(checkpoint.run["data"], state.fingerprint)
            if problem and not changes.is_accepted("data.train", accepted):
                shown = [
                    str(c) for c in self._changes if c.key.startswith(("data.train", "data.path"))
                ]
                problems = [f"The training data is not the same: {problem}.", *shown]
                raise changes.refusal(self._folder.path, problems, [*accepted, "data"])
            check_same_model(trainer.model.module, checkpoint, self._settings)
            if problems := trainer.model.state.problems(checkpoint):
                raise changes.refusal(self._folder.path, problems[:8], [])

    def report(self, trainer: Trainer) -> None:
        if self.checkpoint is None:
            return
        run, step = self.checkpoint.run, self.checkpoint.step
        layout = "" if run["layout"] == str(trainer.mesh.layout) else f", saved on {run['layout']}"
        log.info("Resuming from step %d%s", step, layout)
        for change in self._changes:
            log.info("Changed %s", change)
        for name, rate in trainer.optimizer.rates_at(step).items():
            before = run["rates"].get(name, rate)
            if not math.isclose(before, rate, rel_tol=1e-9):
                log.warning(
                    "%s jumps: at step %d it was %.4g, and these settings give it %.4g.",
                    *(name, step, before, rate),
                )
