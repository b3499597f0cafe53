"""Trains one model from the same ds_config files under Oarlock and DeepSpeed, and compares.

Both run on 2 CPU ranks that meet through a file and talk on loopback. DeepSpeed uses its own Adam
kernels, which it compiles on first use.
"""

import argparse
import contextlib
import functools
import io
import json
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import oarlock
from oarlock.launch.local import run_on_ranks

RANKS = 2
STEPS = 40
WORDS = 32
LENGTH = 8
# For losses, and for rates as a share of the highest.
LIMIT = 1e-4
RATE_LIMIT = 1e-12

BASE = {
    "train_batch_size": 24,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 0.3,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e4, "allgather_bucket_size": 5e4},
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 0.01, "betas": [0.8, 0.95], "weight_decay": 0.2},
    },
}


def _scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


def _optimizer(name, **params):
    return {"optimizer": {"type": name, "params": params}, "zero_allow_untested_optimizer": True}


def _zero(stage, **more):
    return {"zero_optimization": BASE["zero_optimization"] | {"stage": stage, **more}}


CASES = {
    "constant rate": {},
    "WarmupLR, log": _scheduler(
        "WarmupLR", warmup_min_lr=1e-3, warmup_max_lr=0.02, warmup_num_steps=10
    ),
    "WarmupLR, linear": _scheduler("WarmupLR", warmup_num_steps=10, warmup_type="linear"),
    "WarmupDecayLR": _scheduler(
        "WarmupDecayLR",
        warmup_min_lr=1e-3,
        warmup_max_lr=0.02,
        warmup_num_steps=8,
        total_num_steps=35,
    ),
    "WarmupCosineLR": _scheduler(
        "WarmupCosineLR",
        warmup_min_ratio=0.1,
        warmup_num_steps=8,
        cos_min_ratio=0.2,
        total_num_steps=35,
    ),
    "OneCycle": _scheduler(
        "OneCycle",
        cycle_min_lr=2e-3,
        cycle_max_lr=0.02,
        cycle_first_step_size=10,
        cycle_second_step_size=15,
        cycle_second_stair_count=4,
        decay_step_size=5,
        decay_lr_rate=0.5,
        decay_mom_rate=0.01,
    ),
    "LRRangeTest": _scheduler(
        "LRRangeTest",
        lr_range_test_min_lr=2e-3,
        lr_range_test_step_size=7,
        lr_range_test_staircase=True,
    ),
    # DeepSpeed cannot give a ZeRO optimizer to one of PyTorch's schedulers.
    "ZeRO-0, StepLR": _zero(0) | _scheduler("StepLR", step_size=9, gamma=0.5),
    "adam_w_mode off": _optimizer("Adam", lr=0.01, weight_decay=0.01, adam_w_mode=False),
    "AdamW's defaults": _optimizer("AdamW", lr=0.02),
    "torch_adam": _optimizer("Adam", lr=0.02, torch_adam=True),
    # Adam would hide a wrong scale of the gradients.
    "SGD, no clipping": _optimizer("SGD", lr=0.3, momentum=0.8, weight_decay=0.01)
    | {"gradient_clipping": 0},
    "SGD, default clipping": _optimizer("SGD", lr=0.3) | {"gradient_clipping": None},
    "batch for each rank": {"train_batch_size": None},
    "ZeRO-1": _zero(1),
    "ZeRO-3": _zero(3),
    "optimizer offload": _zero(2, offload_optimizer={"device": "cpu"}),
}
# Each is a mistake that a translation could make, and has to show.
CONTROLS = [
    ("constant rate", "clip=null"),
    ("constant rate", "optimizer.type=adam"),
    ("AdamW's defaults", "optimizer.weight_decay=0.01"),
    ("SGD, default clipping", "clip=null"),
    ("WarmupLR, log", "schedule.warmup_num_steps=11"),
]


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(WORDS, 16),
        nn.Flatten(),
        nn.Linear(16 * LENGTH, 64),
        nn.LayerNorm(64),
        nn.GELU(),
        nn.Linear(64, WORDS),
    )


def samples():
    words = torch.randint(WORDS, (24 * STEPS, LENGTH), generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(words, words[:, :3].amax(1))


def loss(logits, batch):
    return F.cross_entropy(logits, batch[1])


def under_oarlock(file, *overrides):
    run = oarlock.train(
        None,
        *overrides,
        model=build_model(),
        task=loss,
        data={"train": samples(), "shuffle": False},
        steps=STEPS,
        ds_config=file,
        runtime={"device": "cpu"},
        out=file.parent / "run",
        overwrite=True,
    )
    return [(step.loss, step.lr) for step in run]


def under_deepspeed(file):
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Its all-reduce through shared memory spins, which is very slow on a busy machine.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = build_model()
    data = samples()
    figures = []
    engine = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=str(file), dist_init_required=False
    )[0]
    passes = engine.gradient_accumulation_steps()
    micro = engine.train_micro_batch_size_per_gpu()
    for step in range(STEPS):
        total = torch.zeros(())
        rate = engine.get_lr()[0]
        for number in range(passes):
            first = ((step * passes + number) * RANKS + dist.get_rank()) * micro
            batch = data[first : first + micro]
            value = loss(engine(batch[0]), batch)
            total += value.detach()
            engine.backward(value)
            engine.step()
        dist.all_reduce(total)
        figures.append((total.item() / passes / RANKS, rate))
    return figures


def compare(names, folder):
    """The titles of the cases that failed. DeepSpeed uses the process group that Oarlock made."""
    warnings.simplefilter("ignore")
    failures = []
    file = Path(folder, f"{os.environ['RANK']}.json")
    for name in names:
        config = {key: value for key, value in (BASE | CASES[name]).items() if value is not None}
        file.write_text(json.dumps(config))
        mistakes = [[], *([wrong] for case, wrong in CONTROLS if case == name)]
        with contextlib.redirect_stdout(io.StringIO()):
            runs = [under_oarlock(file, *wrong) for wrong in mistakes]
            theirs = torch.tensor(under_deepspeed(file), dtype=torch.float64)
        for wrong, ours in zip(mistakes, torch.tensor(runs, dtype=torch.float64), strict=True):
            in_loss, in_rate = (ours - theirs).abs().amax(0).tolist()
            in_rate /= theirs[:, 1].max().item()
            title = f"Control: {name}, with {wrong[0]}" if wrong else name
            if dist.get_rank() == 0:
                losses = f"{ours[0, 0]:.3f}, {ours[-1, 0]:.3f}"
                print(f"| {title} | {losses} | {in_loss:.1e} | {in_rate:.0e} |", flush=True)
            is_right = in_loss > LIMIT if wrong else in_loss < LIMIT and in_rate < RATE_LIMIT
            failures += [] if is_right else [title]
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {'; '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    os.environ["DS_ACCELERATOR"] = "cpu"
    print("| Case | First and last loss | Largest difference in loss | In rate |")
    print("|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        failures = run_on_ranks(functools.partial(compare, names, folder), RANKS, "spawn")[0]
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
