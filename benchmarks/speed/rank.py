"""What every contender does alike within a rank: it joins the others, and is measured."""

import contextlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import peak_megabytes
from oarlock import compat
from oarlock.distributed import devices
from oarlock.distributed.launchers import FOLDER, STORE_FILE
from oarlock.distributed.process_groups import use_loopback_interface
from oarlock.settings import load_settings

_megabytes_at_start = 0.0


def note_memory_at_start():
    global _megabytes_at_start
    _megabytes_at_start = peak_megabytes()


def scratch():
    """A folder that the ranks share, and that ends with them."""
    return Path(os.environ[FOLDER])


def lacks_bf16(kind):
    return kind == "cpu" and not compat.cpu_has_fast_matmul(torch.bfloat16)


@contextlib.contextmanager
def joined(kind, tuned=False, precision="fp32"):
    """Gives a peer its device, its share of the cores and a process group.

    A tuned one also gets all that Oarlock sets for a process: the allocator's settings and, on a
    CPU without bf16 instructions, widened products.
    """
    number = int(os.environ["RANK"])
    ranks = int(os.environ["WORLD_SIZE"])
    device = devices.select_device(kind)
    use_loopback_interface()
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.FileStore(os.environ[STORE_FILE], ranks),
        rank=number,
        world_size=ranks,
        device_id=None if kind == "cpu" else device,
    )
    with contextlib.ExitStack() as stack:
        if tuned:
            stack.enter_context(devices.apply_process_settings(_settings(precision), device))
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        # Accelerate would otherwise choose again.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        yield device
    dist.destroy_process_group()


def _settings(precision):
    unused = {"model": torch.nn.Identity, "task": torch.nn.MSELoss, "data": {"train": list}}
    return load_settings(None, (), unused | {"batch.size": 1, "steps": 1, "precision": precision})


class Meter:
    """Call `tick` after each pass of `total` steps. The steps that warm up are not timed."""

    def __init__(self, kind, warmup, steps, passes=1):
        self._passes = passes
        self._of_passes = []
        self.total = warmup + steps
        self._kind = kind
        self._warmup = warmup
        self._losses = []
        self._edges = []
        self._megabytes = 0.0

    def tick(self, loss):
        """With the rank's mean loss: a tensor, a function that gives it, or None if it has none."""
        loss = loss.detach() if isinstance(loss, torch.Tensor) else loss
        if self._passes > 1:
            self._of_passes.append(loss)
            if len(self._of_passes) < self._passes:
                return
            loss = sum(self._of_passes) / self._passes
            self._of_passes = []
        # Reading it now would make a GPU wait.
        self._losses.append(_number(loss) if self._kind == "cpu" else loss)
        if len(self._losses) in (self._warmup, self.total):
            if self._kind == "cpu":
                self._megabytes = peak_megabytes() - _megabytes_at_start
            else:
                torch.accelerator.synchronize()
                allocated = torch.accelerator.max_memory_allocated() / 2**20
                self._megabytes = max(self._megabytes, allocated)
            self._edges.append((time.perf_counter(), time.process_time()))

    def figures(self):
        from torch._dynamo.utils import counters

        assert len(self._losses) == self.total, f"{len(self._losses)} steps, not {self.total}."
        steps = self.total - self._warmup
        wall, cpu = ((end - start) / steps for start, end in zip(*self._edges, strict=True))
        return {
            "seconds": wall,
            "CPU seconds": cpu,
            "MiB": self._megabytes,
            "steps": steps,
            "losses": [_number(loss) for loss in self._losses],
            "filled the cache": counters["inductor"]["fxgraph_cache_miss"] > 0,
        }


def _number(loss):
    return None if loss is None else float(loss() if callable(loss) else loss)
