"""Keys made on the host, and the seeding of the global generators."""

import functools
import hashlib
import random
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray


def derive_key(*parts: object) -> int:
    """A 64-bit key from numbers and names, the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def mix64(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A bijection in which every input bit reaches every output bit (SplitMix64's finaliser)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def keys_for(key: int, numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
    """One 64-bit key for each number."""
    return mix64(mix64(numbers.astype(np.uint64)) + np.uint64(key))


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seeds Python, NumPy and PyTorch, at a fraction of the cost of `torch.manual_seed`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """Seeds the generators of the host and of the device, which by default is any GPU in use."""
    torch.default_generator.manual_seed(seed)
    if device is None and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())
    if device is not None and device.type != "cpu":
        _device_generator(device).manual_seed(seed)


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([] if device.type == "cpu" else [_device_generator(device)])]


def snapshot_generators(device: torch.device) -> Callable[[], None]:
    """A function that puts the global generators back as they are now."""
    pythons = random.getstate()
    numpys = np.random.get_state()
    states = [(generator, generator.get_state()) for generator in _generators(device)]

    def restore() -> None:
        random.setstate(pythons)
        np.random.set_state(numpys)
        for generator, state in states:
            generator.set_state(state)

    return restore


def generator_fingerprint(device: torch.device) -> int:
    """Changes whenever something draws from a global generator."""
    states = [generator.get_state().numpy().tobytes() for generator in _generators(device)]
    return hash((python_and_numpy_rng_state(), *states))


def python_and_numpy_rng_state() -> object:
    """That of Python's and NumPy's global generators."""
    _, numpy_words, numpy_place, *_ = np.random.get_state()
    return random.getstate(), np.asarray(numpy_words).tobytes(), numpy_place


@functools.cache
def _device_generator(device: torch.device) -> torch.Generator:
    return torch.get_device_module(device).default_generators[device.index]
