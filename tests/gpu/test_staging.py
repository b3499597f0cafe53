"""A save pins no more of the host's memory than the state takes."""

import pytest
import torch

from oarlock import compat
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.staging import HostStager
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import ShardPiece, local_shard
from oarlock.settings import Settings

PAGE = 4096


class PinnedBytes(compat.TorchDispatchMode):
    """Counts as PyTorch's allocator does: up to the next power of two, and nothing given back."""

    total = 0

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        result = call(*args, **(kwargs or {}))
        if (kwargs or {}).get("pin_memory"):
            self.total += 1 << (result.nbytes - 1).bit_length()
        return result


@pytest.fixture
def stage():
    return HostStager(Mesh(Settings.model_construct()))


def state_of(rows):
    """Its rows are larger than a page, and its types have every width."""
    return {
        "stack": torch.randn(rows, 37, 101, dtype=torch.float64, device="cuda"),
        "transposed": torch.randn(301, 53, device="cuda").T,
        "half": torch.randn(7001, device="cuda").bfloat16(),
        "scalar": torch.tensor(True, device="cuda"),
    }


def assert_holds(staged, state):
    wholes = {key: torch.zeros_like(tensor, device="cpu") for key, tensor in state.items()}
    for key, _, offsets, copy in staged:
        ShardPiece(offsets, copy).view_in(wholes[key]).copy_(copy)
    assert sum(entry.copy.numel() for entry in staged) == sum(map(torch.numel, state.values()))
    torch.testing.assert_close(wholes, state, rtol=0, atol=0, check_device=False)


def test_the_pinned_memory_is_the_largest_state_so_far(stage):
    largest = 0
    with PinnedBytes() as pinned:
        for rows in (7, 7, 8, 3, 20):
            state = state_of(rows)
            staged = stage.fill(Snapshot({}, {key: local_shard(t) for key, t in state.items()}))
            assert_holds(staged, state)
            assert all(entry.copy.is_pinned() for entry in staged)
            largest = max(largest, sum(tensor.nbytes for tensor in state.values()))
            assert largest <= pinned.total < largest + PAGE


def test_what_is_on_the_host_already_is_not_pinned(stage):
    state = {"table": torch.randn(1000, 64), "step": torch.ones((), device="cuda")}
    with PinnedBytes() as pinned:
        staged = stage.fill(Snapshot({}, own=state))
    assert_holds(staged, state)
    assert pinned.total == PAGE
