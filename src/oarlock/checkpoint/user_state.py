"""Saves and restores the user's own objects: the task, the dataset and those in `state=`."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import encode_tree
from oarlock.data.dependence import declares_state
from oarlock.data.loader import BatchLoader
from oarlock.data.sources import IndexedSource, has_state_methods
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError
from oarlock.settings.registry import format_error

log = logging.getLogger(__name__)

TASK_KEY = "task"
_DATA_CHANGES_KEY = "data_changes"


class UserState:
    """The user's stateful objects and plain dicts, each under its key in a checkpoint."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects

    @classmethod
    def of_task(cls, task: object) -> "UserState":
        """Returns the state of the task alone, which is all that evaluation and export need."""
        return cls({TASK_KEY: task} if has_state_methods(task) else {})

    @classmethod
    def of_run(
        cls,
        task: object,
        change_gradients: object,
        loader: BatchLoader,
        listed: Mapping[str, Any],
        data_changes: object,
    ) -> "UserState":
        """Collects the task, the dataset and the run's other functions, where they declare state.

        `listed` has the objects that were given as `oarlock.train(state=...)`. State that cannot
        be saved is refused here, and not hours later at the first checkpoint. `data_changes`
        has the state of the datasets that they do not declare.
        """
        for name, item in listed.items():
            if not has_state_methods(item) and not isinstance(item, dict):
                raise InputError(
                    f"state: '{name}' is not a dict, and has no state_dict and load_state_dict."
                )
        source = loader.source
        data_objects: dict[str, Any] = {}
        # The position of an iterable dataset is saved apart, as a bookmark.
        if isinstance(source, IndexedSource) and has_state_methods(source.dataset):
            data_objects["dataset"] = source.dataset
        if has_state_methods(source.collate):
            data_objects["collate"] = source.collate
        if (
            loader.state is None
            and loader.workers
            and any(map(declares_state, data_objects.values()))
        ):
            log.warning(
                "What data workers change in the state of the %s is not saved.",
                " or ".join(data_objects),
            )
        objects: dict[str, Any] = {TASK_KEY: task} if has_state_methods(task) else {}
        objects |= data_objects
        if has_state_methods(change_gradients):
            objects["change_gradients"] = change_gradients
        objects |= {f"state/{name}": item for name, item in listed.items()}
        for key, item in objects.items():
            encode_tree(_state_of(item), key, lambda key, tensor: None)
        return cls(objects | {_DATA_CHANGES_KEY: data_changes})

    def state_dict(self, with_task: bool = True) -> dict[str, Any]:
        """Returns each object's state by its key."""
        states = {
            key: _state_of(item)
            for key, item in self._objects.items()
            if with_task or key != TASK_KEY
        }
        return {key: state for key, state in states.items() if key != _DATA_CHANGES_KEY or state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Gives each object its saved state. A dict is refilled in place."""
        for key, state in states.items():
            item = self._objects[key]
            try:
                if has_state_methods(item):
                    item.load_state_dict(state)
                else:
                    item.clear()
                    item.update(state)
            except (KeyError, RuntimeError, ValueError, TypeError) as error:
                raise InputError(
                    f"{key} cannot take its saved state: {format_error(error)}"
                ) from error

    def read(
        self, checkpoint: Checkpoint, rank: int | None, device: torch.device
    ) -> dict[str, Any]:
        """Reads the states for `load_state_dict`, without changing any object.

        If the ranks saved different values, those of `rank` are read. With None, those of the first
        rank are read. A tensor that is a DTensor in an object's present state is read with the same
        sharding.
        """
        current_tensors: dict[str, Tensor] = {}

        def read_tensor(key: str) -> Tensor:
            current = current_tensors.get(key)
            if current is None or compat.local_tensor(current) is current:
                return checkpoint.read(checkpoint.key_for(key, rank))
            sharded = torch.empty_like(current)
            checkpoint.read_into(key, local_shard(sharded))
            return sharded

        states = {}
        for key, item in self._objects.items():
            if checkpoint.has_tree(key):
                encode_tree(_state_of(item), key, current_tensors.__setitem__)
                states[key] = checkpoint.read_tree(key, rank, device, read_tensor)
            elif key == _DATA_CHANGES_KEY:
                states[key] = {}
            else:
                log.warning("The checkpoint has nothing for %s, which starts as it is.", key)
        return states


def _state_of(item: Any) -> Any:
    """Returns an object's `state_dict`, or a plain dict itself."""
    return item.state_dict() if has_state_methods(item) else item
