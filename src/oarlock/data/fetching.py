"""Two fast paths for getting samples from a dataset that has only `__getitem__`.

`SampleFetcher` avoids most of the cost of seeding the global generators before each sample.
`index_tensor_dataset` takes a whole batch from a `TensorDataset` with one index operation.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from oarlock.patching import Patch, Patches
from oarlock.random.seeds import python_and_numpy_rng_state, seed_generators, seed_torch

# For a smaller micro-batch, comparing the generators' states costs more than it saves.
_MIN_SAMPLES_FOR_FAST_PATH = 8


class SampleFetcher:
    """Gets samples exactly as if all the global generators were seeded before each one.

    Python's and NumPy's generators are slow to seed, and few datasets draw from them. So at first
    only PyTorch's is seeded for each sample. If the states of the other two show that the dataset
    has drawn from them, those samples are fetched again, and from then on all three are seeded.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._needs_all_generators = False

    def fetch(self, indices: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        """Returns the samples at `indices`, each read with its own of the `seeds`."""
        samples: list[Any] = []
        if not self._needs_all_generators and len(indices) >= _MIN_SAMPLES_FOR_FAST_PATH:
            # All generators are seeded for the last sample, because `data.collate` may draw random
            # numbers from the state that this sample leaves.
            samples = self._fetch_seeding_only_torch(indices[:-1], seeds)
        for number in range(len(samples), len(indices)):
            seed_generators(seeds[number])
            samples.append(self._dataset[indices[number]])
        return samples

    def _fetch_seeding_only_torch(self, indices: Sequence[int], seeds: Sequence[int]) -> list[Any]:
        """Fetches the samples, reseeding only PyTorch's generator after the first sample.

        If the dataset turns out to use Python's or NumPy's generator, only the first sample was
        seeded correctly, and only that sample is returned.
        """
        seed_generators(seeds[0])
        initial_state = python_and_numpy_rng_state()
        dataset = self._dataset
        with _record_state_resets() as resets:
            samples = [dataset[indices[0]]]
            if not resets and python_and_numpy_rng_state() == initial_state:
                for seed, index in zip(seeds[1:], indices[1:], strict=False):
                    seed_torch(seed)
                    samples.append(dataset[index])
                if not resets and python_and_numpy_rng_state() == initial_state:
                    return samples
        self._needs_all_generators = True
        return samples[:1]


@contextlib.contextmanager
def _record_state_resets() -> Iterator[list[object]]:
    """Yields a list that grows whenever the state of Python's or NumPy's generator is set.

    A dataset may draw and then restore the state, which comparing the states would not show.
    """
    resets: list[object] = []

    def record(set_state: Callable[..., object], state: object) -> None:
        resets.append(set_state(state))

    patches = [
        Patch(random, "setstate", functools.partial(record, random.setstate)),
        Patch(np.random, "set_state", functools.partial(record, np.random.set_state)),
    ]
    with Patches(patches):
        yield resets


def is_tensor_dataset(dataset: object) -> bool:
    """Returns whether this is exactly a `TensorDataset` of dense tensors, or a `Subset` of one."""
    if type(dataset) is Subset:
        return is_tensor_dataset(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(tensor) is Tensor and tensor.layout == torch.strided for tensor in dataset.tensors
    )


def index_tensor_dataset(dataset: Any, indices: Sequence[int]) -> list[Tensor]:
    """Returns the collated batch at `indices`. The dataset must pass `is_tensor_dataset`."""
    if type(dataset) is Subset:
        inner_indices = [int(dataset.indices[index]) for index in indices]
        return index_tensor_dataset(dataset.dataset, inner_indices)
    rows = torch.tensor(indices, device="cpu")
    # Indexing a GPU tensor with a CPU tensor would wait for the GPU.
    return [
        tensor[rows.to(tensor.device, non_blocking=True)].contiguous() for tensor in dataset.tensors
    ]
