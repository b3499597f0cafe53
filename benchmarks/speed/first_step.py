"""A small MLP, and the bare script that trains it: alone, or under torchrun with DDP.

Oarlock's command takes its model, data and loss from this file too. It imports only PyTorch.
"""

import json
import os
import resource
import sys
import time

import torch
from torch import nn

BATCH = 64
STEPS = 3


def mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def digits():
    generator = torch.Generator().manual_seed(0)
    count = BATCH * STEPS
    images = torch.randn(count, 784, generator=generator)
    return torch.utils.data.TensorDataset(images, torch.randint(10, [count], generator=generator))


def noted_loss(logits, batch):
    """A rank's second note shows that its first step has finished, whoever runs the loop."""
    loss = nn.functional.cross_entropy(logits, batch[1])
    note = {"rank": int(os.environ.get("RANK", 0)), "loss": loss.item(), "time": time.time()}
    with open("notes.jsonl", "a") as notes:
        notes.write(json.dumps(note | {"MiB": _peak_megabytes()}) + "\n")
    return loss


def _peak_megabytes():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    with open("/proc/self/status") as status:
        return int(status.read().partition("VmHWM:")[2].split()[0]) / 2**10


def train(kind):
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, rank)
    torch.manual_seed(0)
    model = mlp().to(device)
    data = digits()
    if ranks > 1:
        if kind != "cpu":
            torch.accelerator.set_device_index(device)
        backend = torch.distributed.get_default_backend_for_device(device)
        meeting = f"file://{os.getcwd()}/store"  # noqa: PTH109
        torch.distributed.init_process_group(backend, meeting, rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    share = BATCH // ranks
    for start in range(rank * share, len(data), BATCH):
        batch = [field.to(device) for field in data[start : start + share]]
        optimizer.zero_grad()
        noted_loss(model(batch[0]), batch).backward()
        optimizer.step()
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1])
