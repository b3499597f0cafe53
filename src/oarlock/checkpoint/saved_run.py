"""Opens a saved run for reading: to evaluate it, export it or start another run from it.

`SavedRun` finds a run's checkpoints and loads its settings. `prepare_to_predict` and
`drop_unused_data` then trim those settings, so that data which is not needed is never opened. The
public `SavedWeights` reads single weights, without building anything.
"""

import copy
import functools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from oarlock.checkpoint.manifest import has_manifest
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.saved_facts import FactsOnlyDataset, load_facts, used_facts
from oarlock.checkpoint.storage import (
    CheckpointStore,
    SingleCheckpointStore,
    open_store,
    parse_step,
)
from oarlock.checkpoint.weights.row_ids import Ids, read_saved_ids
from oarlock.checkpoint.weights.sources import CheckpointWeights, choose_weights_kind
from oarlock.errors import InputError, join_names, suggest
from oarlock.io.files import explain_os_errors, is_same_location
from oarlock.settings import Settings, TypeBlock, load_settings, to_data
from oarlock.settings.reading.formats import dump_yaml, read_settings_file
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)

# How stored settings show what cannot be imported again: something from the user's script, an
# object that was built already, a lambda, or something that was defined inside a function.
_PYTHON_OBJECT = re.compile(r"\b__main__:|<[\w.]+:|<(lambda|locals)>")

StepChoice = int | str | None
"""A step, `"best"`, `"last"`, or None for the default."""


class SavedRun:
    """A run that is only read. It may be finished, or still training in another process.

    The location may be a run folder, a folder or a URL that holds checkpoints, or one checkpoint.
    The run's settings are available only if its run folder can be found from there.

    Attributes:
        location: The path or the URL as it was given, for messages.
        folder: The run folder. If none was found, this is a `RunFolder` for `location` itself,
            whose `contains_run()` is False.
        store: The run's checkpoints.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location).rstrip("/") or "/"
        self.folder = RunFolder(self.location)
        with explain_os_errors(f"Cannot read {self.location}"):
            self.store, self._named_step = self._find_store()
            # The location may be a run's `checkpoints/`, or one of the checkpoints in that.
            parent = RunFolder(Path(os.path.abspath(self.store.location)).parent)  # noqa: PTH100
            if not self.folder.contains_run() and parent.saves_checkpoints_to(self.store.location):
                self.folder = parent

    def _find_store(self) -> tuple[CheckpointStore, int | None]:
        """Returns the store, and the step if the location is one of that store's checkpoints."""
        location = self.location
        if "://" not in location:
            location = os.path.expanduser(location)  # noqa: PTH111
            folder = self.folder
            if folder.path.is_file():
                raise InputError(f"{location} is a file. Name a run's folder.")
            if not folder.path.is_dir():
                raise InputError(f"There is no run folder {location}.")
            if folder.contains_run() or folder.has_progress() or folder.checkpoints.is_dir():
                return open_store(folder.read_progress().location), None
            if parse_step(folder.path.name) is None and has_manifest(folder.path):
                location = os.path.realpath(location)  # It may be a link to a run's checkpoint.
                if parse_step(Path(location).name) is None:
                    return SingleCheckpointStore(location), None
        parent, _, name = location.rpartition("/")
        step = parse_step(name)
        if step is None:
            return open_store(location), None
        return open_store(parent or "."), step

    @staticmethod
    def exists_at(location: str) -> bool:
        """Returns whether a location holds a run or checkpoints, and not, say, an export.

        Any URL counts as one, without being opened.
        """
        if "://" in location:
            return True
        folder = RunFolder(location)
        with explain_os_errors(f"Cannot read {location}"):
            if not folder.path.is_dir():
                return False
            step_folders = (*folder.path.glob("step-*"), *folder.checkpoints.glob("step-*"))
            is_run_folder = folder.contains_run() or folder.has_progress()
            return is_run_folder or any(map(has_manifest, (folder.path, *step_folders)))

    def open(self, choice: StepChoice = None) -> Checkpoint:
        """Opens the checkpoint of the step `self.step(choice)`. This runs no collective."""
        return Checkpoint(self.store, self.step(choice))

    def step(self, choice: StepChoice) -> int:
        """Resolves `choice` to a step number, and raises if that step has no checkpoint.

        The default is the checkpoint that the location names, or else the last one.
        """
        steps = self.store.steps()
        if not steps:
            is_elsewhere = not is_same_location(self.store.location, self.location)
            place = f" in {self.store.location}" if is_elsewhere else ""
            raise InputError(f"{self.location} has no checkpoint{place}.")
        if choice is None:
            choice = self._named_step
        if choice in (None, "last"):
            choice = steps[-1]
        elif choice == "best":
            best = Checkpoint(self.store, steps[-1]).metadata["best"]
            if best is None:
                raise InputError(
                    f"{self.location} has no best checkpoint. "
                    "A run keeps one under checkpoint.keep_lowest or checkpoint.keep_highest."
                )
            choice = best["step"]
        if not isinstance(choice, int) or choice not in steps:
            raise InputError(
                f"{self.location} has no checkpoint of step {choice}. "
                f"It has {join_names(steps, 30)}."
            )
        return choice

    def settings(self, overrides: list[str]) -> Settings:
        """Returns the run's settings, with `overrides` of the form `key=value` applied.

        The run's `mesh` and `log.trackers` are cleared first, so that the settings suit any number
        of ranks, and nothing is logged to the run's trackers. So is what only training needs.
        """
        stored = self._stored_settings
        # However few ranks there are now, no micro-batch may be larger than it was in training.
        micro_batch_size = stored.batch.fixed_micro
        if not micro_batch_size:
            progress = self.folder.read_progress()
            _, fitted, *_ = progress.pass_limits["limits"][-1] if progress.pass_limits else (0, 0)
            micro_batch_size = fitted or -(-stored.batch.size // progress.data_ranks)
        keywords: dict[str, object] = {
            "mesh": None,
            "batch.micro": micro_batch_size,
            "log.trackers": [],
            "data.weights": None,
            "change_gradients": None,
        }
        settings = load_settings(self.folder.settings, overrides, keywords, may_lack_variables=True)
        for name, value in stored.vars.items():
            if settings.vars.get(name) != value:
                raise InputError(
                    f"vars.{name} has no effect, because a run's settings are resolved already. "
                    "Override the keys that used it."
                )
        for key, block in settings.type_blocks():
            if key.startswith(("model", "task", "data", "companions")):
                _refuse_python_objects(key, block)
        return settings

    @functools.cached_property
    def _stored_settings(self) -> Settings:
        """The settings as they are in the run folder's `config.yaml`."""
        folder = self.folder
        if not folder.contains_run() and not folder.has_progress():
            raise InputError(
                f"{self.location} is not a run folder: it has no config.yaml of a run."
            )
        if not folder.settings.is_file() or not folder.settings.stat().st_size:
            copies = sorted(folder.origin.glob("*/settings.yaml"))
            advice = f" {copies[-1]} is a copy of it." if copies else ""
            raise InputError(f"{folder.settings} is missing or empty.{advice}")
        if folder.settings_were_edited():
            log.warning("%s is not as the run wrote it, and is used as it is now.", folder.settings)
        return _load_stored_settings(folder.settings)


def _load_stored_settings(path: Path) -> Settings:
    """Loads a run's `config.yaml`, and makes sure that any error names the file.

    The user has named only the run, and so would not know which file an error is about.
    """
    try:
        return load_settings(path, may_lack_variables=True)
    except InputError as error:
        problem = str(error)
    # If the file cannot even be parsed, this raises that error again, which names the file already.
    read_settings_file(path)
    raise InputError(f"{path}: {problem}")


def _refuse_python_objects(key: str, block: TypeBlock) -> None:
    """Raises if a block's type or argument cannot be built again from the stored settings.

    That is so for a value that the user's script passed to the run as an object, such as a lambda.
    """
    for name, value in to_data(block).items():
        if _PYTHON_OBJECT.search(dump_yaml(value)):
            setting = key if name == "type" else f"{key}.{name}"
            example = "file.py:Name" if name == "type" else "VALUE"
            raise InputError(
                f"{setting}: the run was given it as a Python object, which cannot be built again. "
                f"Name it in an override, as in {key}.{name}={example}."
            )


def prepare_to_predict(settings: Settings) -> None:
    """Changes the settings in place, so that `data.validation` is the dataset to predict on.

    `data.train` becomes a copy of that dataset too, so that the training data is not opened. But
    `data.train` stays if the settings use its facts (see `saved_facts`), or if `data.readers` is
    still set.
    """
    data = settings.data
    if data.predict is not None:
        data.readers = None  # Readers serve only the training and the validation data.
    if data.predict is None and isinstance(data.validation, dict):
        name = next(iter(data.validation))
        raise InputError(
            "The run has several validation sets. Choose one in an override, as in "
            f"data.predict='${{data.validation.{name}}}'."
        )
    settings.stop = None
    settings.checkpoint.keep_lowest = None
    settings.checkpoint.keep_highest = None
    data.shuffle_buffer = None
    data.validation = data.predict or data.validation
    data.predict = None
    if not isinstance(data.validation, TypeBlock):
        raise InputError(
            "The run has no data.predict or data.validation. Give one in an override, "
            "as in data.predict=file.py:Name."
        )
    if not used_facts(settings) and data.readers is None:
        data.train = copy.deepcopy(data.validation)


def drop_unused_data(settings: Settings, run: SavedRun | None) -> None:
    """Changes the settings in place, so that the model can be built without the run's data.

    Validation is always removed. The training dataset is replaced by a stand-in that has only the
    facts that `run` has saved (see `saved_facts`). The real dataset stays in two cases: if a fact
    that the settings use was not saved, and under tensor, pipeline or context parallelism, which
    run the model on a batch to set themselves up.
    """
    fact_names = used_facts(settings, "data")
    settings.data.validation = None
    settings.evaluate.samples = None
    settings.stop = None
    settings.checkpoint.keep_lowest = None
    settings.checkpoint.keep_highest = None
    mesh = settings.mesh
    needs_trial_batch = not mesh.tensor == mesh.pipeline == mesh.context == 1
    if needs_trial_batch or (fact_names and run is None):
        return
    facts = load_facts(run.folder.facts, fact_names) if run else {}
    if facts is not None:
        dataset = TypeBlock(FactsOnlyDataset(facts))
        settings.data = type(settings.data).model_validate({"train": dataset})
        settings.batch = settings.batch.model_copy(update={"tokens": None})


class SavedWeights:
    """Reads weights from a run's checkpoint, without the model or its data.

    A weight can be read in parts, so it need not fit in memory. If the run keeps a moving average
    beside its trained weights, this reads whichever of the two the run evaluates.

        with oarlock.SavedWeights("runs/clicks") as saved:
            first_rows = saved.rows("users.weight", 0, 3)

    Args:
        run: A run folder, a folder or a URL that holds checkpoints, or one checkpoint.
        step: A step, `"best"` or `"last"`. The default is the last.
    """

    def __init__(self, run: str | os.PathLike[str], step: StepChoice = None) -> None:
        checkpoint = SavedRun(run).open(step)
        self._checkpoint = checkpoint
        self._weights = CheckpointWeights(checkpoint, choose_weights_kind(checkpoint, None))
        self.step: int = checkpoint.step
        """The checkpoint's step."""
        self.notes: Any = checkpoint.metadata["notes"]
        """The model's `checkpoint_notes`."""

    def __enter__(self) -> "SavedWeights":
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint.close()

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """Returns the rows of a weight from `start` up to `stop`."""
        self._check_name(name)
        return self._weights.rows(name, slice(start, stop))

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Yields all rows of a weight in blocks, as pairs of the first row's index and a block."""
        self._check_name(name)
        return self._weights.blocks(name)

    def ids(self, name: str) -> Ids | None:
        """Returns the ids that the model's `row_ids` gave to a weight's rows, or None."""
        self._check_name(name)
        return read_saved_ids(self._checkpoint, name)

    def _check_name(self, name: str) -> None:
        if name in self._weights.meta_tensors:
            return
        metadata = self._checkpoint.metadata
        if name in metadata["names"] and metadata["left_out"]:
            hint = "It holds only the trainable parameters."
        else:
            hint = suggest(name, self._weights.meta_tensors)
        raise InputError(f"{self._checkpoint.location} has no weight {name}. {hint}")
