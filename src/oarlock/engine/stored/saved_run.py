"""Finds a checkpoint of a run, for those who only read it."""

import copy
import functools
import logging
import os
import re
from pathlib import Path

from oarlock.checkpoint.manifest import has_manifest
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.storage import LoneCheckpoint, Store, open_store, step_in
from oarlock.engine.stored.kept_facts import NoData, kept_facts, used_facts
from oarlock.errors import InputError, listing
from oarlock.settings import Block, Settings, load_settings, to_data
from oarlock.settings.reading.syntax import dump_yaml
from oarlock.system.places import explained, is_same_place
from oarlock.tracking.folder import RunFolder

log = logging.getLogger(__name__)

_PYTHON_OBJECT = re.compile(r"\b__main__:|<[\w.]+:|<(lambda|locals)>")

Choice = int | str | None


class SavedRun:
    """From a run folder, a folder or URL of checkpoints, or one checkpoint in those."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = text = os.fspath(location).rstrip("/") or "/"
        self.folder = RunFolder(text)
        self._step: int | None = None
        with explained(f"Cannot read {text}"):
            self.store = self._find_store(text if "://" in text else os.path.expanduser(text))  # noqa: PTH111
            above = RunFolder(Path(os.path.abspath(self.store.location)).parent)  # noqa: PTH100
            if not self.folder.holds_a_run() and above.saves_to(self.store.location):
                self.folder = above

    def _find_store(self, text: str) -> Store:
        folder, path = self.folder, self.folder.path
        if "://" not in text:
            if path.is_file():
                raise InputError(f"{text} is a file. Name a run's folder.")
            if not path.is_dir():
                raise InputError(f"There is no run folder {text}.")
            if folder.holds_a_run() or folder.has_progress() or folder.checkpoints.is_dir():
                return open_store(folder.progress().location)
            if step_in(path.name) is None and has_manifest(path):
                text = os.path.realpath(text)  # It may be a link to one of a run's.
                if step_in(Path(text).name) is None:
                    return LoneCheckpoint(text)
        above, _, name = text.rpartition("/")
        self._step = step_in(name)
        return open_store(text if self._step is None else above or ".")

    @staticmethod
    def is_at(location: str) -> bool:
        if "://" in location:
            return True
        folder = RunFolder(location)
        with explained(f"Cannot read {location}"):
            if not folder.path.is_dir():
                return False
            inside = (*folder.path.glob("step-*"), *folder.checkpoints.glob("step-*"))
            is_a_run = folder.holds_a_run() or folder.has_progress()
            return is_a_run or any(map(has_manifest, (folder.path, *inside)))

    def open(self, choice: Choice = None) -> Checkpoint:
        return Checkpoint(self.store, self.step(choice))

    def step(self, choice: Choice) -> int:
        """A step, `best`, or by default the last."""
        steps, choice = self.store.steps(), self._step if choice is None else choice
        if not steps:
            is_apart = not is_same_place(self.store.location, self.location)
            place = f" in {self.store.location}" if is_apart else ""
            raise InputError(f"{self.location} has no checkpoint{place}.")
        if choice in (None, "last"):
            choice = steps[-1]
        elif choice == "best":
            best = Checkpoint(self.store, steps[-1]).run["best"]
            if best is None:
                raise InputError(
                    f"{self.location} has no best checkpoint. "
                    "A run keeps one under checkpoint.keep_lowest or checkpoint.keep_highest."
                )
            choice = best["step"]
        if not isinstance(choice, int) or choice not in steps:
            raise InputError(
                f"{self.location} has no checkpoint of step {choice}. It has {listing(steps, 30)}."
            )
        return choice

    def settings(self, overrides: list[str]) -> Settings:
        """The run's own, on no particular layout, under the overrides."""
        own = self._own_settings
        # No larger passes than in training, on however few ranks.
        micro = own.batch.micro or -(-own.batch.size // self.folder.progress().data_ranks)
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
        if not folder.holds_a_run() and not folder.has_progress():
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


def _refuse_python_objects(key: str, block: Block) -> None:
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
    data.validation, data.predict = data.predict or data.validation, None
    if data.validation is None:
        raise InputError(
            "The run has no data.predict or data.validation. Give one in an override, "
            "as in data.predict=file.py:Name."
        )
    if not used_facts(settings) and data.readers is None:
        data.train = copy.deepcopy(data.validation)


def drop_unused_data(settings: Settings, run: SavedRun | None) -> None:
    """So that it need not be at hand. It stays for the axes that try a batch."""
    axes, names = settings.mesh, used_facts(settings, "data")
    settings.data.validation = settings.evaluate.samples = None
    settings.checkpoint.keep_lowest = settings.checkpoint.keep_highest = None
    if axes.tensor == axes.pipeline == axes.context == 1 and (run or not names):
        facts = kept_facts(run.folder.facts, names) if run else {}
        if facts is not None:
            settings.data = type(settings.data).model_validate({"train": Block(NoData(facts))})
