"""Runs the model on the meta device in a fork, where a cache that it fills does no harm."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import TypeVar

import torch

from oarlock.errors import OarlockError
from oarlock.settings.blocks.registry import explain
from oarlock.system.orphans import end_with_parent

Result = TypeVar("Result")


class FailedApart(Exception):
    """Most often the model reads values, which the meta device does not have."""


def apart(work: Callable[[], Result], seconds: float | None = None) -> Result:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def answer() -> None:
        try:
            end_with_parent()
            torch.set_num_threads(1)  # The parent's threads are not here.
            with torch.autograd.set_multithreading_enabled(False):
                writer.send(work())
        except Exception as error:
            writer.send(error if isinstance(error, OarlockError) else FailedApart(explain(error)))
        finally:
            os._exit(0)

    process = context.Process(target=answer)
    with reader, writer:
        process.start()
        try:
            is_done = reader in wait([reader, process.sentinel], seconds)
            result = reader.recv() if is_done else FailedApart("it gave no result")
        finally:
            process.kill()
            process.join()
    if isinstance(result, Exception):
        raise result
    return result
