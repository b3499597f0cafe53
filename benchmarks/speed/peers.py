"""The peers. Each trains a `Problem`, as it comes or tuned."""

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.speed import llama, rank


def by_hand(problem, tuned):
    with rank.joined(problem.kind, tuned, problem.precision) as device:
        model = nn.parallel.DistributedDataParallel(problem.model().to(device))
        optimizer = torch.optim.AdamW(model.parameters(), **problem.adamw)
        data, meter = problem.dataset(), problem.meter()
        for step in range(meter.total):
            rows = range(step * problem.batch, (step + 1) * problem.batch)
            batch = data.__getitems__(list(rows[dist.get_rank() :: dist.get_world_size()]))
            with torch.autocast(problem.kind, torch.bfloat16, problem.precision == "bf16"):
                logits = model(batch["tokens"].to(device))
                loss = llama.cross_entropy(logits, batch["labels"].to(device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), problem.clip)
            optimizer.step()
            optimizer.zero_grad()
            meter.tick(loss)
    return meter.figures()
