"""`batch.micro: auto` and the kinds of `recompute` fit a step in memory, with the same result."""

import functools
import os
import re
from pathlib import Path

import pytest
import torch
from support import ragged
from support.marks import long
from support.traces import assert_same, traced, traced_together
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Dataset

import oarlock
from oarlock.engine import memory_fit
from oarlock.logits.lazy import LazyLogits
from oarlock.tracking.run_folder import RunFolder

AUTO = "batch.micro=auto"


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Limited(ragged.Model):
    """Runs out of memory between its blocks, in a pass of too many tokens or samples.

    From a step on, a rank has less room. It then fails in the forward or in the backward pass.
    """

    def __init__(self, tokens=10**6, samples=10**6, later=None, rank=0, backward=False):
        super().__init__(dropout=0.2)
        self.limits = tokens, samples
        self.later = later if int(os.environ.get("RANK", 0)) == rank else None
        self.backward = backward

    def forward(self, tokens, context):
        x = self.blocks[0](self.embed(tokens))
        most_tokens, most_samples = self.limits
        if self.later and context.step >= 2 and not Path("room").exists():
            most_tokens = self.later
        if (tokens.numel() > most_tokens or len(tokens) > most_samples) and not x.is_meta:
            if not self.backward:
                run_out()
            if x.requires_grad:
                x.register_hook(run_out)
        return self.head(self.blocks[1](x))


def last_limit(trace):
    return int(re.findall(r"passes of up to (\d+)", trace.log)[-1])


def expected(**arguments):
    return traced(ragged.settings(Limited, **arguments))


def one_length(samples):
    return {n: t[:, :3] for n, t in ragged.pad(samples).items()}


def test_a_batch_that_fits_is_one_pass():
    found = traced(ragged.settings(Limited), AUTO)
    assert "passes of up to 16 samples" in found.log
    assert_same(found, expected(), 0)


@pytest.mark.parametrize(("room", "size"), [(7, 6), (1, 1)])
def test_the_largest_pass_that_fits_is_found(room, size):
    found = traced(ragged.settings(Limited, collate=one_length, samples=room), AUTO)
    assert last_limit(found) == size
    assert_same(found, expected(collate=one_length), 1e-11)


def test_passes_are_counted_in_tokens_where_lengths_vary():
    sizes = []

    def task(logits, batch):
        sizes.append(batch["labels"].shape)
        return ragged.next_token(logits, batch)

    found = traced(ragged.settings(Limited, task, tokens=100), AUTO, out="run")
    *_, (_, _, tokens, _) = RunFolder("run").read_progress().pass_limits["limits"]
    assert 75 <= tokens <= 125
    assert max(samples for samples, _ in sizes) > 100 // max(length for _, length in sizes)
    assert_same(found, expected(), 1e-11)


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (
            2,
            [
                ("", {"later": 70, "rank": 1}),
                ("runtime.cpu.shared_memory=false", {"later": 70, "backward": True}),
                ("mesh.shard=2", {"later": 70, "rank": 1}),
                ("mesh.shard=2", {"later": 70, "backward": True}),
                ("mesh.shard=2", {"tokens": 90}),
                ("mesh.tensor=2", {"tokens": 200}),
            ],
        ),
        long(4, [("mesh.shard=2 recompute=true", {"later": 45, "rank": 3, "backward": True})]),
    ],
)
def test_all_ranks_repeat_a_step_in_which_one_runs_out(ranks, cases):
    runs = [
        (ragged.settings(Limited, **room), f"{AUTO} timeout.step=30 {layout}")
        for layout, room in cases
    ]
    one_pass = expected()
    for found in traced_together(runs, ranks):
        assert "has run out of memory, and is repeated" in found.log
        assert_same(found, one_pass, 1e-11)


@pytest.mark.parametrize("saved_at", [1, 2])
def test_a_resume_follows_the_recorded_limits_though_memory_has_freed_up(saved_at):
    settings = ragged.settings(Limited, later=120)
    options = AUTO, "precision=fp32", "checkpoint.every=1", "checkpoint.keep=9"
    unbroken = traced(settings, *options, out="run")
    for folder in sorted(Path("run/checkpoints").glob("*[0-9]")):
        if int(re.search(r"\d+$", folder.name)[0]) > saved_at:
            folder.rename(folder.name)
    Path("room").touch()
    resumed = traced(settings, *options, out="run")
    assert len(resumed.losses) == ragged.STEPS - saved_at
    torch.testing.assert_close(resumed.gradients, unbroken.gradients[saved_at:], rtol=0, atol=0)


@pytest.mark.long
def test_a_pipeline_that_cannot_repeat_the_step_goes_on_with_less_after_a_restart():
    settings = ragged.settings(Limited, later=80) | {"batch": {"size": 48}}
    layout = AUTO, "mesh.pipeline=2", "checkpoint.every=1", "timeout.step=4"
    errors = []
    while len(errors) < 8:
        try:
            found = traced(settings, *layout, ranks=2, out="run")
            break
        except oarlock.OarlockError as error:
            errors.append(str(error))
    assert 0 < len(errors) < 8 and all("out of memory" in error for error in errors), errors
    one_pass = traced(ragged.settings(Limited), "batch.size=48")
    torch.testing.assert_close(found.weights[-1], one_pass.weights[-1])


class Cycling(Dataset):
    """Its samples depend on how many have been read."""

    def __init__(self):
        self.count = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.count += 1
        return ragged.sequences()[self.count % 48]


@pytest.mark.parametrize("make", [Cycling, lambda: (sample for sample in ragged.sequences())])
def test_a_repeated_step_does_not_read_on(make):
    found = traced(ragged.settings(Limited, data=make(), later=200), AUTO)
    assert "Step 2 has run out" in found.log
    assert_same(found, expected(data=make()), 1e-11)


def pad_and_take_apart(samples):
    return ragged.pad([{name: each.pop(name) for name in list(each)} for each in samples])


def shifting_in_place(logits, batch):
    labels = batch["labels"]
    labels[:, :-1] = labels[:, 1:].clone()
    labels[:, -1] = -100
    return torch.nn.functional.cross_entropy(logits.mT, labels)


class Fresh(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return ragged.sequences()[index]


@pytest.mark.parametrize("make", [Fresh, lambda: (sample for sample in ragged.sequences())])
def test_a_repeated_step_gets_its_samples_unchanged(make):
    code = {"task": shifting_in_place, "collate": pad_and_take_apart}
    room = {"tokens": 300, "later": 120, "backward": True}
    found = traced(ragged.settings(Limited, data=make(), **code, **room), AUTO)
    assert "Step 2 has run out" in found.log
    assert_same(found, expected(data=make(), **code), 1e-11)


def test_a_sample_that_fits_nowhere_is_the_usual_error():
    with pytest.raises(torch.OutOfMemoryError):
        traced(ragged.settings(Limited, tokens=2), AUTO)


def test_auto_is_refused_where_the_cut_changes_the_result():
    with pytest.raises(oarlock.InputError, match=r"batch\.micro: auto"):
        traced(ragged.settings(), AUTO, "layout_independent=false")


class Watched(TorchDispatchMode):
    """Counts the matrix products."""

    products = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if LazyLogits in types:
            return NotImplemented
        self.products += operator.name() in ("aten::mm", "aten::addmm")
        return operator(*args, **(kwargs or {}))


def costs_of_a_step(*overrides):
    """Returns the products of the second step, the bytes that it keeps, and the run's log."""
    held = []

    def task(logits, batch):
        held.append(sum(event.self_cpu_memory_usage for event in stop()) if profile else 0)
        return ragged.next_token(logits, batch)

    def stop():
        profile[0].stop()
        return profile.pop().key_averages()

    profile = []
    settings = ragged.settings(task=task, depth=8) | {"steps": 2}
    out = "-".join(["run", *overrides])
    steps = iter(oarlock.train(None, "runtime.device=cpu", *overrides, out=out, **settings))
    next(steps)
    profile.append(torch.profiler.profile(profile_memory=True))
    profile[0].start()
    with Watched() if "compile=true" not in overrides else torch.enable_grad() as watched:
        next(steps)
    list(steps)
    return getattr(watched, "products", 0), max(held), Path(out, "train.log").read_text()


def test_selective_recomputation_repeats_no_product_and_keeps_less():
    none, selective, full = (costs_of_a_step(f"recompute={r}") for r in (False, "selective", True))
    assert none[0] == selective[0] < full[0]
    assert full[1] < selective[1] < 0.8 * none[1]


@pytest.mark.long
def test_compiled_selective_recomputation_keeps_less():
    none, selective = (
        costs_of_a_step("compile=true", f"recompute={r}")[1] for r in (False, "selective")
    )
    assert selective < 0.9 * none


class InPlace(ragged.Block):
    def forward(self, x):
        hidden = self.mlp[0](x.flatten(0, 1)).relu_()
        out = self.mlp[2](hidden)
        out += x.flatten(0, 1)
        return super().forward(out.tanh().view_as(x))


class TakesAGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        energy = self.layers[1](self.layers[0](x).tanh()).tanh().sum()
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return x + self.layers[2](force).tanh()


def in_place(make=lambda: InPlace(0.0)):
    model = ragged.Model()
    model.blocks = nn.ModuleList(make() for _ in range(2))
    return model


def test_a_selectively_recomputed_block_may_take_a_gradient():
    model = functools.partial(in_place, TakesAGradient)
    assert_same(traced(ragged.settings(model), "recompute=selective"), ragged.plain(model), 1e-11)


def test_selective_recomputation_has_a_plain_loops_gradients():
    layouts = ["mesh.shard=2", "mesh.tensor=2", "mesh.context=2"]
    runs = [(ragged.settings(in_place), f"recompute=selective {layout}") for layout in layouts]
    for found in traced_together(runs, 2):
        assert_same(found, ragged.plain(in_place), 1e-11)


@pytest.mark.long
@pytest.mark.parametrize("share", [0.4, 0.7, 3])
def test_the_first_limit_follows_the_free_memory(share, monkeypatch):
    _, needed, _ = costs_of_a_step()
    monkeypatch.setattr(memory_fit, "free_bytes", lambda device: share * needed)
    _, held, log = costs_of_a_step("recompute=auto")
    recomputed = int(re.search(r"(\d+) of 8 blocks recomputed", log)[1])
    assert held < share * needed
    assert recomputed == 0 if share > 1 else 0 < recomputed <= 8 * (1 - share) + 4
    _, held, log = costs_of_a_step(AUTO)
    assert min(share, 1) * needed / 4 < held < share * needed
