"""What a run takes from the outside world at its first start, and keeps at every resume."""

from collections.abc import Callable, Mapping

from oarlock import secrets

values: dict[str, str] = {}
"""Those of the current run."""


def pinned(name: str, look_up: Callable[[], str]) -> str:
    """A value that is looked up at a run's first start, and is the same at every resume.

    Each checkpoint holds it under `name`. Call this while the run builds its data or its model.
    """
    if name not in values:
        values[name] = look_up()
    return values[name]


def restore(saved: Mapping[str, str]) -> None:
    """Starts a run with a checkpoint's values, or with none."""
    values.clear()
    values.update({secrets.resolve_references(name): value for name, value in saved.items()})
