"""The machine's speed at large matrix products, with all its cores or devices at work at once."""

import functools
import time

import torch
import torch.distributed as dist

from benchmarks.speed import rank, runner

_WINDOWS = 3
_SECONDS = 0.1


def matmul_peak(kind, precision, ranks, is_tiny=False):
    """FLOP/s over all ranks, in the best of some short windows, sizes and backends."""
    dtype = torch.bfloat16 if precision == "bf16" and not rank.lacks_bf16(kind) else torch.float32
    # Threads that share a product wait for each other, so each core gets its own.
    workers = torch.get_num_threads() if kind == "cpu" else ranks
    sizes = (512, 1024) if kind == "cpu" else (8192, 16384)
    work = functools.partial(_rates, kind, dtype, (128,) if is_tiny else sizes)
    rates = runner.on_ranks(work, workers, kind)
    return max(map(sum, zip(*rates, strict=True)))


def _products(size, dtype, device):
    left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
    yield lambda: torch.mm(left, right, out=out)
    yield lambda: torch.mm(left, right.T, out=out)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # PyTorch gives fp32 to MKL, which on some CPUs has half of oneDNN's speed.
        packed = torch.ops.mkldnn._reorder_linear_weight(right, size)
        yield lambda: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], "")


def _rates(kind, dtype, sizes):
    wait = (lambda: None) if kind == "cpu" else torch.accelerator.synchronize
    rates = []
    with rank.joined(kind, tuned=True) as device:
        torch.set_num_threads(1)
        for size in sizes:
            for product in _products(size, dtype, device):
                product()
                for _ in range(_WINDOWS):
                    wait()
                    dist.barrier()
                    count = 0
                    start = time.perf_counter()
                    while (seconds := time.perf_counter() - start) < _SECONDS:
                        product()
                        wait()
                        count += 1
                    rates.append(2 * size**3 * count / seconds)
    return rates
