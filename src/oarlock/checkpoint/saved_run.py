"""Finds a checkpoint of a run, for those who only read it.

Reads a run's weights without its model, its data, or the memory to hold them.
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
from oarlock.checkpoint.weights.row_ids import Ids, saved_ids
from oarlock.checkpoint.weights.sources import CheckpointWeights, choose_weights_kind
from oarlock.errors import InputError, join_names, suggest
from oarlock.io.files import explain_os_errors, is_same_location
from oarlock.settings import Settings, TypeBlock, load_settings, to_data
from oarlock.settings.reading.formats import dump_yaml
from oarlock.tracking.run_folder import RunFolder

log = logging.getLogger(__name__)

_PYTHON_OBJECT = re.compile(r"\b__main__:|<[\w.]+:|<(lambda|locals)>")

StepChoice = int | str | None


class SavedRun:
    """From a run folder, a folder or URL of checkpoints, or one checkpoint in those."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = text = os.fspath(location).rstrip("/") or "/"
        self.folder = RunFolder(text)
        self._step: int | None = None
        with explain_os_errors(f"Cannot read {text}"):
            self.store = self._find_store(text if "://" in text else os.path.expanduser(text))  # noqa: PTH111
            above = RunFolder(Path(os.path.abspath(self.store.location)).parent)  # noqa: PTH100
            if not self.folder.contains_run() and above.saves_checkpoints_to(self.store.location):
                self.folder = above

    def _find_store(self, text: str) -> CheckpointStore:
        folder = self.folder
        path = self.folder.path
        if "://" not in text:
            if path.is_file():
                raise InputError(f"{text} is a file. Name a run's folder.")
            if not path.is_dir():
                raise InputError(f"There is no run folder {text}.")
            if folder.contains_run() or folder.has_progress() or folder.checkpoints.is_dir():
                return open_store(folder.read_progress().location)
            if parse_step(path.name) is None and has_manifest(path):
                text = os.path.realpath(text)  # It may be a link to one of a run's.
                if parse_step(Path(text).name) is None:
                    return SingleCheckpointStore(text)
        above, _, name = text.rpartition("/")
        self._step = parse_step(name)
        return open_store(text if self._step is None else above or ".")

    @staticmethod
    def is_at(location: str) -> bool:
        if "://" in location:
            return True
        folder = RunFolder(location)
        with explain_os_errors(f"Cannot read {location}"):
            if not folder.path.is_dir():
                return False
            inside = (*folder.path.glob("step-*"), *folder.checkpoints.glob("step-*"))
            is_a_run = folder.contains_run() or folder.has_progress()
            return is_a_run or any(map(has_manifest, (folder.path, *inside)))

    def open(self, choice: StepChoice = None) -> Checkpoint:
        return Checkpoint(self.store, self.step(choice))

    def step(self, choice: StepChoice) -> int:
        """A step, `best`, or by default the last."""
        steps = self.store.steps()
        choice = self._step if choice is None else choice
        if not steps:
            is_apart = not is_same_location(self.store.location, self.location)
            place = f" in {self.store.location}" if is_apart else ""
            raise InputError(f"{self.location} has no checkpoint{place}.")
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
                f"{self.location} has no checkpoint of step {choice}. It has {join_names(steps, 30)}."
            )
        return choice

    def settings(self, overrides: list[str]) -> Settings:
        """The run's own, on no particular layout, under the overrides."""
        own = self._own_settings
        # No larger passes than in training, on however few ranks.
        micro = own.batch.micro or -(-own.batch.size // self.folder.read_progress().data_ranks)
        defaults: dict[str, object] = {"mesh": None, "batch.micro": micro, "log.trackers": []}
        settings = load_settings(self.folder.settings, overrides, defaults, may_lack_variables=True)
        if idle := [key for key, value in own.vars.items() if settings.vars.get(key) != value]:
            raise InputError(
                f"vars.{idle[0]} has no effect, because a run's settings are resolved already. "
                "Override the keys that used it."
            )
        for key, block in settings.type_blocks():
            if key.startswith(("model", "task", "data", "companions")):
                _refuse_python_objects(key, block)
        return settings

    @functools.cached_property
    def _own_settings(self) -> Settings:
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
        try:
            return load_settings(folder.settings, may_lack_variables=True)
        except InputError as error:
            is_named = str(folder.settings) in str(error)
            raise error if is_named else InputError(f"{folder.settings}: {error}") from None


def _refuse_python_objects(key: str, block: TypeBlock) -> None:
    for name, value in to_data(block).items():
        if _PYTHON_OBJECT.search(dump_yaml(value)):
            what, example = (key, "file.py:Name") if name == "type" else (f"{key}.{name}", "VALUE")
            raise InputError(
                f"{what}: the run was given it as a Python object, which cannot be built again. "
                f"Name it in an override, as in {key}.{name}={example}."
            )


def prepare_to_predict(settings: Settings) -> None:
    """Puts the dataset in the place of validation's. Training's stays only for its facts."""
    data = settings.data
    if data.predict is not None:
        data.readers = None  # They serve only the other two.
    data.validation = data.predict or data.validation
    data.predict = None
    if data.validation is None:
        raise InputError(
            "The run has no data.predict or data.validation. Give one in an override, "
            "as in data.predict=file.py:Name."
        )
    if not used_facts(settings) and data.readers is None:
        data.train = copy.deepcopy(data.validation)


def drop_unused_data(settings: Settings, run: SavedRun | None) -> None:
    """So that it need not be at hand. It stays for the axes that try a batch."""
    axes = settings.mesh
    names = used_facts(settings, "data")
    settings.data.validation = settings.evaluate.samples = None
    settings.checkpoint.keep_lowest = settings.checkpoint.keep_highest = None
    if axes.tensor == axes.pipeline == axes.context == 1 and (run or not names):
        facts = load_facts(run.folder.facts, names) if run else {}
        if facts is not None:
            settings.data = type(settings.data).model_validate(
                {"train": TypeBlock(FactsOnlyDataset(facts))}
            )


class SavedWeights:
    """Reads weights from a run's checkpoint, without the model or its data.

    Those that the run evaluates, at a step, at `best`, or by default at the last.
    """

    def __init__(self, run: str | os.PathLike[str], step: StepChoice = None) -> None:
        self._checkpoint = checkpoint = SavedRun(run).open(step)
        self._weights = CheckpointWeights(checkpoint, choose_weights_kind(checkpoint, None))
        self.step: int = checkpoint.step
        """The checkpoint's step."""
        self.notes: Any = checkpoint.metadata["notes"]
        """The model's `checkpoint_notes`."""

    def __enter__(self) -> "SavedWeights":
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint.close()

    def _known(self, name: str) -> str:
        if name not in self._weights.meta_tensors:
            hint = suggest(name, self._weights.meta_tensors)
            if name in self._checkpoint.metadata["names"] and self._checkpoint.metadata["left_out"]:
                hint = "It holds only the trainable parameters."
            raise InputError(f"{self._checkpoint.location} has no weight {name}. {hint}")
        return name

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """A range of the rows of a weight."""
        return self._weights.rows(self._known(name), slice(start, stop))

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """All the rows in order, each block with the number of its first."""
        return self._weights.blocks(self._known(name))

    def ids(self, name: str) -> Ids | None:
        """Those that the model's `row_ids` gave."""
        return saved_ids(self._checkpoint, self._known(name))
