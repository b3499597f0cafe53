"""What `layout_independent` costs: BERT and a ResNet by default, against the same without it."""

import argparse
import functools
import logging
import tempfile
import time

import torch

import oarlock
from benchmarks.harness import Stopwatch, interleaved, peak_megabytes, ratio, spread
from oarlock.distributed.devices import device_type

_WARMUP = 2


def _bert(samples):
    """BERT-small with its default dropout, on masked language modelling of 128 tokens."""
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    config = transformers.BertConfig(num_hidden_layers=4, **sizes)
    tokens = torch.randint(config.vocab_size, (samples, 128))
    labels = tokens.masked_fill(torch.rand(tokens.shape) > 0.15, -100)
    data = [
        {"input_ids": row, "labels": scored} for row, scored in zip(tokens, labels, strict=True)
    ]
    return functools.partial(transformers.BertForMaskedLM, config), data


def _resnet(samples):
    """ResNet-18 on pictures of 224 by 224 pixels."""
    import transformers

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
    data = [{"pixel_values": torch.randn(3, 224, 224), "labels": n} for n in range(samples)]
    return functools.partial(transformers.ResNetForImageClassification, config), data


WORKLOADS = {"bert": _bert, "resnet": _resnet}


def _models_loss(output, batch):
    return output.loss


def measured(workload, batch, steps, kind, overrides):
    logging.getLogger("oarlock").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model, data = WORKLOADS[workload](2 * batch)
    given = {
        "model": model,
        "task": _models_loss,
        "data": {"train": data},
        "batch": {"size": batch},
    }
    given |= {"steps": _WARMUP + steps + 1, "runtime": {"device": kind}}
    stopwatch = Stopwatch(_WARMUP)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        try:
            for step in oarlock.train(None, *overrides, out=folder, **given):
                assert step.loss > 0  # This waits for the device.
                stopwatch.tick()
                if step.number == 1:
                    first_step = time.perf_counter() - started
                if step.number == _WARMUP + steps:
                    raise StopIteration  # A `break` would save a checkpoint.
        except StopIteration:
            pass
    seconds = stopwatch.seconds_per_step()
    return {"seconds": seconds, "first step": first_step, "megabytes": peak_megabytes()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs, such as mesh.shard=2")
    parser.add_argument("--workloads", nargs="*", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    contenders = {
        name: functools.partial(
            measured, overrides=[*given.overrides, f"layout_independent={name}"]
        )
        for name in ("true", "false")
    }
    for workload in given.workloads:
        run = workload, given.batch, given.steps, device_type(given.device)
        exact, inexact = interleaved(contenders, given.ranks, given.rounds, *run).values()
        pairs = zip(exact["first step"], inexact["first step"], inexact["seconds"], strict=True)
        trial = spread(((ours - theirs) / step for ours, theirs, step in pairs), "{:.1f}")
        print(
            f"{workload}: a step takes {ratio(exact['seconds'], inexact['seconds'])} the time of "
            f"{spread(inexact['seconds'], '{:.2f}')} s, in "
            f"{ratio(exact['megabytes'], inexact['megabytes'])} the memory. "
            f"The trial takes the time of {trial} steps."
        )


if __name__ == "__main__":
    main()
