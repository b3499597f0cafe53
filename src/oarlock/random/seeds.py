"""Derives keys on the host, and seeds, saves and compares the global random generators.

The global generators are those of Python, NumPy and PyTorch, from which users' datasets and models
draw when they do not use a `Context`.
"""

import functools
import hashlib
import random
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

# These are bound now, because a pass replaces them, and would take their use for the model's.
_get_python_state = random.getstate
_set_python_state = random.setstate
_get_numpy_state = np.random.get_state
_set_numpy_state = np.random.set_state


def derive_key(*parts: object) -> int:
    """Hashes numbers and names into a 64-bit key, which is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def mix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hashes 64-bit integers with SplitMix64's finaliser.

    That is a bijection in which every input bit reaches every output bit.
    """
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def keys_for(key: int, numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Derives a 64-bit key for each number, such as a sample's position, from a parent key."""
    return mix64(mix64(numbers.astype(np.uint64)) + np.uint64(key))


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seeds Python, NumPy and PyTorch, at a fraction of the cost of `torch.manual_seed`."""
    seed_python_and_numpy(seed)
    seed_torch(seed, device)


def seed_python_and_numpy(seed: int) -> None:
    """Seeds the global generators of Python and NumPy."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_for_place(seed: int, device: torch.device, *place: object) -> None:
    """Seeds the global generators from a run's seed and a `place` in it, such as `("step", 7)`.

    The same point in a run always gets the same seed, so checkpoints need not hold the generators'
    state.
    """
    seed_generators(derive_key(seed, *place) >> 1, device)  # It must fit a signed 64-bit integer.


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """Seeds PyTorch's generators for the host and the device, which defaults to any GPU in use."""
    torch.default_generator.manual_seed(seed)
    if device is None and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())
    if device is not None and device.type != "cpu":
        _device_generator(device).manual_seed(seed)


def snapshot_generators(device: torch.device) -> Callable[[], None]:
    """Returns a function that restores the global generators to their present states."""
    python_state = _get_python_state()
    numpy_state = _get_numpy_state()
    restore_torch = snapshot_torch_generators(device)

    def restore() -> None:
        _set_python_state(python_state)
        _set_numpy_state(numpy_state)
        restore_torch()

    return restore


def snapshot_torch_generators(device: torch.device) -> Callable[[], None]:
    """Does what `snapshot_generators` does, for PyTorch's generators alone."""
    states = [(generator, generator.get_state()) for generator in _torch_generators(device)]

    def restore() -> None:
        for generator, state in states:
            generator.set_state(state)

    return restore


def torch_generator_states(device: torch.device) -> list[bytes]:
    """Returns the states of PyTorch's global generators, in a form to compare."""
    return [generator.get_state().numpy().tobytes() for generator in _torch_generators(device)]


def generator_fingerprint(device: torch.device) -> int:
    """Returns a hash that changes whenever something draws from a global generator."""
    return hash((python_and_numpy_rng_state(), *torch_generator_states(device)))


def python_and_numpy_rng_state() -> object:
    """Returns the state of Python's and NumPy's global generators, in a form to compare or hash."""
    _, numpy_words, numpy_position, *_ = _get_numpy_state()
    return _get_python_state(), np.asarray(numpy_words).tobytes(), numpy_position


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    return [torch.default_generator, _device_generator(device)]


@functools.cache
def _device_generator(device: torch.device) -> torch.Generator:
    return torch.get_device_module(device).default_generators[device.index]
