"""Records where a stream is, so that a resume need not read all that came before.

A stream's own `state_dict` may be inexact: that of `datasets` leaves out a shuffle buffer, for one.
So a bookmark lies a few samples back, and has their digest. A resume reads those again, and trusts
the state only if it gives the same samples.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from oarlock import compat
from oarlock.data.digest import DigestSummary
from oarlock.data.sources import has_state_methods

_PLAIN = (bool, int, float, str, bytes, type(None), Tensor, np.ndarray)


class Bookmark(NamedTuple):
    """The latest samples that have been read from a stream, or from one lane of it.

    Attributes:
        start: The number of samples before them.
        stop: The number of samples up to their end.
        summary: Their digest.
        state: What is needed to read on from `start`, or None if that is not known.
    """

    start: int
    stop: int
    summary: DigestSummary
    state: Any


Bookmarks = dict[Any, Any]
"""The fields of a `Bookmark` for each lane's number, as a checkpoint holds them."""


def merge_bookmarks(by_rank: list[Bookmarks]) -> Bookmarks:
    """Returns the furthest bookmark of each lane. A rank that does not read one has an old one."""
    merged: Bookmarks = {}
    for key, value in (item for bookmarks in by_rank for item in bookmarks.items()):
        if key not in merged or (isinstance(value, list) and value[0] > merged[key][0]):
            merged[key] = value
    return merged


def position_of(stream: Any) -> Any:
    """Returns a copy of a stream's own state, or None if it has none that can be saved."""
    if not has_state_methods(stream):
        return None
    state = stream.state_dict()
    is_plain = all(isinstance(leaf, _PLAIN) for leaf in compat.tree_leaves(state))
    return copy.deepcopy(state) if is_plain else None


def opened_at(stream: Any, state: Any) -> Any:
    """Returns a copy of a stream that goes on from a state.

    The stream itself is left alone, because many would begin every later epoch there too.
    """
    reopened = copy.deepcopy(stream)
    reopened.load_state_dict(copy.deepcopy(state))
    return reopened
