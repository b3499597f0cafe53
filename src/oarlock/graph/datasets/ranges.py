"""Reads many ranges of an array at once, such as the answers to each of a batch's questions."""

import numpy as np
from numpy.typing import NDArray


def expand_ranges(
    starts: NDArray[np.int64], stops: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Concatenates the ranges, and returns for each element its range's index and its value."""
    counts = stops - starts
    owners = np.arange(len(starts)).repeat(counts)
    starts_in_result = counts.cumsum() - counts
    return owners, np.arange(len(owners)) + (starts - starts_in_result)[owners]
