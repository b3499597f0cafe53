"""Controls when Python's garbage collector runs."""

import contextlib
import gc
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def pause_gc_for_imports() -> Iterator[None]:
    """Turns the collector off during slow imports, and then calls `gc.freeze`.

    The objects that imports create last as long as the process, so no later collection needs to
    scan them. With the collector on, scanning them takes a quarter of the imports' time.
    """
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
    """Replaces automatic collection by a function to call with the number of each finished step.

    All ranks then collect at the same steps, so that no rank stalls the others on its own.
    """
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
