"""Batches are loaded, and sent to the device, while earlier ones are computed."""

import os
import time
from pathlib import Path

import pytest
import torch
from support.models import Points, regression_settings

import oarlock
from oarlock.data.transfer import to_device

BATCH = 2


class Noting(Points):
    """Leaves a file for each batch that it reads."""

    def __getitem__(self, index):
        Path(f"read-{index // BATCH}-by-{os.getpid()}").touch()
        return super().__getitem__(index)


def batches_read():
    return {int(file.name.split("-")[1]) for file in Path().glob("read-*")}


@pytest.mark.parametrize(("workers", "prefetch"), [(0, 2), (1, 2), (2, 3)])
def test_workers_read_as_far_ahead_as_asked_while_the_loop_is_busy(workers, prefetch):
    data = {"train": Noting, "shuffle": False, "workers": workers, "prefetch": prefetch}
    settings = regression_settings(data=data, steps=20, batch={"size": BATCH})
    ahead = workers * prefetch
    deadline = time.monotonic() + 60
    for step in oarlock.train(out="run", **settings):
        last = step.number + ahead - 1
        while last not in batches_read() and time.monotonic() < deadline:
            time.sleep(0.01)
        if step.number == 1:
            for file in Path().glob("read-*"):  # The fingerprint has read here and there.
                file.unlink()
            continue
        assert max(batches_read(), default=None) == last
        if step.number == 8:
            break
    assert any(Path().glob(f"read-*-by-{os.getpid()}")) == (not workers)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_a_pinned_batch_is_whole_when_a_busy_gpu_reads_it():
    device = torch.device("cuda", 0)
    sums = []
    busy = torch.ones(4096, 4096, device=device)
    for number in range(20):
        batch = to_device(torch.full((1 << 20,), number).pin_memory(), device, torch.float32)
        busy @ busy
        sums.append(batch.sum())
    assert torch.stack(sums).tolist() == [number << 20 for number in range(20)]
