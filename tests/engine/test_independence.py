"""Ordinary models and tasks give the result of one process with one pass, or are refused."""

import functools
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ordinary
from support.files import write
from support.ordinary import Net, Samples, assert_equal_runs, run, settings_of
from support.processes import command
from support.traces import assert_same, joined, plain_loop, reference_loop, traced
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import oarlock
from oarlock.launch.failures import RankFailed

EXACT_FIXED_PARTS = [part for part in ordinary.FIXED_PARTS if part != "max norm"]
long = functools.partial(pytest.param, marks=pytest.mark.long)


def plain(parts, task=ordinary.squared_error, data=None, steps=3):
    task = task() if isinstance(task, type) else task
    return plain_loop(functools.partial(Net, *parts), data or Samples(), task, 8, steps)


@pytest.mark.long
@pytest.mark.parametrize("part", ordinary.RANDOM_PARTS)
def test_each_kind_of_draw_is_random_and_the_same_for_every_cut(part):
    whole = run([part])
    with_other_seed = run([part], "seed=1", model=ordinary.same_weights(part))
    assert with_other_seed.losses != run([part], model=ordinary.same_weights(part)).losses
    for micro in (4, 3, 1):
        assert_equal_runs(run([part], f"batch.micro={micro}"), whole)


@functools.cache
def all_parts_in_one_process():
    return run([*ordinary.RANDOM_PARTS, *EXACT_FIXED_PARTS], task=ordinary.noisy_target)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=1"),
        long(2, "mesh.shard=2 batch.micro=2 recompute=true"),
        long(1, "batch.micro=3"),
        long(3, ""),
        long(4, "mesh.shard=2"),
    ],
)
def test_all_draws_and_changed_buffers_together(ranks, layout):
    parts = [*ordinary.RANDOM_PARTS, *EXACT_FIXED_PARTS]
    found = run(parts, *layout.split(), ranks=ranks, task=ordinary.noisy_target)
    assert_equal_runs(found, all_parts_in_one_process(), 1e-8)


def test_the_order_of_rows_is_found_although_a_draw_has_dropped_both_samples():
    parts = ["drop path after cat", "multinomial", "folded length first"]
    assert_equal_runs(run(parts, "batch.micro=3", seed=582), run(parts, seed=582))


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, "batch.micro=3"), (2, ""), long(2, "mesh.shard=2 batch.micro=1")]
)
def test_what_forward_changes_is_changed_once_a_step(ranks, layout):
    parts = list(ordinary.FIXED_PARTS)
    found = run(parts, *layout.split(), ranks=ranks, task=ordinary.MovingTarget)
    # `max_norm` divides by the norm plus 1e-7, and so is not quite idempotent.
    assert_same(found, plain(parts, ordinary.MovingTarget), 1e-6)


@pytest.mark.parametrize("task", ordinary.FIXED_TASKS, ids=lambda task: task.__name__)
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "batch.micro=3"),
        long(1, "batch.micro=1"),
        long(3, ""),
        long(2, "mesh.shard=2 batch.micro=2"),
        long(2, "mesh.pipeline=2 plan.chain=['*']"),
    ],
)
def test_losses_and_metrics_are_those_of_the_whole_batch(task, ranks, layout):
    model = {"model": ordinary.chain, "task": task}
    found = run([], *layout.split(), ranks=ranks, **model)
    assert_equal_runs(found, run([], **model))
    task = task() if isinstance(task, type) else task
    assert_same(found, plain_loop(ordinary.chain, Samples(), task, size=8))


@pytest.mark.parametrize("task", [ordinary.two_terms, ordinary.contrastive])
def test_ranks_with_one_pass_each_score_the_whole_batch(task):
    assert_same(run(["plain"], ranks=2, task=task), plain(["plain"], task))


def passes_of_last_step(task, *overrides, **changes):
    """Returns how often the model runs in a step, once the trial is over."""
    calls = []
    model = Net("plain")
    model.register_forward_hook(lambda *_: calls.append(1))
    changes = {**settings_of([], task, **changes), "model": model}
    for step in oarlock.train(None, "data.validation=null", *overrides, out="run", **changes):
        if step.number < step.steps:
            calls.clear()
    return len(calls)


@pytest.mark.parametrize(
    ("task", "passes"),
    [
        (ordinary.cross_entropy, 2),
        (ordinary.masked_mean, 2),
        (ordinary.mean_of_each_sample, 2),
        (ordinary.derived_metrics, 2),
        (ordinary.two_terms, 4),
        (ordinary.contrastive, 4),
    ],
)
def test_only_a_loss_that_needs_it_costs_another_forward_pass(task, passes):
    assert passes_of_last_step(task, "batch.micro=4") == passes


# What the first batch does not show


def _late_term(output, batch, context):
    loss = ordinary.squared_error(output, batch)
    if context.step >= 3:
        loss = loss + ordinary.cross_entropy(output, batch)
    return loss


class LateHabits(Net):
    def __init__(self):
        super().__init__("plain")
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x, context):
        if context.step >= 2:
            x = F.dropout(x.transpose(0, 1), 0.3).transpose(0, 1) - self.mean
        if context.step >= 3 and self.training:
            self.mean.lerp_(x.mean((0, 1)), 0.5)
        return super().forward(x)


LATE_CASES = {
    "labels": {"task": ordinary.two_terms, "data": Samples(unlabelled=(), uniform=16)},
    "branch": {"task": ordinary.two_branches, "data": Samples(unlabelled=(), uniform=12)},
    "term": {"task": _late_term},
    "draw and buffer": {"model": LateHabits},
}


@pytest.mark.parametrize("case", LATE_CASES)
@pytest.mark.parametrize(("ranks", "layout"), [(1, "batch.micro=2"), long(2, "mesh.shard=2")])
def test_what_only_a_later_batch_shows_is_made_right_and_resumes_exactly(case, ranks, layout):
    given = settings_of(["plain"], steps=5, **LATE_CASES[case])
    found = traced(given, layout, ranks=ranks)
    assert_equal_runs(found, traced(given))
    before = traced(given, layout, ranks=ranks, out="run", last_step=3)
    after = traced(given, layout, ranks=ranks, out="run")
    assert_same(joined(before, after), found, tolerance=0)


class Ragged:
    """Sequences of several lengths, of which the first `uniform` all have one."""

    def __init__(self, uniform):
        self.samples = Samples()
        self.uniform = uniform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        length = 3 if index < self.uniform else 1 + index * 7 % 4
        return tuple(field[:length] for field in self.samples[index])


def pad(samples):
    inputs, targets, labels = zip(*samples, strict=True)
    return pad_sequence(inputs, True), pad_sequence(targets, True), pad_sequence(labels, True, -100)


class SeesPadding(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y + y.mean(1, keepdim=True)


@pytest.mark.parametrize("uniform", [0, 16])
@pytest.mark.parametrize("layer", [nn.Linear, SeesPadding])
def test_a_batch_is_padded_whole_only_if_the_model_can_see_its_padding(layer, uniform):
    data = Ragged(uniform)
    model = functools.partial(layer, 4, 4)
    given = settings_of([], ordinary.cross_entropy, steps=4, model=model)
    given["data"] = {"train": data, "validation": data, "collate": pad, "shuffle": False}
    found = traced(given, "batch.micro=2")
    batches = (pad([data[8 * step + n] for n in range(8)]) for step in range(4))
    expected = reference_loop(model, batches, lambda m, b: ordinary.cross_entropy(m(b[0]), b))
    assert_same(found, expected)
    assert_equal_runs(found, traced(given))
    assert ("collated whole" in found.log) == (layer is SeesPadding)


# Refusals


@pytest.mark.parametrize("part", ordinary.FAULTY_PARTS)
@pytest.mark.parametrize("cut", ["batch.micro=4", long("batch.micro=1")])
def test_what_cannot_be_made_right_is_refused_by_name(part, cut, tmp_path):
    given = settings_of(["plain", part, "plain"], steps=1)
    # A hook changes the gradients of all earlier parts too.
    culprit = r"parts\.[01]" if part == "clipped gradient" else r"parts\.1"
    with pytest.raises(oarlock.InputError, match=rf"(?s){culprit}.*'layout_independent: false'"):
        oarlock.train(None, cut, out=tmp_path / "refused", **given).finish()
    assert not (tmp_path / "refused" / "metrics.jsonl").exists()


def test_one_pass_is_never_refused_and_nor_is_a_run_that_gives_the_promise_up():
    parts = list(ordinary.FAULTY_PARTS)
    whole = run(parts)
    assert run(parts, "batch.micro=4", "layout_independent=false").losses != whole.losses


class ByRank(Net):
    def forward(self, x):
        return super().forward(x * (1 + dist.get_rank()))


def gathers_by_itself(output, batch):
    targets = [torch.empty_like(batch[1]) for _ in range(dist.get_world_size())]
    dist.all_gather(targets, batch[1])
    scores = output.flatten(1) @ torch.cat(targets).flatten(1).T
    return F.cross_entropy(scores, torch.arange(len(output)) + dist.get_rank() * len(output))


@pytest.mark.parametrize(
    ("changes", "layout", "cause"),
    [
        ({"model": functools.partial(ByRank, "plain")}, "", "would not give the result"),
        long({"task": gathers_by_itself}, "", "own calls of torch.distributed"),
        long({"model": functools.partial(Net, "centred")}, "batch.size=2", r"parts\.0"),
        long({"model": functools.partial(Net, "own generator")}, "mesh.shard=2", r"parts\.0"),
    ],
)
def test_ranks_are_refused_together(changes, layout, cause):
    with pytest.raises((RankFailed, oarlock.InputError), match=cause):
        run(["plain"], *layout.split(), ranks=2, **changes)


@pytest.mark.long
def test_outputs_too_large_to_gather_are_refused_and_the_metric_is_named():
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x)[..., :1].expand(-1, -1, 2**21)

    def task(output, batch):
        loss = output[..., 0].square().mean()
        return {"loss": loss, "worst": output[..., 0].max()}

    with pytest.raises(oarlock.InputError, match="metric 'worst' is not a mean"):
        run([], "batch.micro=4", model=functools.partial(Wide, 4, 4), task=task)


def test_a_model_that_fails_on_one_sample_is_tried_on_larger_passes():
    def task(output, batch):
        logits = output[:, 0, :1].squeeze()
        return F.binary_cross_entropy_with_logits(logits, batch[1][:, 0, 0].sigmoid())

    found = run(["plain"], "batch.micro=2", "data.validation=null", task=task)
    assert_same(found, plain(["plain"], task))


# The trial itself

CALLS = []


class Counting(Net):
    """Keeps state in every way that `state_dict` does not cover, without using it."""

    made = 0

    def __init__(self):
        super().__init__("dropout")
        self.calls = 0
        self.sizes = []
        self.rng = np.random.default_rng(0)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        self.sizes.append((len(x), self.rng.random()))
        Counting.made += 1
        CALLS.append(len(x))
        return super().forward(x)


@pytest.mark.parametrize("micro", [8, 4, 1])
def test_a_trial_leaves_no_trace(micro):
    CALLS.clear()
    Counting.made = 0
    model = Counting()
    scored = []

    def task(output, batch):
        scored.append(len(output))
        return ordinary.contrastive(output, batch) if micro == 8 else output.square().mean()

    given = {**settings_of([], task), "model": model}
    oarlock.train(None, f"batch.micro={micro}", "data.validation=null", out="run", **given).finish()
    passes = 3 * 8 // micro
    assert scored == CALLS == [micro] * passes
    assert model.sizes == [(micro, value) for value in np.random.default_rng(0).random(passes)]
    assert (Counting.made, model.steps) == (passes, 3)


@pytest.mark.parametrize("micro", [8, 2])
def test_a_trial_runs_at_most_three_batches_and_no_larger_pass(micro, tmp_path):
    def note(module, args):
        with open(tmp_path / "sizes", "a") as file:
            file.write(f"{len(args[0])}\n")

    model = Net("dropout", "encoder")
    model.register_forward_pre_hook(note)
    given = {**settings_of([], ordinary.cross_entropy, size=32, steps=1), "model": model}
    oarlock.train(None, f"batch.micro={micro}", "data.validation=null", out="run", **given).finish()
    sizes = list(map(int, (tmp_path / "sizes").read_text().split()))
    assert max(sizes) == micro
    assert 32 < sum(sizes) - 32 <= 3 * 32


class Routed(nn.Module):
    """Sends each token to one of several layers, so that rounding can change its path."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 64)
        self.routers = nn.ModuleList(nn.Linear(64, 4) for _ in range(3))
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.last = nn.Linear(64, 4)

    def forward(self, x):
        x = self.first(x)
        for router in self.routers:
            weights, chosen = router(x).softmax(-1).max(-1)
            mixed = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                mixed[chosen == number] = expert(x[chosen == number]).relu().to(x.dtype)
            x = F.layer_norm(x + 4 * weights[..., None] * mixed, [64])
        return self.last(x)


@pytest.mark.parametrize("precision", ["bf16", long("fp16"), long("fp32")])
@pytest.mark.parametrize("seed", [0, *map(long, range(1, 6))])
def test_rounding_raises_no_alarm_and_hides_no_fault(precision, seed):
    overrides = f"precision={precision}", f"seed={seed}", "batch.micro=5", "steps=1"
    found = run([], *overrides, size=32, model=Routed, task=ordinary.masked_mean)
    assert "whole batch" not in found.log
    with pytest.raises(oarlock.InputError, match=r"parts\.1"):
        run(["plain", "centred"], *overrides, size=32)


def test_a_draw_that_the_model_has_seeded_keeps_its_seed():
    seen = []

    def task(output, batch):
        with torch.random.fork_rng([]):
            torch.manual_seed(5)
            np.random.seed(5)
            random.seed(5)
            seen.append((torch.rand(()).item(), np.random.rand(), random.random()))
        return ordinary.squared_error(output, batch)

    run(["plain"], "batch.micro=4", task=task)
    generator = torch.Generator().manual_seed(5)
    expected = torch.rand((), generator=generator).item(), np.random.RandomState(5).rand()
    assert set(seen) == {(*expected, random.Random(5).random())}


@settings(max_examples=8)
@given(st.randoms(use_true_random=False))
def test_no_random_model_differs_in_silence(generator):
    _check_random_model(
        generator, [(1, "batch.micro=1"), (1, "batch.micro=2"), (1, "batch.micro=5")]
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_no_random_model_differs_in_silence_on_several_ranks(seed):
    layouts = [
        (2, ""),
        (3, "batch.micro=2"),
        (2, "mesh.shard=2 recompute=true"),
        (1, "batch.micro=3"),
    ]
    _check_random_model(random.Random(seed), layouts)


def _check_random_model(generator, layouts):
    parts = generator.choices(
        [*ordinary.RANDOM_PARTS, *EXACT_FIXED_PARTS], k=generator.randint(1, 4)
    )
    is_faulty = generator.random() < 0.25
    if is_faulty:
        parts.insert(generator.randint(0, len(parts)), generator.choice([*ordinary.FAULTY_PARTS]))
    changes = {"task": generator.choice(ordinary.TASKS), "size": generator.choice([6, 8, 12])}
    changes["seed"] = generator.randrange(1000)
    ranks, layout = generator.choice(layouts)
    try:
        found = run(parts, *layout.split(), ranks=ranks, **changes)
    except (RankFailed, oarlock.InputError) as error:
        assert is_faulty and "layout_independent: false" in str(error)
    else:
        assert_equal_runs(found, run(parts, **changes), 1e-8)


class Drifting(Samples):
    """Each sample depends on how many have been read before it."""

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __getitem__(self, index):
        self.reads += 1
        inputs, *rest = super().__getitem__(index)
        return inputs * (1 + self.reads / 10), *rest


def test_data_with_state_is_read_as_in_a_plain_loop_and_resumes_from_step_0():
    given = settings_of(["plain"], data=Drifting, checkpoint={"keep_steps": [0]})
    found = traced(given, "batch.micro=3", out="run")
    assert_same(found, plain(["plain"], data=Drifting()))
    shutil.copytree("run/checkpoints/step-00000000", "again/checkpoints/step-00000000")
    assert_same(traced(given, "batch.micro=3", out="again"), found, tolerance=0)


@pytest.mark.long
def test_predictions_have_the_same_draws_for_every_cut():
    lines = (
        'model: {type: "support.ordinary:noisy_net"}',
        'task: {type: "support.ordinary:squared_error"}',
        'data: {train: {type: "support.ordinary:Samples"}}',
        "batch: {size: 8}",
        "steps: 1",
    )
    validation = "data.validation.type=support.ordinary:Samples"
    command("train", write("run.yaml", "\n".join(lines)), validation, "--out", "run")
    rows = []
    for micro in (8, 4, 1):
        command("predict", "run", f"batch.micro={micro}", "--to", f"{micro}.jsonl")
        lines = Path(f"{micro}.jsonl").read_text().splitlines()
        rows.append(torch.tensor([json.loads(line)["output"] for line in lines]))
    torch.testing.assert_close(rows[1:], [rows[0]] * 2)


class ScoresItself(nn.Linear):
    """It has no blocks, and so is compiled and recomputed whole, with its loss."""

    def forward(self, inputs, labels):
        logits = super().forward(inputs)
        return 0.5 * F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("wrapping", ["recompute=true", long("compile=true")])
def test_a_loss_within_the_only_block_is_weighted_by_its_count(wrapping):
    data = [
        {"inputs": inputs, "labels": labels}
        for inputs, _, labels in map(Samples().__getitem__, range(24))
    ]
    given = settings_of([], "own_loss", data=data, model=functools.partial(ScoresItself, 4, 4))
    found = traced(given, "data.validation=null", "batch.micro=1", wrapping)
    assert_same(found, traced(given, "data.validation=null"))
    assert "Cannot compile" not in found.log
