"""Python's garbage collector, run at the same step on all ranks so that none stalls the others."""

import contextlib
import gc
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def pause_gc_for_imports() -> Iterator[None]:
    """What imports make will last. Searching it would be a quarter of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def collect_garbage_every(period: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step."""
    was_enabled = gc.isenabled()
    is_frozen = False

    def after_step(number: int) -> None:
        nonlocal is_frozen
        if not is_frozen or number % period == 0:
            gc.collect()
        if not is_frozen:
            gc.freeze()  # What has survived a step will last, and need not be searched again.
            is_frozen = True

    gc.disable()
    try:
        yield after_step
    finally:
        gc.unfreeze()
        if was_enabled:
            gc.enable()
