"""Says from which lines of the user's code a draw is made, in eager and in compiled code.

The lines tell a module's draws apart, so that a branch which is seldom taken is not mistaken for
another one. They serve only to look up a `BatchDim`, and never go into a key.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch

from oarlock.compat import interception
from oarlock.random.batch_dims import END_OF_LINES, Lines

_DEPTH = 4
_OARLOCK = Path(__file__).parents[1]
_TORCH = Path(torch.__file__).parent

Role = Literal["user", "hidden", "end"]
# The first path that fits a file counts. The lines end where a recomputation would begin.
_ROLES: tuple[tuple[str, Role], ...] = (
    (f"{_OARLOCK}/random/keys.py", "end"),
    (f"{_OARLOCK}/engine/whole_batch/", "hidden"),
    (f"{_OARLOCK}/engine/independence/writes.py", "hidden"),
    (f"{_OARLOCK}/engine/", "end"),
    (f"{_OARLOCK}/inference/", "end"),
    (f"{_OARLOCK}/nn/", "user"),
    (f"{_OARLOCK}/text/", "user"),
    (f"{_OARLOCK}/", "hidden"),
    (f"{_TORCH}/utils/checkpoint.py", "end"),
    (f"{_TORCH}/autograd/", "end"),
    (f"{_TORCH}/", "hidden"),
)


def calling_lines() -> Lines:
    """Returns the innermost lines of the user's code that are running."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_lines()
    return _user_lines(_running_frames())


@interception.constant_in_graph
def _traced_lines() -> Lines:
    return _user_lines(interception.traced_frames())


def _running_frames() -> Iterator[tuple[str, int]]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if _role_of(file) != "hidden":  # Finding a frame's line takes time.
            yield file, frame.f_lineno
        frame = interception.caller_of(frame)
    yield f"{_TORCH}/autograd/", 0  # A thread of the backward pass has no frame of the engine.


def _user_lines(frames: Iterable[tuple[str, int]]) -> Lines:
    lines = []
    for file, line in frames:
        role = _role_of(file)
        if role == "user":
            lines.append(f"{file}:{line}")
        if role == "end" or len(lines) == _DEPTH:
            return (*lines, END_OF_LINES)
    return tuple(lines)


@functools.cache
def _role_of(file: str) -> Role:
    return next((role for path, role in _ROLES if file.startswith(path)), "user")
