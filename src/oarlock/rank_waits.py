"""Marks the functions in which a rank blocks until other ranks arrive.

When a job hangs, the watchdog has to tell the rank that is behind from the ranks that wait for it.
The watchdog does so by looking up the innermost Python frame of the training thread (see
`watchdog.stacks`) among the marked functions, so a mark adds no work to a step. PyTorch's blocking
collectives need no mark. Mark a function that itself calls `Work.wait()`, or that blocks on another
rank in some other way.
"""

from collections.abc import Callable
from types import CodeType
from typing import TypeVar

Function = TypeVar("Function", bound=Callable[..., object])

_MARKED: set[CodeType] = set()


def waits_for_ranks(function: Function) -> Function:
    """Marks a function whose own body mostly waits for other ranks, and returns it unwrapped."""
    _MARKED.add(function.__code__)
    return function


def is_marked(code: CodeType) -> bool:
    """Returns whether the code belongs to a function that `waits_for_ranks` has marked."""
    return code in _MARKED
