"""Whatever a model's own code does with split features or tokens, it equals a plain loop."""

import contextlib
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.attention import Fused
from support.marks import long
from support.processes import on_ranks
from support.traces import assert_same, plain_loop, traced, traced_together
from torch import nn

import oarlock
from oarlock.parallel.plan import resolve_plan
from oarlock.parallel.splitting.trial import SplitRequest, find_split
from oarlock.parallel.trial import ForwardArguments
from oarlock.settings.schema import PlanConfig

attend = F.scaled_dot_product_attention


def heads(x, *shape):
    return x.unflatten(-1, shape or (-1, 4)).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).flatten(2)


def attention(*parts, shape=(), **options):
    return merged(attend(*(heads(part, *shape) for part in parts), **options))


def gated(gate, up):
    return F.silu(gate) * up


def grouped(x, repeat):
    query, key, value = map(heads, x.split([x.shape[-1] // 2, *[x.shape[-1] // 4] * 2], -1))
    return merged(attend(query, repeat(key), repeat(value)))


def with_slopes(x):
    x = heads(x)
    return merged(x * torch.linspace(0, 1, 8)[: x.shape[1], None, None])


def written_in_place(x):
    result = torch.zeros_like(x)
    result[:, :1] = x[:, :1].softmax(-1)
    return result


def logged(x):
    logged.largest = x.abs().max()
    return x


def after_a_look(x):
    return x if x.isnan().any() else x.softmax(-1)


def multi_query(x):
    query, key, value = map(heads, x.split([16, 4, 4], -1))
    return merged(attend(query, key, value, enable_gqa=True))


def by_einsum(x):
    query, key, value = x.unflatten(-1, (3, 4, 4)).unbind(2)
    weights = torch.einsum("bqhd,bkhd->bhqk", query, key).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, value).flatten(2)


def rotated(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * (0.6 + 0.8j)).flatten(-2)


def four_heads(*parts):
    return attention(*parts, shape=(4, -1), is_causal=True)


# Each is the code between two linear layers, the first one's width, and its rows on rank 0 if the
# two can be split. In the picture of those rows, a character stands for 4 of them.
STRETCHES = {
    "by head size": (lambda x: attention(x, x, x, is_causal=True), 16, "xx.."),
    "fixed heads": (lambda x: four_heads(x, x, x), 16, "xx.."),
    "fused": (lambda x: four_heads(*x.chunk(3, -1)), 48, "xx..xx..xx.."),
    "fused by view": (lambda x: attention(*x.unflatten(-1, (3, -1)).unbind(2)), 48, "xx.." * 3),
    "per head": (lambda x: merged(attend(*heads(x, -1, 12).chunk(3, -1))), 48, "xxxxxx......"),
    "einsum": (by_einsum, 48, "xx..xx..xx.."),
    "grouped": (lambda x: grouped(x, lambda k: k.repeat_interleave(2, 1)), 32, "xx..x.x."),
    "tiled": (lambda x: grouped(x, lambda k: k.repeat(1, 2, 1, 1)), 32, "x.x.x.x."),
    "multi-query": (multi_query, 24, "xx..x."),
    "complex rotation": (lambda x: four_heads(rotated(x), x, x), 16, "xx.."),
    "gated": (lambda x: gated(*x.chunk(2, -1)), 32, "xx..xx.."),
    "interleaved gate": (lambda x: gated(x[..., ::2], x[..., 1::2]), 32, "xxxx...."),
    "norm of a head": (lambda x: merged(F.rms_norm(heads(x), (4,))), 16, "xx.."),
    "norm of all heads": (lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(), 16, "xx.."),
    "over tokens": (lambda x: x.cumsum(1) - x.mean(1, keepdim=True), 16, "xx.."),
    "scaled by width": (lambda x: x / x.shape[-1], 16, "xx.."),
    "slopes": (with_slopes, 16, "xx.."),
    "doubled": (lambda x: torch.cat([x.sin(), x.cos()], -1), 8, "x."),
    "only logged": (logged, 16, "xx.."),
    "softmax": (lambda x: x.softmax(-1), 16, None),
    "after a look": (after_a_look, 16, None),
    "in place": (written_in_place, 16, None),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[-1:]), 16, None),
    "group norm": (lambda x: F.group_norm(x.mT, 2).mT, 16, None),
    "one head": (lambda x: attend(x, x, x, scale=1), 16, None),
}
NEED_A_GATHER = {"multi-query", "only logged"}

# Each is some code that gets the hidden states, and the operation that has to gather the tokens.
TOKENS = {
    "by token": (lambda x: F.layer_norm(x, (16,)).softmax(-1), None),
    "in chunks": (lambda x: torch.cat([chunk.tanh() for chunk in x.chunk(2, 1)], 1), None),
    "centred": (lambda x: x - x.mean(1, keepdim=True), None),
    "attention": (lambda x: attention(x, x, x, is_causal=True), None),
    "plain products": (
        lambda x: (x @ x.mT + torch.ones(12, 12).tril().log()).softmax(-1) @ x,
        None,
    ),
    "positions": (lambda x: x + torch.arange(x.shape[1])[:, None], None),
    "convolution": (lambda x: F.conv1d(x.mT, x.new_ones(16, 16, 3) / 9, padding=1).mT, "conv1d"),
    "pooling": (lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT, "avg_pool1d"),
    "cumsum": (lambda x: x.cumsum(1), "cumsum"),
    "first token": (lambda x: x + x[:, :1], "__getitem__"),
    "shift": (lambda x: F.pad(x, (0, 0, 1, -1)), "pad"),
    "windows": (lambda x: x.unflatten(1, (3, 4)).flip(2).flatten(1, 2), "unflatten"),
}


class Block(nn.Module):
    def __init__(self, before=torch.tanh, between=torch.tanh, width=16):
        super().__init__()
        self.before = before
        self.between = between
        self.up = nn.Linear(16, width)
        self.down = nn.Linear(16, 16)

    def forward(self, x):
        return self.down(self.between(self.up(self.before(x))))


class Stack(nn.Module):
    """Has a block for each of the stretches or of the pieces of code for tokens."""

    def __init__(self, kind: str):
        super().__init__()
        self.table = nn.Embedding(models.VOCABULARY, 16)
        if kind == "stretches":
            blocks = [Block(torch.tanh, *stretch[:2]) for stretch in STRETCHES.values()]
        else:
            blocks = [Block(before) for before, _ in TOKENS.values()]
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(16, models.VOCABULARY)

    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = F.rms_norm(x + block(x), (16,))
        return self.head(x)


def _split_of(kind, tensor, context):
    model = Stack(kind)
    request = SplitRequest(resolve_plan(model, PlanConfig()), tensor, context, 2, (), False)
    arguments = ForwardArguments((models.Sequences().tokens[:2],), {})
    return find_split(model, request, lambda device: contextlib.nullcontext(arguments))


def test_heads_and_fused_parts_are_found_with_no_plan():
    (split,) = on_ranks(1, _split_of, "stretches", 2, 1)
    found = {}
    for number, name in enumerate(STRETCHES):
        up = split.weights.get(f"blocks.{number}.up.weight")
        found[name] = up and "".join(".x"[not owner] for owner in up.owners[::4])
        assert (f"blocks.{number}.down.weight" in split.weights) == bool(up)
    assert found == {name: rows for name, (*_, rows) in STRETCHES.items()}
    names = list(STRETCHES)
    assert {names[int(gather.module.split(".")[1])] for gather in split.gathers} == NEED_A_GATHER


def test_only_what_mixes_tokens_gathers_them():
    (split,) = on_ranks(1, _split_of, "tokens", 1, 2)
    found = {gather.module: gather.operation for gather in split.gathers}
    expected = enumerate(operation for _, operation in TOKENS.values())
    assert found == {f"blocks.{number}": operation for number, operation in expected if operation}


BLIND_PLAN = "plan.columns=[blocks.*.up] plan.rows=[blocks.*.down]"
SEQUENCE_PARALLEL = "mesh.tensor=2 plan.sequence_parallel=true"


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, ["mesh.tensor=2", f"mesh.tensor=2 {BLIND_PLAN}", "mesh.context=2"]),
        long(2, [SEQUENCE_PARALLEL, f"{SEQUENCE_PARALLEL} {BLIND_PLAN} recompute=true"]),
        long(3, ["mesh.tensor=3", f"mesh.tensor=3 {BLIND_PLAN}", "mesh.context=3"]),
        long(4, ["mesh.tensor=4", f"{SEQUENCE_PARALLEL} mesh.context=2"]),
        long(4, ["mesh.tensor=2 mesh.shard=2", "mesh.context=2 mesh.shard=2 recompute=true"]),
    ],
)
def test_any_code_has_the_gradients_of_a_plain_loop(ranks, layouts):
    for kind in ("stretches", "tokens"):
        model = functools.partial(Stack, kind)
        expected = plain_loop(model, models.Sequences(), models.token_loss, steps=1)
        settings = models.transformer_settings(model=model, steps=1)
        for trace in traced_together([(settings, layout) for layout in layouts], ranks):
            assert_same(trace, expected, 1e-10)


def test_the_start_says_what_is_split_and_what_is_not():
    settings = models.transformer_settings(model={"type": Stack, "kind": "tokens"}, steps=1)
    log = traced(settings, "mesh.tensor=2", "mesh.context=2", ranks=4).log
    assert "columns blocks.*.up; rows blocks.*.down; vocabulary table" in log
    assert "Context splits the tokens in blocks.*" in log
    assert re.search(r"Whole .*conv1d, avg_pool1d, cumsum.* in blocks\.\* \(context\)", log)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.abs()


class Recomputed(torch.autograd.Function):
    """A checkpoint as diffusion models write it."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.call = block, x.detach().requires_grad_(), weights
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        block, x, weights = ctx.call
        with torch.enable_grad():
            return None, *torch.autograd.grad(block(x), [x, *weights], gradient)


class Habits(Fused):
    """Does what research code does with activations, weights and gradients."""

    def __init__(self):
        super().__init__()
        self.plan = {}
        self.register_buffer("seen", torch.zeros(48))
        self.kept = []
        self.decayed = [block.attention.out.weight for block in self.blocks]
        self.table.weight.factor = 2
        for weight in (self.table.weight, self.blocks[0].norm.bias):
            weight.register_hook(lambda gradient: gradient - gradient.abs() / 2)

    def forward(self, tokens):
        first, second = self.blocks
        second.attention.out.weight.data.clamp_(-0.2, 0.2)
        x = self.table(tokens) * self.table.weight.factor
        x = Recomputed.apply(first, x, *first.parameters())
        features = second.attention.qkv(x)
        self.seen = features.detach().mean((0, 1))
        self.kept.append(features.detach())
        (slope,) = torch.autograd.grad(features.tanh().sum(), x, create_graph=True)
        penalty = sum(weight.square().mean() for weight in (*self.parameters(), *self.decayed))
        return self.output(second(Reversed.apply(x + slope / 9))) * (1 + penalty)


def _what_one_rank_sees(layout, out):
    settings = models.transformer_settings(model=Habits, steps=1)
    run = oarlock.train(None, layout, "runtime.device=cpu", out=out, **settings)
    for step in run:
        gradients = step.gradients()
        x = run.model.table(torch.arange(3)).detach().requires_grad_()
        logits = run.model.output(x)
        (saliency,) = torch.autograd.grad(logits.sin().sum(), x)
    assert type(logits) is type(run.model.seen) is type(run.model.kept[-1]) is torch.Tensor
    return gradients, logits.detach(), saliency, run.model.seen, run.model.kept[-1]


@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_habits_of_research_code_give_what_one_process_gives(axis, tmp_path):
    expected = _what_one_rank_sees(f"mesh.{axis}=1", tmp_path / "one")
    found = on_ranks(2, _what_one_rank_sees, f"mesh.{axis}=2", tmp_path / "two")
    torch.testing.assert_close(found, [expected] * 2)


def _refusals(out):
    messages = []
    for axis in ("tensor", "context"):
        settings = models.regression_settings(model=functools.partial(nn.Linear, 5, 2))
        with pytest.raises(oarlock.InputError) as caught:
            oarlock.train(
                None, f"mesh.{axis}=2", "runtime.device=cpu", out=out, **settings
            ).finish()
        messages.append(str(caught.value))
    return messages


def test_an_axis_that_would_split_nothing_is_refused(tmp_path):
    for messages in on_ranks(2, _refusals, tmp_path):
        assert ["would split nothing" in message for message in messages] == [True, True]
