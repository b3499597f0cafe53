"""Muon, against PyTorch's and against a plain one that takes a matrix at a time."""

import functools
import inspect
import json
import math
import re
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import hub_models, matrix, models
from support.marks import long
from support.processes import command, on_ranks
from support.traces import assert_same, batches_in_order, joined, plain_loop, reference_loop, traced
from torch import nn
from torch.optim import lr_scheduler

import oarlock
from oarlock import compat
from oarlock.distributed import scalars
from oarlock.optim.muon import distribution
from oarlock.optim.muon import optimizer as muon
from oarlock.optim.muon.selection import find_matrices

MUON = {"type": "muon", "lr": 0.02, "adamw_lr": 0.003, "adamw_eps": 1e-4}
ON_CPU = "runtime.device=cpu"
EXPERTS = matrix.SUBJECTS["lm-moe"]


class PlainMuon(torch.optim.AdamW):
    """AdamW, but for the hidden matrices."""

    def __init__(self, model, is_hidden, lr=0.02, adamw_lr=0.003):
        named = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
        super().__init__([p for n, p in named if not is_hidden(n, p)], adamw_lr, eps=1e-4)
        self.param_groups[0]["weight_decay"] = 0.1
        self.momenta = {p: torch.zeros_like(p) for n, p in named if is_hidden(n, p)}
        self.stacks = {p for n, p in named if "experts" in n}
        self.lr = lr

    @torch.no_grad()
    def step(self):
        super().step()
        for weight, momentum in self.momenta.items():
            if weight.grad is not None:
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
                each = ahead if weight in self.stacks else [ahead.flatten(1)]
                change = torch.stack([self.change(one) for one in each]).view_as(weight)
                weight.copy_(weight * (1 - self.lr * 0.1) - self.lr * change)

    @staticmethod
    def change(x):
        x = x / max(x.norm(), 1e-7)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
        return x * max(1, x.shape[0] / x.shape[1]) ** 0.5

    def zero_grad(self):
        super().zero_grad()
        for weight in self.momenta:
            weight.grad = None


def plain(*left_out):
    def is_hidden(name, parameter):
        return parameter.ndim > 1 and not name.startswith(left_out)

    return functools.partial(PlainMuon, is_hidden=is_hidden)


def assert_same_steps(found, expected, tolerance=1e-10):
    expected.rates = found.rates  # The plain one's first group is AdamW's.
    assert_same(found, expected, tolerance)


@functools.cache
def plain_experts():
    data = EXPERTS.data()
    task = EXPERTS.plain_task
    return plain_loop(EXPERTS.model, data, task, 16, clip=0.5, optimizer=plain("embed"))


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, ""),
        long(3, "mesh.shard=3"),
        (4, "mesh.tensor=2 mesh.expert=2"),
        long(4, "mesh.shard=2 mesh.pipeline=2 sharding.offload=true"),
        long(1, "sharding.offload=true"),
        long(3, ""),
        long(5, "mesh.shard=5"),
        long(4, "mesh.shard=2"),
        long(4, "mesh.tensor=4"),
        long(4, "mesh.context=2 mesh.shard=2 mesh.expert=4"),
        long(6, "mesh.shard=3 mesh.tensor=2 plan.sequence_parallel=true"),
        long(4, "mesh.pipeline=2 pipeline.schedule=zbv"),
        long(8, "mesh.shard=4 mesh.expert=2"),
        long(8, "mesh.shard=2 mesh.tensor=2 mesh.expert=2 sharding.offload=true"),
        long(8, "mesh.pipeline=2 mesh.shard=2 mesh.tensor=2 mesh.expert=2"),
    ],
)
def test_every_layout_takes_the_steps_of_a_plain_loop(ranks, overrides):
    found = traced(EXPERTS.settings(optimizer=MUON), *overrides.split(), ranks=ranks)
    assert_same_steps(found, plain_experts())


class WithoutRounding(compat.TorchDispatchMode):
    """PyTorch's Muon iterates in bf16. Here a cast to that type, however spelt, only copies."""

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        if call is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
            return args[0].clone()
        return call(*args, **(kwargs or {}))


def wide_then_narrow():
    return nn.Sequential(nn.Linear(5, 9, bias=False), nn.Tanh(), nn.Linear(9, 2, bias=False))


def test_every_argument_of_pytorchs_is_there_with_its_default():
    ours, theirs = (inspect.signature(kind).parameters for kind in (muon.Muon, torch.optim.Muon))
    assert {n: ours[n].default for n in theirs} == {n: p.default for n, p in theirs.items()}


def test_the_unclamped_rate_shrinks_that_of_a_wide_matrix():
    def change(adjust_lr_fn):
        optimizer = {"type": "muon", "orthogonal": True, "adjust_lr_fn": adjust_lr_fn}
        settings = models.regression_settings(model=wide_then_narrow, optimizer=optimizer, steps=1)
        after = traced(settings, "optimizer.weight_decay=0").weights[0]
        torch.manual_seed(0)
        return [after[n] - weight for n, weight in wide_then_narrow().state_dict().items()]

    tall, wide = change("original")
    torch.testing.assert_close(
        change("spectral_unclamped"), [tall, wide * (2 / 9) ** 0.5], rtol=0, atol=1e-12
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"lr": 0.01, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5, "weight_decay": 3},
        {"lr": 0.01, "nesterov": False, "ns_steps": 8, "ns_coefficients": [2, -1.5, 0.5]},
        {"lr": 0.01, "eps": 10.0, "adjust_lr_fn": "original"},
        pytest.param(
            {"lr": 0.01, "adjust_lr_fn": "spectral_unclamped"},
            marks=pytest.mark.skipif(
                "spectral_unclamped" not in torch.optim.Muon.__doc__,
                reason="This PyTorch lacks it.",
            ),
        ),
    ],
)
def test_the_arguments_and_defaults_are_pytorchs(arguments):
    def theirs(model):
        return torch.optim.Muon(model.parameters(), **arguments)

    make = wide_then_narrow
    with WithoutRounding():
        expected = plain_loop(make, models.Points(), models.squared_error, 8, optimizer=theirs)
    optimizer = {"type": "muon", "orthogonal": True, **arguments}
    assert_same(traced(models.regression_settings(model=make, optimizer=optimizer)), expected)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.randn(3, 3))
        self.square = nn.Conv2d(1, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.wide = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
        self.line = nn.Conv1d(4, 5, 3)
        self.fc = nn.Linear(35, 10)

    def forward(self, images):
        x = self.wide(self.square((images + self.pos_embed)[:, None]).tanh())
        return self.fc(self.line(x.flatten(2).tanh()).flatten(1))


@pytest.mark.parametrize("ranks", [1, 3])
def test_kernels_are_matrices_even_with_fewer_rows_than_ranks(ranks):
    task = matrix.classify
    optimizer = plain("pos_embed", "fc")
    expected = plain_loop(Convolutions, matrix.Images(), task, 8, optimizer=optimizer)
    data = {"train": matrix.Images(), "shuffle": False}
    settings = models.regression_settings(model=Convolutions, task=task, data=data, optimizer=MUON)
    assert_same_steps(traced(settings, f"mesh.shard={ranks}", ranks=ranks), expected)


@pytest.mark.long
def test_unused_and_frozen_parameters_stay_as_they_are():
    def optimizer(model):
        model.branches.middle[0].requires_grad_(False)
        return plain("branches.idle.3")(model)

    how = models.Points(), models.squared_error, 8, 4
    expected = plain_loop(models.Branches, *how, optimizer=optimizer)
    settings = models.regression_settings(
        model=models.Branches, optimizer=MUON, steps=4, freeze="branches.middle.0"
    )
    assert_same_steps(traced(settings, "mesh.shard=2", "plan.blocks=[]", ranks=4), expected)


class Tied(models.Transformer):
    """The first and the last layer share a hidden matrix."""

    def __init__(self):
        super().__init__(depth=3)
        self.layers[2].key.weight = self.layers[0].key.weight


def test_stages_that_share_a_matrix_keep_equal_copies():
    how = models.Sequences(), models.token_loss
    expected = plain_loop(Tied, *how, optimizer=plain("table"))
    settings = models.transformer_settings(model=Tied, optimizer=MUON)
    assert_same_steps(traced(settings, "mesh.pipeline=2", ranks=2), expected)


@pytest.mark.long
def test_adapters_are_matrices_of_their_own():
    settings = models.transformer_settings(optimizer=MUON, lora={"rank": 3})
    one = traced(settings)
    assert "Muon    layers.*.query.lora_a (2), layers.*.query.lora_b (2)" in one.log
    name = "layers.1.merge.lora_b"  # It starts at zero.
    expected = -0.02 * PlainMuon.change(one.gradients[0][name])
    torch.testing.assert_close(one.weights[0][name], expected, rtol=0, atol=1e-12)
    assert_same(traced(settings, "mesh.shard=2", "mesh.tensor=2", ranks=4), one, 1e-10)


def _weights_as_on_an_accelerator(settings, *overrides):
    """There the host does not know of a skip, and the optimizer runs all the same."""
    with mock.patch.object(scalars, "is_free_to_read", lambda device: False):
        return [
            step.weights()
            for step in oarlock.train(None, ON_CPU, *overrides, out="run", **settings)
        ]


@pytest.mark.parametrize(("ranks", "shard"), [(1, 1), long(4, 2)])
def test_a_skipped_step_changes_nothing(ranks, shard):
    points = models.Points()
    points.targets[[0, 16]] = math.nan
    expected = reference_loop(
        models.perceptron,
        [batch for batch in batches_in_order(points, 8, 5) if batch[1].isfinite().all()],
        lambda model, batch: nn.functional.mse_loss(model(batch[0].double()), batch[1].double()),
        optimizer=plain("3"),
    )
    data = {"train": points, "shuffle": False}
    settings = models.regression_settings(data=data, optimizer=MUON, steps=5)
    layout = f"mesh.shard={shard}"
    on_host = traced(settings, layout, ranks=ranks).weights
    for found in on_host, *on_ranks(ranks, _weights_as_on_an_accelerator, settings, layout):
        torch.testing.assert_close(found[2], found[1], rtol=0, atol=0)
        torch.testing.assert_close(found[-1], expected.weights[-1], rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, "precision=bf16"),
        long(3, "precision=fp32 mesh.shard=3"),
        long(4, "precision=fp16 mesh.tensor=2 mesh.expert=2 sharding.offload=true"),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(ranks, overrides):
    run = functools.partial(
        traced, EXPERTS.settings(optimizer=MUON), *overrides.split(), ranks=ranks
    )
    assert_same(joined(run(out="run", last_step=1), run(out="run")), run(), tolerance=0)


def test_a_run_resumes_on_other_layouts():
    run = functools.partial(traced, EXPERTS.settings(optimizer=MUON), out="run")
    first = run("mesh.tensor=2", "mesh.expert=2", ranks=2, last_step=1)
    assert_same_steps(
        joined(first, run(last_step=2), run("mesh.shard=2", ranks=2)), plain_experts()
    )


@pytest.mark.long
def test_a_rollback_on_several_ranks_is_that_of_one_process():
    points = models.Points(80)
    points.targets[[24, 32]] = math.nan
    settings = models.regression_settings(
        data={"train": points, "shuffle": False}, optimizer=MUON, steps=7, checkpoint={"every": 2}
    )
    settings |= {"guard": {"most_skipped": 2, "rollback": 2}}
    one = traced(settings)
    found = traced(settings, "mesh.shard=2", ranks=4)
    assert len(found.weights) > 7
    torch.testing.assert_close(found.weights[-1], one.weights[-1], rtol=0, atol=1e-10)


def test_a_resumed_run_may_give_a_matrix_to_the_other_method():
    settings = models.regression_settings(optimizer=MUON)
    before = traced(settings, out="run", last_step=2).weights[-1]
    groups = [{"match": "0", "orthogonal": False}, {"match": "3", "orthogonal": True}]
    after = traced(settings | {"parameter_groups": groups}, out="run")
    (weights,) = after.weights
    (gradients,) = after.gradients
    expected = {
        "0.weight": (0.003, gradients["0.weight"] / (gradients["0.weight"].abs() + 1e-4)),
        "3.weight": (0.02, PlainMuon.change(gradients["3.weight"])),
    }
    for name, (rate, change) in expected.items():
        torch.testing.assert_close(weights[name], before[name] * (1 - rate * 0.1) - rate * change)


def test_groups_have_their_own_rates_and_the_start_shows_the_methods():
    groups = [
        {"name": "first", "match": "layers.0", "lr": 0.04, "adamw_lr": 0.001},
        {"name": "table", "match": "table", "lr": 0.1, "schedule": "constant"},
        {"match": "layers.1.merge", "orthogonal": False},
    ]
    found = traced(
        models.transformer_settings(
            optimizer=MUON, parameter_groups=groups, steps=2, schedule=[{"end": 0}]
        )
    )
    assert {name: rate for name, rate in found.records[-1].items() if name.startswith("lr")} == {
        "lr": 0.01,
        "lr/adamw": 0.0015,
        "lr/first": 0.02,
        "lr/first/adamw": 0.0005,
        "lr/table": 0.1,
        "lr/2": 0.0015,
    }
    (line,) = re.findall("Muon    (.*)", found.log)
    assert "layers.*.query.weight (2)" in line and "layers.0.merge.weight" in line
    assert re.search("AdamW   .*table.weight", found.log)


def test_a_scheduler_moves_the_momentum_of_each_method():
    def make():
        return nn.Sequential(nn.Linear(5, 2, bias=False))

    def theirs(model):
        optimizer = torch.optim.Muon(model.parameters())
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, 8)

    with WithoutRounding():
        expected = plain_loop(make, models.Points(), models.squared_error, 8, 8, optimizer=theirs)
    settings = models.regression_settings(
        model=make,
        steps=8,
        optimizer={"type": "muon", "orthogonal": True},
        schedule={"type": lr_scheduler.OneCycleLR, "max_lr": 0.1},
    )
    assert_same(traced(settings), expected)


def left_to_adamw(model):
    shapes, hidden = find_matrices(model)
    return set(shapes) - hidden


def test_the_rule_finds_embeddings_and_output_layers():
    class Vision(nn.Module):
        def __init__(self):
            super().__init__()
            self.classifier = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3))
            self.value_head = nn.Linear(4, 2)
            self.cls, self.places = (nn.Parameter(torch.zeros(1, n, 4)) for n in (1, 5))
            self.norm = nn.LayerNorm((5, 4))
            self.patches = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2))
            self.memory = nn.LSTM(4, 4)
            self.attend = nn.MultiheadAttention(4, 2)

    class Headless(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(5, 4)
            self.layers = nn.ModuleList(models.Layer(4, 0) for _ in range(2))

    assert left_to_adamw(Vision()) == {
        *("classifier.2.weight", "value_head.weight", "cls", "places", "norm.weight", "norm.bias"),
        "patches.parametrizations.weight.original0",
    }
    assert find_matrices(Vision())[0]["patches.parametrizations.weight.original1"] == (1, 4, 6)
    assert left_to_adamw(Headless()) == {"words.weight"}
    assert left_to_adamw(models.Transformer(tied=False)) == {"table.weight", "output.weight"}
    assert left_to_adamw(matrix.mixture(tied=False)) == {"embed.weight", "head.weight"}


@pytest.mark.long
def test_the_rule_knows_the_models_of_transformers():
    import transformers

    sizes = hub_models.SIZES | hub_models.GROUPED | hub_models.MIXTURE
    mixture = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    assert left_to_adamw(mixture) == {"model.embed_tokens.weight", "lm_head.weight"}
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(**hub_models.SIZES))
    assert left_to_adamw(gpt) == {"transformer.wte.weight", "transformer.wpe.weight"}
    config = transformers.BertConfig(**hub_models.SIZES, intermediate_size=8)
    left = left_to_adamw(transformers.BertForSequenceClassification(config))
    assert {name for name in left if "embeddings" not in name} == {"classifier.weight"}


def test_a_table_gets_sparse_adam_with_adamws_arguments():
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = oarlock.nn.Table(64, 5)
            self.net = models.perceptron()

        def forward(self, inputs):
            return self.net(self.table(models.index_of(inputs)))

    settings = models.regression_settings(model=Lookup, steps=1)
    ours = traced(settings | {"optimizer": MUON})
    adam = traced(settings | {"optimizer": {"type": "adam", "lr": 0.003, "eps": 1e-4}})
    assert torch.equal(ours.weights[0]["table.weight"], adam.weights[0]["table.weight"])


class Reads(compat.TorchDispatchMode):
    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        assert call is not torch.ops.aten._local_scalar_dense.default, "It waits for the device."
        return call(*args, **(kwargs or {}))


def _watch_a_step(at_once, overrides):
    """The weights, the batches that this rank orthogonalises, and its collectives' sizes."""
    batches = []
    sent = []
    plain_step = muon.Muon.step
    plain_work = muon.newton_schulz

    def step(self):
        def noting(name, collective):
            return lambda x, *a, **k: (sent.append((name, x.numel())), collective(x, *a, **k))

        names = "all_reduce", "all_to_all_single"
        with mock.patch.multiple(dist, **{n: noting(n, getattr(dist, n)) for n in names}), Reads():
            plain_step(self)

    def orthogonalised(x, *how):
        batches.append(tuple(x.shape))
        return plain_work(x, *how)

    muon.Muon.step = step
    muon.newton_schulz = orthogonalised
    distribution.ELEMENTS_AT_ONCE = at_once
    settings = models.transformer_settings(optimizer=MUON, steps=1, **{"model.depth": 4})
    for done in oarlock.train(None, ON_CPU, *overrides, out=f"run-{at_once}", **settings):
        weights = done.weights()
    return weights, batches, sent


def test_each_matrix_is_orthogonalised_once_in_few_batches_and_bounded_rounds():
    roomy, tight = (on_ranks(4, _watch_a_step, n, ["mesh.shard=2"]) for n in (2**24, 512))
    torch.testing.assert_close(tight[0][0], roomy[0][0], rtol=0, atol=1e-12)
    for _, batches, sent in roomy:
        assert sorted(batches) == [(1, 16, 32), (1, 32, 16), (4, 16, 16)]
        assert Counter(name for name, _ in sent) == {"all_to_all_single": 2, "all_reduce": 1}
    for _, batches, sent in tight:
        assert sum(count for count, *_ in batches) == 6
        assert max(map(math.prod, batches)) == max(size for _, size in sent) == 512


def _in_bf16(overrides):
    muon._working_dtype = lambda *_: torch.bfloat16
    settings = EXPERTS.settings(optimizer=MUON, steps=1)
    run = oarlock.train(None, ON_CPU, "precision=fp32", *overrides, out="run", **settings)
    return [step.weights() for step in run]


@pytest.mark.long
def test_the_iteration_in_bf16_is_close():
    found = on_ranks(4, _in_bf16, ["mesh.shard=2"])
    torch.testing.assert_close(found[0], found[3], rtol=0, atol=0)
    name = "blocks.1.attention.qkv.weight"
    weights = plain_experts().weights
    a_step = (weights[1][name] - weights[0][name]).norm()
    assert 1e-3 < (found[0][0][name] - weights[0][name]).norm() / a_step < 0.1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": MUON | {"momentum": 1}}, "momentum should be .* but it is 1"),
        ({"optimizer": MUON | {"adjust_lr_fn": "rms"}}, "match_rms_adamw"),
        ({"optimizer": MUON | {"ns_coefficients": [1, 2]}}, "optimizer.ns_coefficients"),
        ({"parameter_groups": [{"ndim": 1, "adamw_lr": -1}]}, "groups.0: adamw_lr should be"),
        ({"parameter_groups": [{"ndim": 1, "eps": 1e-5}]}, "groups.0.eps has no effect"),
        ({"parameter_groups": [{"ndim": 1, "orthogonal": True}]}, "orthogonal has no effect"),
        ({"parameter_groups": [{"match": "0.weight", "betas": [0, 0]}]}, "betas has no effect"),
        ({"optimizer": lambda groups: muon.Muon(groups)}, "not through a factory"),
        ({"optimizer": "torch.optim:Muon"}, "nothing but matrices. Use optimizer.type=muon"),
    ],
)
def test_mistakes_are_refused(change, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(models.regression_settings(**{"optimizer": MUON, **change}))


def test_pytorchs_muon_is_refused_on_split_matrices():
    settings = models.transformer_settings(optimizer="torch.optim:Muon")
    settings |= {"freeze": ["**.bias", "**.first_norm", "**.second_norm", "last_norm"]}
    with pytest.raises(oarlock.OarlockError, match="Muon cannot update parameters that are"):
        traced(settings, "mesh.tensor=2", ranks=2)


@pytest.mark.long
def test_check_and_plan_take_muon():
    words = ["lm-moe", "optimizer.type=muon", "model.depth=2", "mesh.shard=2", "mesh.tensor=2"]
    command("check", *words, "model.width=32", "vars.length=16")
    (memory,) = json.loads(command("plan", *words, "--json").stdout)["as_set"]["memory"]
    assert 1 < memory["optimizer"] / memory["weights"] < 1.05  # One tensor, where AdamW has two.
