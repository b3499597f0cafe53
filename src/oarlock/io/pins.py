"""Pins values that a run looks up in the outside world, so that a resume sees the same ones.

An example is the commit that a model's name on the Hub stands for. The values are saved in each
checkpoint, and put back before the resumed run builds its data and its model.
"""

from collections.abc import Callable, Mapping

from oarlock import secrets

values: dict[str, str] = {}
"""The pinned values of the current run, by name."""


def pinned(name: str, look_up: Callable[[], str]) -> str:
    """Returns the result of `look_up` at a run's first start, and that same value at every resume.

    Each checkpoint holds the value under `name`. Call this while the run builds its data or its
    model.
    """
    if name not in values:
        values[name] = look_up()
    return values[name]


def restore(saved: Mapping[str, str]) -> None:
    """Replaces the pinned values with those of a checkpoint. A new run passes an empty mapping."""
    values.clear()
    values.update({secrets.resolve_references(name): value for name, value in saved.items()})
