"""Tasks and datasets that go wrong, mostly on one rank."""

import ctypes
import os
import signal
import subprocess
import time
from pathlib import Path

import torch

from support.models import Sequences, token_loss


def failing(output, batch, context, how: str):
    if context.step == 3 and os.environ["RANK"] == "1":
        if how == "raise":
            raise ZeroDivisionError("the user's own fault")
        if how == "exit":
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    return token_loss(output, batch)


def _is_now(context, rank, step):
    return context.step == step and os.environ.get("RANK", "0") == str(rank)


def _sleep_for_ever():
    time.sleep(3600)


def hanging(output, batch, context, how: str, rank: int = 1, step: int = 3):
    if _is_now(context, rank, step):
        if how == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif how == "lock":
            ctypes.PyDLL(None).sleep(3600)  # A C call that keeps Python's lock.
        else:
            _sleep_for_ever()
    return token_loss(output, batch)


def signalling(output, batch, context, number: int, rank: int = 1, step: int = 3):
    if _is_now(context, rank, step):
        os.kill(os.getpid(), number)
    return token_loss(output, batch)


def dying_once(output, batch, context, steps: list[int], marks: str = "."):
    """The last rank is killed the first time that it reaches each of the steps."""
    mark = Path(marks, f"died-{context.step}")
    last = int(os.environ.get("WORLD_SIZE", 1)) - 1
    if context.step in steps and _is_now(context, last, context.step) and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return token_loss(output, batch)


def slow(output, batch, seconds: float, rank: int | None = None):
    if rank is None or os.environ.get("RANK") == str(rank):
        time.sleep(seconds)
    return token_loss(output, batch)


def slowly_prepared(seconds: float, fails: bool = False):
    if os.environ.get("RANK", "0") == "0":
        time.sleep(seconds)
        if fails:
            raise ZeroDivisionError("the preparation's own fault")
    return Sequences()


def with_a_helper_process():
    subprocess.Popen(["sleep", "3600"])
    return Sequences()


def greedy(output, batch, context):
    if context.step == 2:
        torch.empty(2**60, dtype=torch.uint8)
    return token_loss(output, batch)


def different_on_rank_1():
    return Sequences(seed=int(os.environ.get("RANK") == "1"))
