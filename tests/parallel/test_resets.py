"""With `meta_device`, a rank draws its own share of the values, and they are as the method says."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.models import regression_settings
from support.processes import on_ranks
from support.traces import traced
from torch import nn

import oarlock
from oarlock import compat
from oarlock.parallel import meta, sharded_init, tiled_init

SHAPE = (300, 700)


class Holder(nn.Module):
    def __init__(self, reset):
        super().__init__()
        self.a = nn.Parameter(torch.empty(SHAPE))
        self.b = nn.Parameter(torch.empty(SHAPE))
        self.reset = reset

    def reset_parameters(self):
        self.reset(self.a, self.b)


def filled(reset, seed=0):
    with meta.parameters_on_meta():
        model = Holder(reset)
    meta.allocate(model, torch.device("cpu"), torch.device("cpu"))
    missing = sharded_init.reset_parameters(model, {}, dict(model.named_parameters()), seed, True)
    return model.a.detach(), model.b.detach(), missing


def on_slices(a, b):
    a.fill_(1).mul_(3)
    a[7].zero_()
    a.data[100:230, 500:600].add_(torch.tensor(2.0)).clamp_(max=4)
    a.T[513].neg_()
    b.view(-1).fill_(2)
    b[:, 3:4].div_(8)


def on_no_box(a, b):
    nn.init.ones_(a)
    a[::2].mul_(2)
    a.view(-1)[650:750].zero_()
    a.add_(1)
    nn.init.eye_(b)
    b.diagonal().mul_(5)


def from_each_other(a, b):
    scale = torch.tensor(2.0)
    a.fill_(scale)
    scale += 1
    b.copy_(a * torch.arange(SHAPE[1]))
    a.add_(b.mean())
    b.fill_(a[0, 0]).sub_(1)


@pytest.mark.parametrize("reset", [on_slices, on_no_box, from_each_other])
def test_the_values_are_those_of_an_ordinary_call(reset):
    expected = torch.empty(2, *SHAPE)
    reset(*expected)
    *found, missing = filled(reset)
    assert not missing and torch.equal(torch.stack(found), expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.normal_(1, 2),
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        lambda x: nn.init.trunc_normal_(x, std=2, a=-1, b=3),
        lambda x: x.uniform_(-0.9, 0.9).erfinv_(),
        lambda x: x.bernoulli_(0.3),
    ],
)
def test_draws_have_their_distribution_and_are_independent(draw):
    a, b, _ = filled(lambda a, b: (draw(a), draw(b)))
    torch.manual_seed(0)
    expected = draw(torch.empty(SHAPE))
    levels = torch.linspace(0.02, 0.98, 13)
    tolerance = 0.03 * expected.std()
    torch.testing.assert_close(
        a.quantile(levels), expected.quantile(levels), rtol=0, atol=tolerance
    )
    other_seed, _, _ = filled(lambda a, b: draw(a), seed=1)
    corners = [a[:64, :188], a[64:128, :188], a[:64, 512:], b[:64, :188], other_seed[:64, :188]]
    correlations = torch.corrcoef(torch.stack(corners).flatten(1))
    assert (correlations - torch.eye(5)).abs().max() < 0.04


def test_a_drawn_tensor_reads_as_what_it_ends_as():
    a, b, _ = filled(lambda a, b: b.copy_(a.normal_()))
    assert torch.equal(a, b)


def test_a_methods_own_generator_decides_its_draws():
    def reset(a, b):
        for tensor in (a, b):
            tensor.normal_(generator=torch.Generator().manual_seed(3))

    a, b, _ = filled(reset)
    assert torch.equal(a, b) and torch.equal(a, filled(reset, seed=1)[0])


def test_what_is_only_scaled_or_partly_written_is_missing():
    assert filled(lambda a, b: (a.mul_(2), b[1:].zero_()))[2] == ["a", "b"]


@given(st.data(), st.lists(st.integers(1, 9), max_size=3))
def test_any_box_has_the_values_of_the_whole(data, shape):
    def some_box():
        starts = [data.draw(st.integers(0, size - 1)) for size in shape]
        stops = [data.draw(st.integers(a + 1, b)) for a, b in zip(starts, shape, strict=True)]
        return tuple(map(range, starts, stops))

    def cut(tensor, box):
        return tensor[tuple(slice(span.start, span.stop) for span in box)]

    everything = tuple(map(range, shape))
    writes = [
        tiled_init.TileWrite(
            box, lambda tile, generator: tile.uniform_(generator=generator), 1000 * n
        )
        for n, box in enumerate([everything, some_box()])
    ]
    box = some_box()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_init, "_TILE_WIDTH", 2)
        patch.setattr(tiled_init, "_TILE_ELEMENTS", 6)
        whole = tiled_init.replay_writes(everything, writes, shape, torch.float64)
        assert torch.equal(
            tiled_init.replay_writes(box, writes, shape, torch.float64), cut(whole, box)
        )
    assert len(whole.unique()) == math.prod(shape)
    assert tiled_init.box_of_view(cut(whole, box), shape) == box


class Wide(nn.Sequential):
    """Its layers draw their weights, and it draws them again."""

    def __init__(self):
        first = models.perceptron()
        width = next(first.parameters()).shape[1]
        last = list(first.parameters())[-1].shape[0]
        super().__init__(nn.Linear(width, 1024), nn.Linear(1024, 1024), nn.Linear(1024, last))

    def reset_parameters(self):
        nn.init.trunc_normal_(self[1].weight, std=0.02)
        self[1].weight[0].zero_()


WIDE = {"model": Wide, "meta_device": True, "steps": 1, "optimizer.lr": 0, "precision": "fp32"}


class Drawn(compat.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (torch.ops.aten.normal_, torch.ops.aten.uniform_):
            self.count += 0 if args[0].is_meta else args[0].numel()
        return operator(*args, **(kwargs or {}))


def numbers_drawn(*overrides):
    with Drawn() as drawn, pytest.MonkeyPatch.context() as patch:
        plain = sharded_init.reset_parameters

        def counted(*args):
            before = drawn.count
            missing = plain(*args)
            counts.append(drawn.count - before)
            return missing

        counts = []
        patch.setattr(sharded_init, "reset_parameters", counted)
        for _ in oarlock.train(None, *overrides, out="run", **regression_settings(**WIDE)):
            pass
    return counts[0]


@pytest.mark.parametrize("layout", ["mesh.shard=2", "mesh.tensor=2"])
def test_a_rank_draws_its_own_share_once(layout):
    plan = "plan={columns: ['0'], rows: ['1']}"
    for count in on_ranks(2, numbers_drawn, layout, plan):
        assert 0.5 < count / 1024**2 < 0.52


def test_many_tiles_are_the_same_on_an_uneven_layout():
    settings = regression_settings(**WIDE)
    found = traced(settings, "mesh.shard=3", ranks=3).weights
    torch.testing.assert_close(found, traced(settings).weights, rtol=0, atol=0)
