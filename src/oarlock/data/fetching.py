"""Gets samples from a dataset that has only `__getitem__`, at little cost for each."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from oarlock.random.seeds import python_and_numpy_rng_state, seed_generators, seed_torch

_LEAST_FOR_A_SHORTCUT = 8


class OneByOne:
    """Gives what seeding all global generators before each sample would.

    Python's and NumPy's are slow to seed, and few datasets draw from them. Their states show when
    one has, and from then on they are seeded too.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._draws = False

    def fetch(self, indices: Sequence[int], first_seed: int) -> list[Any]:
        samples: list[Any] = []
        if not self._draws and len(indices) >= _LEAST_FOR_A_SHORTCUT:
            # The last is seeded in full, because `data.collate` draws on from there.
            samples = self._while_none_draws(indices[:-1], first_seed)
        for number in range(len(samples), len(indices)):
            seed_generators(first_seed + number)
            samples.append(self._dataset[indices[number]])
        return samples

    def _while_none_draws(self, indices: Sequence[int], first_seed: int) -> list[Any]:
        seed_generators(first_seed)
        untouched = python_and_numpy_rng_state()
        dataset = self._dataset
        with _noting_rewinds() as rewinds:
            samples = [dataset[indices[0]]]
            if not rewinds and python_and_numpy_rng_state() == untouched:
                for seed, index in enumerate(indices[1:], first_seed + 1):
                    seed_torch(seed)
                    samples.append(dataset[index])
                if not rewinds and python_and_numpy_rng_state() == untouched:
                    return samples
        self._draws = True
        return samples[:1]


@contextlib.contextmanager
def _noting_rewinds() -> Iterator[list[Any]]:
    """A dataset may draw, and then put the generator back as it was."""
    rewinds: list[Any] = []
    plain = random.setstate, np.random.set_state

    def noting(rewind: Callable[[Any], Any], state: Any) -> None:
        rewinds.append(rewind(state))

    random.setstate, np.random.set_state = (functools.partial(noting, each) for each in plain)
    try:
        yield rewinds
    finally:
        random.setstate, np.random.set_state = plain


def is_columns(dataset: Any) -> bool:
    """Whether it is PyTorch's own `TensorDataset`, or a part of one."""
    if type(dataset) is Subset:
        return is_columns(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(tensor) is Tensor and tensor.layout == torch.strided for tensor in dataset.tensors
    )


def rows_of(dataset: Any, indices: Sequence[int]) -> list[Tensor]:
    """What collating those samples of such a dataset gives."""
    if type(dataset) is Subset:
        return rows_of(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    rows = torch.tensor(indices, device="cpu")
    # Indexing a GPU's tensor with the host's would wait for the GPU.
    return [
        tensor[rows.to(tensor.device, non_blocking=True)].contiguous() for tensor in dataset.tensors
    ]
