"""Code that takes a rank's features or tokens for all of them is refused, and no other code."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.attention import Fused
from support.processes import on_ranks
from support.traces import plain_loop
from torch import nn

import oarlock
from oarlock.errors import LayoutMismatch
from oarlock.parallel import trial
from oarlock.parallel.plan import resolve_plan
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


# Each is the code between a column and a row layer, the column's width, its parts, and the fault.
STRETCHES = {
    "by head size": (lambda x: attention(x, x, x, is_causal=True), 16, None, None),
    "one head a rank": (lambda x: attention(x, x, x, shape=(-1, 8)), 16, None, None),
    "fixed heads": (lambda x: attention(x, x, x, shape=(2, -1)), 16, None, "fixed head count"),
    "fused": (lambda x: attention(*x.chunk(3, -1)), 48, 3, None),
    "fused as plain": (lambda x: attention(*x.chunk(3, -1)), 48, None, "parts: {up: 3}"),
    "fused by view": (lambda x: attention(*x.unflatten(-1, (3, -1)).unbind(2)), 48, 3, None),
    "view as plain": (lambda x: x.unflatten(-1, (3, -1)).sum(2), 48, None, "reshapes"),
    "per head": (lambda x: merged(attend(*heads(x, -1, 12).chunk(3, -1))), 48, None, None),
    "per head in parts": (lambda x: x.unflatten(-1, (-1, 2)).sum(-1), 32, 2, "another order"),
    "gated": (lambda x: gated(*x.chunk(2, -1)), 32, 2, None),
    "glu": (F.glu, 32, 2, None),
    "glu as plain": (F.glu, 32, None, "parts: {up: 2}"),
    "interleaved gate": (lambda x: gated(x[..., ::2], x[..., 1::2]), 32, None, None),
    "grouped": (lambda x: grouped(x, lambda k: k.repeat_interleave(2, 1)), 32, [2, 1, 1], None),
    "tiled": (lambda x: grouped(x, lambda k: k.repeat(1, 2, 1, 1)), 32, [2, 1, 1], "another order"),
    "grouped as plain": (lambda x: grouped(x, lambda k: k[:, :1]), 32, None, "[2, 1, 1]"),
    "norm of a head": (lambda x: merged(F.rms_norm(heads(x), (4,))), 16, None, None),
    "head by head": (
        lambda x: torch.cat([h.softmax(-1) for h in x.split(4, -1)], -1),
        16,
        None,
        None,
    ),
    "over tokens": (lambda x: x.cumsum(1) - x.mean(1, keepdim=True), 16, None, None),
    "only logged": (logged, 16, None, None),
    "softmax": (lambda x: x.softmax(-1), 16, None, "'softmax'"),
    "after a look": (after_a_look, 16, None, "'softmax'"),
    "in place": (written_in_place, 16, None, "'softmax'"),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[-1:]), 16, None, "mixes"),
    "group norm": (lambda x: F.group_norm(x.mT, 2).mT, 16, None, "mixes"),
    "unit length": (lambda x: F.normalize(x, dim=-1), 16, None, "reduces over"),
    "one head": (lambda x: attend(x, x, x, scale=1), 16, None, "reduces over"),
    "scaled by width": (lambda x: x / x.shape[-1], 16, None, "the number of"),
    "slopes": (with_slopes, 16, None, "numbers"),
    "doubled": (lambda x: torch.cat([x.sin(), x.cos()], -1), 8, None, "another order"),
}


def with_loss(x):
    rows = x.flatten(0, 1)
    return -rows.log_softmax(-1)[torch.arange(len(rows)), rows.argmax(-1)].mean()


def in_chunks(x):
    return torch.cat([chunk.tanh() for chunk in x.chunk(2, 1)], 1)


# Each is some code that gets a rank's tokens, and its fault.
TOKENS = {
    "by token": (lambda x: F.layer_norm(x, (16,)).softmax(-1), None),
    "in chunks": (in_chunks, None),
    "kernel of one": (lambda x: F.conv1d(x.mT, torch.ones(16, 16, 1)).mT, None),
    "convolution": (lambda x: F.conv1d(x.mT, torch.ones(16, 16, 3), padding=1).mT, "convolution"),
    "pooling": (lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT, "pool"),
    "cumsum": (lambda x: x.cumsum(1), "cumsum"),
    "centred": (lambda x: x - x.mean(1, keepdim=True), "'mean'"),
    "first token": (lambda x: x + x[:, :1], "'slice'"),
    "shift": (lambda x: F.pad(x, (0, 0, 1, -1)), "pad"),
    "plain attention": (lambda x: attention(x, x, x), "mixes"),
    "recurrence": (lambda x: nn.GRU(16, 16, batch_first=True)(x)[0], "mixes"),
    "arange": (lambda x: x + torch.arange(x.shape[1])[:, None], "'arange'"),
    "table of positions": (lambda x: x + torch.ones(1, 12, 16)[:, : x.shape[1]], "numbers"),
}


class Block(nn.Module):
    def __init__(self, before=torch.tanh, between=torch.tanh, width=16, parts=None):
        super().__init__()
        self.before = before
        self.between = between
        self.up = nn.Linear(16, width)
        self.down = nn.Linear(16, 16)
        self.plan = {"columns": "up", "rows": "down", "parts": {"up": parts} if parts else {}}

    def forward(self, x):
        return self.down(self.between(self.up(self.before(x))))


def arguments(length):
    def on_device(device):
        x = torch.ones(2, length, 16, device=device)
        return contextlib.nullcontext(trial.ForwardArguments((x,), {}, {}))

    return on_device


def on_tensor_ranks(model, **plan):
    resolved = resolve_plan(model, PlanConfig(**plan))
    return trial.try_tensor_degree(model, resolved, 2, arguments(12)).mismatch


def on_context_ranks(model):
    plan = resolve_plan(model, PlanConfig())
    return trial.find_token_mixing(model, plan, arguments(12), arguments(6))


def unexpected(name, mismatch, fault):
    is_expected = mismatch is None if fault is None else fault in str(mismatch)
    return [] if is_expected else [f"{name}: {mismatch}"]


def _judge_stretches():
    wrong = []
    for name, (between, width, parts, fault) in STRETCHES.items():
        wrong += unexpected(name, on_tensor_ranks(Block(torch.tanh, between, width, parts)), fault)
    return wrong


def _judge_tokens():
    wrong = []
    plan = {"blocks": ["0"], "columns": ["0.up"], "rows": ["0.down"], "sequence_parallel": True}
    for name, (before, fault) in TOKENS.items():
        wrong += unexpected(name, on_context_ranks(Block(before)), fault)
        wrong += unexpected(name, on_tensor_ranks(nn.Sequential(Block(before)), **plan), fault)
    scored = nn.Sequential(Block())
    scored.register_forward_hook(lambda _, __, output: with_loss(output))
    return wrong + unexpected("a loss in the model", on_context_ranks(scored), None)


@pytest.mark.parametrize("judge", [_judge_stretches, _judge_tokens])
def test_only_code_that_mixes_a_split_dimension_is_at_fault(judge):
    (wrong,) = on_ranks(1, judge)
    assert not wrong, "\n".join(wrong)


class Stretch(Block):
    def __init__(self, name: str):
        super().__init__(torch.tanh, *STRETCHES[name][:3])
        self.table = nn.Embedding(models.VOCABULARY, 16)

    def forward(self, tokens):
        return super().forward(self.table(tokens))


def _gradients_on_this_rank():
    found = {}
    for number, name in enumerate(STRETCHES):
        settings = models.transformer_settings(model=functools.partial(Stretch, name), steps=1)
        layout = "mesh.tensor=2", "layout_independent=false", "runtime.device=cpu"
        for step in oarlock.train(None, *layout, out=f"run{number}", **settings):
            found[name] = step.gradients()["table.weight"].clone()
    return found


@pytest.mark.long
def test_the_faults_are_those_that_change_the_gradients():
    found, _ = on_ranks(2, _gradients_on_this_rank)
    for name, (*_, fault) in STRETCHES.items():
        model = functools.partial(Stretch, name)
        expected = plain_loop(model, models.Sequences(), models.token_loss, steps=1)
        is_same = torch.allclose(found[name], expected.gradients[0]["table.weight"], 0, 1e-12)
        assert is_same == (fault is None), name


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(models.VOCABULARY, models.VOCABULARY)
        self.attend = oarlock.nn.Attention()
        self.plan = {"sequence_fields": ["tokens", "labels"]}

    def forward(self, tokens):
        x = self.table(tokens).cumsum(1)[:, None]
        return self.attend(x, x, x)[:, 0]


def _refusals():
    fixed = {"type": Fused, "how": "fixed count"}
    refusals = []
    for model, axis in [(fixed, "tensor"), (Counting, "context")]:
        settings = models.transformer_settings(model=model)
        with pytest.raises(LayoutMismatch) as caught:
            oarlock.train(
                None, f"mesh.{axis}=2", "runtime.device=cpu", out=axis, **settings
            ).finish()
        refusals.append((caught.value.module, str(caught.value)))
    return refusals


def test_all_ranks_refuse_and_name_the_line():
    first, second = on_ranks(2, _refusals)
    assert first == second
    assert [module for module, _ in first] == ["blocks.0.attention", "forward"]
    assert "attention.py, line" in first[0][1]
    assert all("layout_independent: false" in message for _, message in first)
