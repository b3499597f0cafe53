"""The `lm` workload as one would write it by hand: an eager model under DDP."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import Stopwatch, peak_megabytes
from oarlock.launchers import STORE_FILE
from oarlock.mesh.meeting import stay_on_loopback

DEPTH, WIDTH, HEADS, HIDDEN, VOCABULARY, LENGTH, BATCH = 4, 256, 4, 768, 8192, 256, 16
WARMUP = 2


class Tokens:
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.rows = torch.randint(VOCABULARY, (4096, LENGTH + 1), generator=generator)

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        rows = self.rows[indices]
        return {"tokens": rows[:, :-1].contiguous(), "labels": rows[:, 1:].contiguous()}


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        h = self.first_norm(x)
        q, k, v = (
            f(h).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        size = WIDTH // HEADS
        angles = torch.arange(LENGTH)[:, None] * 1e4 ** -(torch.arange(0, size, 2) / size)
        # Not buffers, which DDP would broadcast at every step.
        self.cos, self.sin = angles.cos().to(device), angles.sin().to(device)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.head(self.norm(x))


def eager_ddp(steps, precision, kind):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, rank)
    if kind != "cpu":
        torch.accelerator.set_device_index(rank)
    stay_on_loopback()
    backend, store = dist.get_default_backend_for_device(device), os.environ[STORE_FILE]
    dist.init_process_group(
        backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks
    )
    model = nn.parallel.DistributedDataParallel(Llama(device).to(device))
    optimizer, data, watch = torch.optim.AdamW(model.parameters()), Tokens(), Stopwatch(WARMUP)
    for step in range(WARMUP + steps):
        batch = data.__getitems__(
            [n % len(data) for n in range(step * BATCH + rank, (step + 1) * BATCH, ranks)]
        )
        with torch.autocast(kind, torch.bfloat16, enabled=precision == "bf16"):
            logits = model(batch["tokens"].to(device))
            loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].to(device).flatten())
        del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 in (WARMUP, WARMUP + steps):
            loss.item()  # Waits for the device.
        watch.tick()
    dist.destroy_process_group()
    return figures(watch, model, kind)


def figures(watch, model, kind):
    megabytes = (
        peak_megabytes() if kind == "cpu" else torch.accelerator.max_memory_allocated() / 2**20
    )
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return {"seconds": watch.seconds_per_step(), "MiB": megabytes, "parameters": parameters}
