"""A plain loop with the model and the settings of nanoGPT's CPU run. It imports only PyTorch.

It evaluates every 100 steps near the end, and stops once the loss is low enough.
"""

import argparse
import json
import math
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

DEPTH = 4
HEADS = 4
WIDTH = 128
LENGTH = 64
BATCH = 12
STEPS = 2000
WARMUP = 100
HIGHEST_RATE = 1e-3
LOWEST_RATE = 1e-4
EVALUATIONS = range(1700, STEPS, 100)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = (nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(self.first_norm(x)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                writes = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * DEPTH) if writes else 0.02)

    def forward(self, tokens):
        x = self.layers(self.embed(tokens) + self.places.weight[: tokens.shape[1]])
        return F.linear(self.norm(x), self.embed.weight)


def splits(path):
    """The first 90% of the characters and the rest, as their numbers in sorted order."""
    codes = bytearray(Path(path).read_bytes().decode("utf-8-sig").encode("utf-32-le"))
    known, tokens = torch.frombuffer(codes, dtype=torch.int32).unique(return_inverse=True)
    return len(known), *tokens.tensor_split([int(0.9 * len(tokens))])


@torch.no_grad()
def validation_loss(model, tokens):
    """Of every character but the first, in consecutive windows."""
    labels = F.pad(tokens[1:], (0, -(len(tokens) - 1) % LENGTH), value=-100).view(-1, LENGTH)
    inputs = F.pad(tokens[:-1], (0, -(len(tokens) - 1) % LENGTH)).view(-1, LENGTH)
    total = sum(
        F.cross_entropy(model(some).flatten(0, 1), wanted.flatten(), reduction="sum").double()
        for some, wanted in zip(inputs.split(32), labels.split(32), strict=True)
    )
    return total.item() / (len(tokens) - 1)


def rate_at(step):
    if step <= WARMUP:
        return HIGHEST_RATE * step / (WARMUP + 1)
    height = (1 + math.cos(math.pi * (step - 1 - WARMUP) / (STEPS - WARMUP))) / 2
    return LOWEST_RATE + (HIGHEST_RATE - LOWEST_RATE) * height


def train(path, device, seed, steps):
    """Yields a record for each evaluation."""
    torch.manual_seed(seed)
    vocabulary, training, validation = splits(path)
    model = GPT(vocabulary).to(device)
    windows = training.unfold(0, LENGTH + 1, 1)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(1, steps + 1):
        rows = windows[torch.randint(len(windows), (BATCH,))].to(device)
        F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step)
        optimizer.step()
        optimizer.zero_grad()
        if step in EVALUATIONS or step == steps:
            if device != "cpu":
                torch.accelerator.synchronize()
            start = time.monotonic()
            record = {"step": step, "loss": validation_loss(model, validation.to(device))}
            yield record | {"tokens": len(validation) - 1, "took": time.monotonic() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("records", help="the JSON Lines file to write")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=STEPS, help="cuts the run short")
    parser.add_argument("--loss", type=float, default=1.88)
    given = parser.parse_args()
    with open(given.records, "w", buffering=1) as file:
        for record in train(given.text, given.device, given.seed, given.steps):
            print(json.dumps(record | {"split": "validation"}), file=file)
            if record["loss"] <= given.loss:
                break


if __name__ == "__main__":
    main()
