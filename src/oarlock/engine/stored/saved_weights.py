"""Reads a run's weights without its model, its data, or the memory to hold them."""

import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from oarlock.checkpoint.row_ids import Ids, saved_ids
from oarlock.checkpoint.weights import CheckpointWeights, chosen_weights
from oarlock.engine.stored.saved_run import Choice, SavedRun
from oarlock.errors import InputError, suggest


class SavedWeights:
    """Reads weights from a run's checkpoint, without the model or its data.

    Those that the run evaluates, at a step, at `best`, or by default at the last.
    """

    def __init__(self, run: str | os.PathLike[str], step: Choice = None) -> None:
        self._checkpoint = checkpoint = SavedRun(run).open(step)
        self._weights = CheckpointWeights(checkpoint, chosen_weights(checkpoint, None))
        self.step: int = checkpoint.step
        """The checkpoint's step."""
        self.notes: Any = checkpoint.run["notes"]
        """The model's `checkpoint_notes`."""

    def __enter__(self) -> "SavedWeights":
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpoint.close()

    def _known(self, name: str) -> str:
        if name not in self._weights.forms:
            hint = suggest(name, self._weights.forms)
            if name in self._checkpoint.run["names"] and self._checkpoint.run["left_out"]:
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
