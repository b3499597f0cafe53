"""Finds the checkpoint that a run continues from, and refuses changes that would corrupt it."""

import logging
import math
from collections.abc import Callable

from oarlock.checkpoint import model_structure, settings_changes
from oarlock.checkpoint.manifest import CorruptCheckpoint
from oarlock.checkpoint.model_state import ModelState, check_same_model
from oarlock.checkpoint.ownership import check_locations
from oarlock.checkpoint.reader import Checkpoint, open_on_all_ranks
from oarlock.checkpoint.run_state import RunState
from oarlock.checkpoint.settings_changes import SettingChange
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.data import fingerprint
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.settings import Settings
from oarlock.settings.ds_config import fit_batch_to_ranks
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)

_MAX_PROBLEMS_SHOWN = 8


class ResumePoint:
    """The newest intact checkpoint of a run, and the checks that the run may continue from it.

    The constructor opens the checkpoint and compares the settings. That happens before the model is
    built, so that a refusal is quick. `restore` compares the model and the data, and loads them.

    Attributes:
        checkpoint: The checkpoint to continue from, or None if the run starts from the beginning.
        corrupt: The steps of newer checkpoints that proved corrupt, each with its error message.
        overwrite: Whether the run replaces whatever run is in the folder.
    """

    def __init__(
        self,
        settings: Settings,
        mesh: Mesh,
        folder: RunFolder,
        store: CheckpointStore,
        overwrite: bool,
    ) -> None:
        self.overwrite = overwrite
        self.checkpoint: Checkpoint | None = None
        self.corrupt: dict[int, str] = {}
        self._settings = settings
        self._mesh = mesh
        self._folder = folder
        self._store = store
        self._changes: list[SettingChange] = []
        self._untried_steps = mesh.run_on_main(self._list_saved_steps)
        self._open_newest_untried()

    def _list_saved_steps(self) -> list[int]:
        """Returns the steps to try, and reports checkpoints that should exist but do not."""
        folder = self._folder
        store = self._store
        steps = store.steps()
        progress = folder.read_progress()
        check_locations(store, folder, self._settings)
        if self.overwrite:
            return []
        if steps:
            if (progress.saved or 0) > steps[-1]:
                log.warning("The checkpoint of step %d was saved, but is gone.", progress.saved)
        elif progress.saved is not None:
            searched = "that" if progress.location == store.location else store.location
            raise InputError(
                f"The run in {folder.path} saved step {progress.saved} to {progress.location}, but "
                f"{searched} has no checkpoint now. Put them back, or add --overwrite to start "
                "anew."
            )
        elif folder.contains_run():
            has_records = folder.metrics.is_file() and folder.metrics.stat().st_size > 0
            if has_records and not folder.has_progress():
                raise InputError(
                    f"The run in {folder.path} has records, but no checkpoint in "
                    f"{store.location}. Put them back, or add --overwrite to start anew."
                )
            log.warning(
                "The run in %s stopped before its first checkpoint. It starts again.", folder.path
            )
        return steps

    def _open_newest_untried(self) -> None:
        """Sets `checkpoint` to the newest one that opens, and compares the settings with it."""
        while self._untried_steps:
            step = self._untried_steps.pop()
            try:
                self.checkpoint = open_on_all_ranks(self._store, step, self._mesh)
            except CorruptCheckpoint as error:
                self._note_corrupt(step, error)
            else:
                self._check_settings(self.checkpoint)
                return
        if self.corrupt:
            lines = "".join(f"\n  {problem}" for problem in self.corrupt.values())
            raise InputError(
                f"The run in {self._folder.path} has no usable checkpoint.{lines}\n"
                "Restore one from a copy, or add --overwrite to start anew."
            )

    def _note_corrupt(self, step: int, error: CorruptCheckpoint) -> None:
        self.corrupt[step] = str(error)
        if self._untried_steps:
            log.warning("%s Falling back to step %d.", error, self._untried_steps[-1])

    def _is_accepted(self, key: str) -> bool:
        """Returns whether `resume.accept` allows a change of this setting."""
        return settings_changes.is_accepted(key, self._settings.resume.accept)

    def _refusal(self, problems: list[str], keys_to_accept: list[str]) -> InputError:
        """Returns an error that lists the problems, and says what to add to `resume.accept`.

        With no `keys_to_accept`, the error offers no way to override it.
        """
        accept = [*self._settings.resume.accept, *keys_to_accept] if keys_to_accept else []
        return settings_changes.resume_error(self._folder.path, problems, accept)

    def _check_settings(self, checkpoint: Checkpoint) -> None:
        """Notes which settings have changed, and refuses those that would corrupt the run."""
        metadata = checkpoint.metadata
        saved_batch_size = metadata["settings"]["batch"]["size"]
        fit_batch_to_ranks(self._settings, self._mesh.layout.data_ranks, saved_batch_size)
        self._changes = settings_changes.changes_since(metadata, self._settings)
        is_fingerprinted = bool(metadata["data_fingerprint"].keys() & {"own", "exact"})
        refused = [
            change
            for change in self._changes
            if settings_changes.would_corrupt_run(change, is_fingerprinted)
            and not self._is_accepted(change.key)
        ]
        if refused:
            raise self._refusal(list(map(str, refused)), [change.key for change in refused])

    @property
    def has_all_weights(self) -> bool:
        """Whether the checkpoint has every weight, so that none needs to be initialized."""
        if self.checkpoint is None or self._settings.checkpoint.only_trainable:
            return False
        return not self.checkpoint.metadata["left_out"]

    def restore(self, state: RunState) -> None:
        """Loads the checkpoint into `state`, and falls back to earlier ones if it is corrupt."""
        while self.checkpoint is not None:
            checkpoint = self.checkpoint
            try:
                changed_companions = state.trainer.changed_companions(checkpoint)
                with self._mesh.sync_errors(), checkpoint:
                    self._check_companions(changed_companions)
                    self._check_data(checkpoint, state)
                    self._check_model(checkpoint, state.trainer.model_state)
                state.restore(checkpoint)
                return
            except CorruptCheckpoint as error:
                self._note_corrupt(checkpoint.step, error)
            self._open_newest_untried()

    def _check_companions(self, changed_companions: list[str]) -> None:
        for name in changed_companions:
            key = f"companions.{name}"
            if not self._is_accepted(key):
                raise self._refusal([f"{key} does not have the weights that it had."], [key])

    def _check_data(self, checkpoint: Checkpoint, state: RunState) -> None:
        saved_fingerprint = checkpoint.metadata["data_fingerprint"]
        difference = fingerprint.describe_difference(saved_fingerprint, state.data_fingerprint)
        if difference and not self._is_accepted("data.train"):
            problems = [f"The training data is not the same: {difference}."]
            for change in self._changes:
                if change.key.startswith(("data.train", "data.path")):
                    problems.append(str(change))
            raise self._refusal(problems, ["data"])

    def _check_model(self, checkpoint: Checkpoint, model: ModelState) -> None:
        check_same_model(model.module, checkpoint, self._settings)
        if mismatches := model.find_mismatches(checkpoint):
            raise self._refusal(mismatches[:_MAX_PROBLEMS_SHOWN], [])
        saved_structure = checkpoint.metadata.get("structure", model.structure)
        differences = model_structure.describe_differences(saved_structure, model.structure)
        # Accepting a changed argument of the model, such as `model.dropout`, also accepts any
        # change in its structure, because one argument may change any module.
        accepts_argument = any(key.startswith("model.") for key in self._settings.resume.accept)
        if differences and not accepts_argument and not self._is_accepted("model"):
            raise self._refusal(differences[:_MAX_PROBLEMS_SHOWN], ["model"])

    def refuse_changed_stream(self) -> None:
        """Refuses an iterable dataset that has given other samples than it did before the save."""
        if not self._is_accepted("data.train"):
            problem = "The training data is not the same: the stream gives other samples now."
            raise self._refusal([problem], ["data"])

    def refuse_changes_to_finished_run(self) -> None:
        """Refuses changed settings for a run that has no steps left.

        The run would otherwise train nothing and return its old metrics, as if the new settings had
        produced them.
        """
        refused = [
            change
            for change in self._changes
            if settings_changes.affects_result(change) and not self._is_accepted(change.key)
        ]
        if refused:
            lines = "".join(f"\n  {change}" for change in refused)
            raise InputError(
                f"The run in {self._folder.path} is already finished, with other settings:{lines}\n"
                "For a new run, give another --out, or add --overwrite. To train on with these, "
                "raise steps."
            )

    def log_summary(self, rates_at: Callable[[int], dict[str, float]]) -> None:
        """Logs the resumed step, the changed settings, and any jump in a learning rate."""
        if self.checkpoint is None:
            return
        metadata = self.checkpoint.metadata
        step = self.checkpoint.step
        saved_layout = Layout(**metadata["layout"])
        layout_note = "" if saved_layout == self._mesh.layout else f", saved on {saved_layout}"
        log.info("Resuming from step %d%s", step, layout_note)
        for change in self._changes:
            log.info("Changed %s", change)
        for name, rate in rates_at(step).items():
            saved_rate = metadata["rates"].get(name, rate)
            if not math.isclose(saved_rate, rate, rel_tol=1e-9):
                log.warning(
                    "%s jumps: at step %d it was %.4g, and these settings give it %.4g.",
                    name,
                    step,
                    saved_rate,
                    rate,
                )
