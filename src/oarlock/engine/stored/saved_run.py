"""Finds a checkpoint of a run, for those who only read it."""

import copy
import os
import re
from pathlib import Path

from oarlock.checkpoint.manifest import MANIFEST
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.storage import open_store, step_in
from oarlock.engine.stored.kept_facts import NoData, kept_facts, used_facts
from oarlock.errors import InputError, listing
from oarlock.settings import Block, Settings, load_settings
from oarlock.settings.load import to_data
from oarlock.settings.syntax import dump_yaml
from oarlock.tracking.folder import RunFolder

_PYTHON_OBJECT = re.compile(r"\b__main__:|<[\w.]+:|<(lambda|locals)>")

Choice = int | str | None


class SavedRun:
    """From a run folder, a folder or URL of checkpoints, or one checkpoint in those."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = text = os.fspath(location).rstrip("/") or "/"
        self.folder, self._step = RunFolder(text), None
        if "://" not in text and not self.folder.path.is_dir():
            raise InputError(f"There is no run folder {text}.")
        if self.folder.holds_a_run() or self.folder.checkpoints.is_dir():
            text = self.folder.progress().location
        elif (step := step_in(text.rpartition("/")[2])) is not None:
            text, self._step = text.rpartition("/")[0] or ".", step
        self.store = open_store(text)

    @staticmethod
    def is_at(location: str) -> bool:
        path = Path(location)
        marks = (
            path / MANIFEST,
            *path.glob(f"step-*/{MANIFEST}"),
            *path.glob("checkpoints/step-*"),
        )
        return "://" in location or RunFolder(path).holds_a_run() or any(m.exists() for m in marks)

    def open(self, choice: Choice = None) -> Checkpoint:
        """A step, `best`, or by default the last."""
        steps, choice = self.store.steps(), self._step if choice is None else choice
        if not steps:
            raise InputError(f"{self.location} has no checkpoint.")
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
        return Checkpoint(self.store, choice)

    def settings(self, overrides: list[str]) -> Settings:
        """The run's own, on no particular layout, under the overrides."""
        if not self.folder.holds_a_run():
            raise InputError(
                f"{self.location} is not a run folder: it has no config.yaml of a run."
            )
        own = load_settings(self.folder.settings)
        # No larger passes than in training, on however few ranks.
        micro = own.batch.micro or -(-own.batch.size // self.folder.progress().data_ranks)
        defaults: dict[str, object] = {"mesh": None, "batch.micro": micro, "log.trackers": []}
        settings = load_settings(self.folder.settings, overrides, defaults)
        if idle := [key for key, value in own.vars.items() if settings.vars.get(key) != value]:
            raise InputError(
                f"vars.{idle[0]} has no effect, because a run's settings are resolved already. "
                "Override the keys that used it."
            )
        for key, block in settings.type_blocks():
            is_needed = key.startswith(("model", "task", "data", "companions"))
            if is_needed and _PYTHON_OBJECT.search(dump_yaml(to_data(block))):
                raise InputError(
                    f"{key}: the run was given it as a Python object, which cannot be built again. "
                    f"Name it in an override, as in {key}.type=file.py:Name."
                )
        return settings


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
