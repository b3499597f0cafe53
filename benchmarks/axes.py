"""An unedited Llama with no plan against Oarlock's own decoder, on the axes that split a model."""

import argparse
import contextlib
import functools
import logging
import tempfile
import time

import torch

import oarlock
from benchmarks.harness import ratio, spread
from oarlock import compat
from oarlock.distributed.devices import device_type
from oarlock.engine.building.inputs import ModelInputs
from oarlock.launch.local import run_on_ranks
from oarlock.parallel import meta
from oarlock.parallel.pipeline.tracing import trace_model
from oarlock.parallel.plan import resolve_plan
from oarlock.parallel.splitting.trial import SplitRequest, find_split
from oarlock.settings.schema import PlanConfig
from oarlock.text import Decoder, NextToken

AXES = ("tensor", "pipeline", "context")
SMALL = {"vocabulary": 4096, "width": 256, "depth": 12, "heads": 4, "kv_heads": 2, "hidden": 768}
LLAMA_8B = {
    "vocabulary": 128256,
    "width": 4096,
    "depth": 32,
    "heads": 32,
    "kv_heads": 8,
    "hidden": 14336,
}
_WARMUP = 2


def llama(vocabulary, width, depth, heads, kv_heads, hidden):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


@contextlib.contextmanager
def running(model, sizes, batch, length, overrides):
    """Yields the steps of a run of "llama" or "decoder", which ends without a checkpoint."""
    logging.getLogger("oarlock").setLevel(logging.ERROR)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(sizes["vocabulary"], (batch, length), generator=generator)
    if model == "llama":
        given = {"model": functools.partial(llama, **sizes), "task": {"type": "own_loss"}}
        data = [{"input_ids": row, "labels": row} for row in tokens]
    else:
        given = {"model": functools.partial(Decoder, length=length, **sizes), "task": NextToken}
        data = [{"tokens": row, "labels": row.roll(-1)} for row in tokens]
    given |= {"data": {"train": data}, "batch": {"size": batch}, "steps": 1000, "precision": "fp32"}
    with tempfile.TemporaryDirectory() as folder:
        steps = iter(oarlock.train(None, *overrides, out=folder, **given))
        yield steps
        with contextlib.suppress(InterruptedError):
            steps.throw(InterruptedError)


def held_bytes(sizes, batch, length, overrides):
    """Returns the bytes of this rank's weights, and of what a step saves for its backward pass."""
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with running("llama", sizes, batch, length, overrides) as steps:
        model = next(steps)._trainer.model
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            next(steps)
        weights = list(map(compat.local_tensor, model.parameters.values()))
    for weight in weights:
        saved.pop(weight.untyped_storage().data_ptr(), None)
    activations = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    return {"weights": sum(weight.nbytes for weight in weights), "activations": activations}


def held_shares(sizes, batch, length, device="cpu", start="spawn"):
    """Returns, for each axis, the largest share that a rank has of what the axis is to divide."""

    def largest(ranks, *overrides):
        overrides = [f"runtime.device={device}", *overrides]
        work = functools.partial(held_bytes, sizes, batch, length, overrides)
        results = run_on_ranks(work, ranks, start)
        return {kind: max(result[kind] for result in results) for kind in results[0]}

    whole = largest(1)
    kinds = {axis: "activations" if axis == "context" else "weights" for axis in AXES}
    return {axis: largest(2, f"mesh.{axis}=2")[kind] / whole[kind] for axis, kind in kinds.items()}


def step_times(batch, length, rounds, overrides):
    """Has the two models take steps in turn, and returns each one's times."""
    times = {"llama": [], "decoder": []}
    with contextlib.ExitStack() as runs:
        steps = {}
        for model in times:
            steps[model] = runs.enter_context(running(model, SMALL, batch, length, overrides))
            for _ in range(_WARMUP):
                next(steps[model])
        for _ in range(rounds):
            for model, own in times.items():
                started = time.perf_counter()
                assert next(steps[model]).loss > 0  # This waits for the device.
                own.append(time.perf_counter() - started)
    return times


def search_times():
    """Returns how long each axis takes to find its split of Llama 3 8B on the meta device."""
    with meta.parameters_on_meta():
        model = llama(**LLAMA_8B)
    tokens = torch.zeros(2, 8192, dtype=torch.long)
    batch = {"input_ids": tokens, "labels": tokens}
    inputs = ModelInputs(model)
    arguments = functools.partial(inputs.trial_arguments, batch, range(2), dtype=torch.float32)
    plan = resolve_plan(model, PlanConfig())
    searches = {
        "tensor": lambda: find_split(model, SplitRequest(plan, 8, 1, 2, (), False), arguments),
        "pipeline": lambda: trace_model(model, plan, arguments, {}),
        "context": lambda: find_split(model, SplitRequest(plan, 1, 8, 2, (), False), arguments),
    }
    times = {}
    for axis, search in searches.items():
        started = time.perf_counter()
        search()
        times[axis] = time.perf_counter() - started
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["search", "memory", "eager", "compiled"]
    parser.add_argument("--parts", nargs="*", default=parts, choices=parts)
    parser.add_argument("--axes", nargs="*", default=AXES, choices=AXES)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    device = device_type(given.device)
    if "search" in given.parts:
        for axis, seconds in search_times().items():
            print(f"{axis}: finding the split of an 8B model takes {seconds:.1f} s.", flush=True)
    if "memory" in given.parts:
        for axis, share in held_shares(SMALL, given.batch, given.length, device).items():
            print(f"{axis}: a rank holds {share:.2f} of what one process holds.", flush=True)
    for mode in (mode for mode in ("eager", "compiled") if mode in given.parts):
        for axis in given.axes:
            overrides = [f"mesh.{axis}=2", f"compile={mode == 'compiled'}"]
            overrides.append(f"runtime.device={device}")
            work = functools.partial(step_times, given.batch, given.length, given.rounds, overrides)
            times = run_on_ranks(work, 2, "spawn")[0]
            print(
                f"{axis}, {mode}: the Llama takes {ratio(times['llama'], times['decoder'])} the "
                f"decoder's {spread(times['decoder'], '{:.2f}')} s for a step.",
                flush=True,
            )


if __name__ == "__main__":
    main()
