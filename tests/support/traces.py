"""What a run computed, step by step: from Oarlock, and from a loop that knows nothing of it."""

import gc
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

import oarlock
from oarlock.distributed.devices import device_count
from support.device import DEVICE
from support.processes import on_ranks, records


@dataclass
class Trace:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    records: list = field(default_factory=list)
    buffers: dict = field(default_factory=dict)
    log: str = ""

    def add(self, loss, norm, rate, weights, gradients, names):
        """A tied parameter is noted under each of its `names`."""
        self.losses.append(loss)
        self.norms.append(norm)
        self.rates.append(rate)
        self.gradients.append({name: whole(gradients.get(first)) for name, first in names.items()})
        self.weights.append({name: whole(weights[first]) for name, first in names.items()})


def joined(*traces):
    names = ("losses", "norms", "gradients", "weights", "rates")
    return Trace(**{n: [item for trace in traces for item in getattr(trace, n)] for n in names})


def whole(tensor):
    return None if tensor is None else tensor.detach().cpu().clone()


def balance(model):
    for layer in model.modules():
        if isinstance(layer, oarlock.nn.MixtureOfExperts):
            layer.routing_bias += (
                layer.balance_rate * (layer.load.double().mean() - layer.load).sign()
            )
            layer.load = None


def plain_loop(
    make_model,
    dataset,
    task,
    size=12,
    steps=3,
    clip=None,
    dtype=torch.float64,
    optimizer=None,
    seed=0,
):
    """One process, whole batches in order, and nothing but PyTorch."""

    def loss_of(model, batch):
        if isinstance(batch, dict):
            output = model(
                **{
                    n: v.to(dtype) if v.is_floating_point() else v
                    for n, v in batch.items()
                    if n != "labels"
                }
            )
        else:
            batch = [item.to(dtype) if item.is_floating_point() else item for item in batch]
            output = model(batch[0])
        loss = task(output, batch)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        return loss if isinstance(loss, torch.Tensor) else loss.total / loss.count

    batches = batches_in_order(dataset, size, steps)
    return reference_loop(make_model, batches, loss_of, clip, dtype, optimizer, seed)


def batches_in_order(dataset, size, steps=3):
    for step in range(steps):
        yield default_collate([dataset[(step * size + n) % len(dataset)] for n in range(size)])


def reference_loop(
    make_model, batches, loss_of, clip=None, dtype=torch.float64, optimizer=None, seed=0
):
    """The same, with a loss that is any function of the model and the batch."""
    torch.manual_seed(seed)
    model = make_model().to(dtype)
    made = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    trace = Trace()
    for batch in batches:
        loss = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        balance(model)
        weights = dict(model.named_parameters())
        firsts = {}
        names = {
            n: firsts.setdefault(p, n) for n, p in model.named_parameters(remove_duplicate=False)
        }
        gradients = {name: weight.grad for name, weight in weights.items()}
        trace.add(
            loss.item(), norm.item(), optimizer.param_groups[0]["lr"], weights, gradients, names
        )
        if scheduler:
            scheduler.step()
    trace.buffers = {n: t for n, t in model.state_dict().items() if n not in trace.weights[-1]}
    return trace


def _trace_here(settings, overrides, out, last_step):
    gc.freeze()  # As before each test.
    trace = Trace()
    # Tests compare runs bit for bit, which only the CPU allows as it is.
    device = [f"runtime.device={DEVICE}", *(["deterministic=true"] if DEVICE != "cpu" else [])]
    for step in oarlock.train(None, *device, "log.origin=false", *overrides, out=out, **settings):
        weights = step.weights()
        names = {
            n: first for n, first in step._trainer.model.state.names.items() if first in weights
        }
        trace.add(step.loss, step.grad_norm, step.lr, weights, step.gradients(), names)
        if step.number == last_step:
            break
    return trace


def traced(settings, *overrides, ranks=1, out=None, last_step=None):
    """One rank runs in this process. Several must all report the same."""
    if DEVICE != "cpu" and ranks > device_count(DEVICE):
        pytest.skip(f"It needs {ranks} devices.")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(out or folder)
        if ranks == 1 and "sharding.offload=true" not in overrides:
            trace = _trace_here(settings, overrides, out, last_step)
        else:
            trace, *others = on_ranks(ranks, _trace_here, settings, overrides, out, last_step)
            for other in others:
                assert_same(other, trace, tolerance=0)
        trace.records = records(out)
        trace.log = (out / "train.log").read_text()
    return trace


def assert_same(found, expected, tolerance=1e-12):
    limits = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    limits["equal_nan"] = not tolerance  # An overflow is the same on all ranks.
    assert found.losses
    for name in ("gradients", "losses", "norms", "rates", "weights"):
        pair = getattr(found, name), getattr(expected, name)
        if name in ("losses", "norms", "rates"):
            pair = [torch.tensor(values, dtype=torch.float64) for values in pair]
        torch.testing.assert_close(*pair, **limits, msg=lambda text, name=name: f"{name}: {text}")


def _trace_each_here(runs, folder):
    return [
        _trace_here(settings, layout.split(), Path(folder, str(number)), None)
        for number, (settings, layout) in enumerate(runs)
    ]


def traced_together(runs, ranks):
    """Trains each pair of settings and overrides, in one start of the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        traces = on_ranks(ranks, _trace_each_here, runs, folder)[0]
        for number, trace in enumerate(traces):
            trace.records = records(Path(folder, str(number)))
            trace.log = Path(folder, str(number), "train.log").read_text()
    return traces
