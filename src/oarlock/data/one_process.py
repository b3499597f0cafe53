"""Shows the user's data code a job of one process, so that it does not split itself by rank.

Oarlock divides each batch among the ranks itself. A dataset that did so too would lose samples.
"""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from oarlock import compat
from oarlock.patching import Patch, Patches

_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "NODE_RANK",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
)
_SIZE_VARIABLES = (
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "SLURM_NTASKS",
    "OMPI_COMM_WORLD_SIZE",
)

# Gets "rank" or "size" and the true number, and returns the number that the code is to see.
_Answer = Callable[[str, int], int]


def as_one_process() -> Patches:
    """Returns a context in which this is rank 0 of 1, and is not a data worker."""

    def answer(question: str, truth: int) -> int:
        return 0 if question == "rank" else 1

    no_barrier = _barrier_patches(lambda: None)
    return Patches([*_answering_patches(answer), *no_barrier, compat.hide_worker_info()])


def noting_questions(asked: set[str], name: str) -> Patches:
    """Returns a context that adds "rank" or "size" to `asked` when code asks for either.

    The ranks build their datasets one after another, so a barrier could never be passed. In this
    context it only waits until rank 0 has reached it. `name` is new, and the same on all ranks.
    """
    numbers = itertools.count()

    def answer(question: str, truth: int) -> int:
        asked.add(question)
        return truth

    def wait_for_main_rank() -> None:
        key = f"{name}/{next(numbers)}"
        if rank == 0:
            compat.default_store().set(key, "")
        else:
            compat.default_store().wait([key])

    rank = dist.get_rank()
    return Patches([*_answering_patches(answer), *_barrier_patches(wait_for_main_rank)])


def _answering_patches(answer: _Answer) -> list[Patch]:
    environment = type(os.environ)
    get_variable = environment.__getitem__

    def get_answered_variable(self: "os._Environ[str]", name: str) -> str:
        value = get_variable(self, name)
        if name in _RANK_VARIABLES or name in _SIZE_VARIABLES:
            question = "rank" if name in _RANK_VARIABLES else "size"
            return str(answer(question, int(value))) if value.isdigit() else value
        return value

    def answer_in_this_thread(question: str, truth: int) -> int:
        # The threads that Oarlock has started, such as the one that saves, need the truth.
        return answer(question, truth) if threading.current_thread() is thread else truth

    thread = threading.current_thread()
    return [
        Patch(environment, "__getitem__", get_answered_variable),
        compat.patch_rank_and_world_size(answer_in_this_thread),
    ]


def _barrier_patches(wait: Callable[[], None]) -> list[Patch]:
    barrier = dist.barrier
    thread = threading.current_thread()

    def replacement(*args: Any, **kwargs: Any) -> object:
        if threading.current_thread() is not thread:
            return barrier(*args, **kwargs)
        wait()
        return None

    return [Patch(dist, "barrier", replacement)]
