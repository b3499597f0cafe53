"""Every rule gives the values and the gradients of the plain operation, however it is split."""

import math
import random
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.processes import on_ranks

from oarlock.distributed.process_groups import init_distributed
from oarlock.errors import OarlockError
from oarlock.split import layouts
from oarlock.split.gradients import GradientPatches
from oarlock.split.layouts import Axis, Split
from oarlock.split.state import state
from oarlock.split.tensor import SplitTensor, all_whole, local_part, whole, wrap

SHAPE = (4, 6, 8)
IDS = torch.randint(8, (4, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS == 1, -100)
WEIGHT = torch.linspace(0.5, 2, 8, dtype=torch.float64)


class ClampGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.3, 0.3) * ctx.saved_tensors[0].cos()


clamp_gradient = ClampGradient.apply


def hooked(x, y):
    x = x * 2
    x.register_hook(lambda gradient: gradient / gradient.norm())
    return x.exp() @ y.mT


def write_through_view(x, y):
    x = x.clone()
    x.diagonal(dim1=1, dim2=2).mul_(3)
    x[:, 0].add_(y[:, 1])
    x[:, :1].zero_()
    return x


def write_under_view(x, y):
    x = x.clone()
    diagonal = x.diagonal(dim1=1, dim2=2)
    first = x[0]
    x += y
    return diagonal * 1, first * 1


def assign(x, y):
    x = x.clone()
    x[:, 1:4] = y[:, 2:5]
    x[..., ::2] = 1.5
    x[IDS > 5] = 0
    x[1] = y[0, 0]
    x.index_add_(1, IDS[0] % 6, y)
    return x


def assign_to_plain(x, y):
    result = torch.zeros(SHAPE, dtype=x.dtype)
    result[:, 1:] = x[:, :-1]
    result += y
    return result


def fill_new(x, y):
    result = x.new_zeros(4, 6, 11)
    result[..., :8].copy_(x)
    result[..., 8:] = y[:, :1, :3]
    return result


def write_to_copies(x, y):
    x = x.clone()
    x[:, :-1].contiguous().mul_(3)
    x[:, 1:].reshape(-1, 8).mul_(5)
    x.transpose(0, 1).contiguous().mul_(7)
    x[:, 1:].reshape(4, 5, 2, 4).mul_(2)
    x.unsqueeze_(1)
    return x


def write_through_data(x, y):
    x = x.clone()
    before = x.detach().cumsum(1).cumsum(2)
    x.data.clamp_(-0.5, 0.5)
    return before, x.cumsum(1).cumsum(2)


def adversarial_step(x, y):
    noise = torch.zeros_like(x, requires_grad=True)
    offset = torch.zeros(8, dtype=x.dtype, requires_grad=True)
    hidden = (x.detach() + noise + offset).sin()
    hidden.retain_grad()
    (hidden @ y.detach().mT).square().sum().backward()
    return x + noise.grad + offset.grad + hidden.grad


def gradient_penalty(x, y):
    (gradient,) = torch.autograd.grad((x.sin() @ y.mT).tanh().sum(), x, create_graph=True)
    return gradient.square()


def heads(x):
    return x.unflatten(-1, (4, 2)).transpose(1, 2)


def attend(x, y, **options):
    groups = options.pop("groups", 4)
    keys = heads(y)[:, :groups]
    return F.scaled_dot_product_attention(heads(x), keys, keys.cos(), **options)


def multi_head(x, y):
    weights = torch.linspace(-1, 1, 32 * 8, dtype=x.dtype).sin().view(32, 8)
    options = None, None, None, False, 0.0, weights[24:], None
    return F.multi_head_attention_forward(x, y, y, 8, 2, weights[:24], *options)


OPERATIONS = {
    "arithmetic": lambda x, y: (2 - x * y) / (y.abs() + 1) + x[:1] ** 2 + y[0, 0],
    "selection": lambda x, y: (torch.where(x > y, x, 0.5).masked_fill(y > 1, 2), torch.max(x, y)),
    "activations": lambda x, y: F.gelu(x) + F.silu(y.clone(), inplace=True) + F.softplus(x),
    "casts": lambda x, y: (x.to(y).type_as(y), WEIGHT.to(x), x.float().detach(), x.new_ones(2)),
    "flatten": lambda x, y: (x.flatten(0, 1), x.reshape(4, -1), y.flatten(), x.reshape(8, 3, 8)),
    "unflatten": lambda x, y: (x.reshape(2, 2, 3, 2, 2, 4), y.unflatten(1, (2, 3)).squeeze()),
    "permute": lambda x, y: (x.permute(2, 0, 1), y.mT, x.movedim(0, -1), y[0].T, x.unsqueeze(1)),
    "view again": lambda x, y: x.transpose(0, 1).exp().transpose(0, 1).view(24, 8),
    "expand": lambda x, y: (x[:, :, None].expand(4, 6, 3, 8), y.repeat(2, 1, 2, 1)),
    "interleave": lambda x, y: (x.repeat_interleave(2, 1), y.repeat_interleave(3, dim=-1)),
    "slices": lambda x, y: (x[:, 1:] - y[:, :-1], x[..., 1::2], y[1:2], x[None, ..., -3:], y[:0]),
    "integers": lambda x, y: (x[:, -1], y[2, :, 3], x.select(2, 1), y.narrow(1, -4, 3), *x),
    "tensor indices": lambda x, y: (
        x[IDS[0] % 4],
        y[:, IDS[0] % 6],
        x[..., [1, 0]],
        x[[0, 1], :, 2],
    ),
    "masks": lambda x, y: (x[IDS > 2], y[x > 0], x[IDS > 9], y[IDS[:, 0] > 3]),
    "split": lambda x, y: (*x.split([2, 4], 1), *y.chunk(2, -1), *x.split(3), *y.unbind(1)),
    "sections": lambda x, y: (*x.tensor_split(4, 1), *y.tensor_split([3, 5], dim=2)),
    "cat": lambda x, y: (torch.cat([x, y], 1), torch.cat([torch.ones(4, 1, 8), x], dim=1)),
    "cache": lambda x, y: (torch.cat([torch.tensor([]), x], -2), torch.stack([x, y], -1)),
    "pad": lambda x, y: (F.pad(x, (1, 2)), F.pad(y, (0, 0, 1, -1), value=2.0)),
    "sums": lambda x, y: (x.sum(), y.mean(1), x.sum((0, 2), keepdim=True), (y > 0).sum(-1)),
    "extremes": lambda x, y: (x.amax(1), *y.max(-1), x.min(), y.argmax(0), (x > 2).any(1)),
    "statistics": lambda x, y: (x.var(-1), y.std(False), x.norm(dim=1), y.logsumexp((0, 1))),
    "along": lambda x, y: (x.cumsum(1), *y.topk(2), *x.sort(0), y.flip(0, 2), x.roll(1, 1)),
    "triangle": lambda x, y: (x.tril(), F.glu(y), F.normalize(x, dim=-1)),
    "softmax": lambda x, y: (x.softmax(-1), F.log_softmax(y, 1), torch.softmax(x, dim=0)),
    "masked softmax": lambda x, y: x.masked_fill(torch.arange(8) > 1, -math.inf).softmax(-1),
    "masked rows": lambda x, y: x.float().masked_fill(IDS[..., None] > 0, -1e9).softmax(1).detach(),
    "masked classes": lambda x, y: F.cross_entropy((x + (WEIGHT < 1).log()).mT, IDS % 2),
    "largest": lambda x, y: (x.round().argmax(-1), y.detach().amax((0, 1)), x.argmax(0, True)),
    "NumPy's forms": lambda x, y: (x.sum(np.int64(-1)), y.mean(axis=1, keepdims=True)),
    "pairs": lambda x, y: (F.cosine_similarity(x, y[:1], -1), *torch.broadcast_tensors(x, y[0])),
    "along indices": lambda x, y: x.take_along_dim(IDS[..., None], 2),
    "norms": lambda x, y: (F.layer_norm(x, (8,), y[0, 0], WEIGHT), F.rms_norm(y, (6, 8))),
    "gather": lambda x, y: (x.gather(2, IDS[..., None]), y.index_select(1, IDS[0] % 6)),
    "scatter": lambda x, y: torch.zeros_like(x).scatter_(2, IDS[..., None], y[..., :1]),
    "embedding": lambda x, y: (F.embedding(IDS, x[0].T, 3), F.embedding((y > 0).long(), x[0])),
    "lookup": lambda x, y: (WEIGHT[x.argmax(0)], F.one_hot(y.argmax(-1), 8)),
    "linear": lambda x, y: (F.linear(x, y[0], y[1, :, 0]), torch.addmm(y[0, :, 0], x[0], y[1].T)),
    "matmul": lambda x, y: (x @ y.mT, x.mT @ y, x @ y[0, 0], x[0, 0] @ y.mT, x[:, None] @ y.mT),
    "baddbmm": lambda x, y: torch.baddbmm(y[..., :6], x, y.mT, beta=0.5, alpha=2),
    "einsum": lambda x, y: (torch.einsum("bqd,bkd->bqk", x, y), torch.einsum("...d,kd", x, y[0])),
    "depthwise": lambda x, y: F.conv1d(x, y[0, :, None, :3], y[1, :, 0], padding=2, groups=6),
    "convolution": lambda x, y: F.conv1d(x, y),
    "complex": lambda x, y: torch.view_as_complex(x.contiguous().view(4, 6, 4, 2)).cumsum(1).imag,
    "cross-entropy": lambda x, y: (
        F.cross_entropy(x.flatten(0, 1), LABELS.flatten()),
        F.cross_entropy(y.mT, LABELS, WEIGHT, label_smoothing=0.1),
        F.cross_entropy(x.mT, y.mT.softmax(1), WEIGHT, reduction="sum"),
        F.nll_loss(y.mT.log_softmax(1), LABELS, reduction="none"),
    ),
    "other losses": lambda x, y: (
        F.mse_loss(x, y),
        F.kl_div(x, y.softmax(-1), reduction="batchmean"),
        F.binary_cross_entropy_with_logits(x, y.detach().sigmoid(), pos_weight=WEIGHT),
    ),
    "causal attention": lambda x, y: attend(x, y, is_causal=True),
    "masked attention": lambda x, y: attend(x, y, attn_mask=(y @ x.mT)[:, None], scale=0.3),
    "grouped attention": lambda x, y: attend(x, y, groups=2, enable_gqa=True, is_causal=True),
    "multi-head attention": multi_head,
    "write through a view": write_through_view,
    "write under a view": write_under_view,
    "assignment": assign,
    "assignment to a plain tensor": assign_to_plain,
    "assignment to a new tensor": fill_new,
    "write to copies": write_to_copies,
    "write through data": write_through_data,
    "a backward pass of its own": adversarial_step,
    "custom backward": lambda x, y: clamp_gradient(x * y) @ y.mT,
    "hook": hooked,
    "gradient penalty": gradient_penalty,
    "checkpoint": lambda x, y: tuple(
        torch.utils.checkpoint.checkpoint(
            lambda x, y: (x @ y.mT).exp() @ y, x / 4, y, use_reentrant=is_reentrant
        )
        for is_reentrant in (False, True)
    ),
}


def make_axes():
    rank = dist.get_rank()
    axes = []
    for kind, members in (("tensor", [[0, 1], [2, 3]]), ("context", [[0, 2], [1, 3]])):
        group, _ = dist.new_subgroups_by_enumeration(members, timedelta(seconds=20))
        axes.append(Axis(2, dist.get_group_rank(group, rank), group.group_name, kind))
    return axes


def random_layout(generator, axes):
    while True:
        layout = []
        for axis in axes:
            dim = generator.randrange(-1, 3)
            length = SHAPE[dim]
            shuffled = bytes(generator.randrange(2) for _ in range(length))
            patterns = layouts.even(length, 2), layouts.zigzag(length, 2), shuffled
            if dim >= 0:
                layout.append(Split(axis, dim, generator.choice(patterns)))
        if layouts.is_shared_by_all(tuple(layout)):
            return tuple(layout)


def values_and_gradients(operation, inputs, splits):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    operands = [wrap(local_part(x, s).clone(), s) for x, s in zip(leaves, splits, strict=True)]
    results = operation(*operands)
    results = list(all_whole(results if isinstance(results, tuple) else (results,)))
    scores = [(x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results]
    (sum(scores) + 0 * sum(map(torch.sum, leaves))).backward()
    return results, [leaf.grad for leaf in leaves]


def find_faults(rounds):
    init_distributed(torch.device("cpu"), timedelta(seconds=20))
    tensor, context = make_axes()
    generator = random.Random(0)
    torch.manual_seed(0)
    faults = {}
    for name, operation in OPERATIONS.items():
        for _ in range(rounds):
            inputs = torch.randn(2, *SHAPE, dtype=torch.float64)
            splits = [random_layout(generator, (tensor, context)) for _ in inputs]
            splits[1] = generator.choice(splits)
            expected = values_and_gradients(operation, inputs, [(), ()])
            try:
                with state.replaced(tensor=tensor, context=context), GradientPatches([]).applied():
                    results, gradients = values_and_gradients(operation, inputs, splits)
                for gradient in gradients:
                    dist.all_reduce(gradient.div_(4))
                torch.testing.assert_close((results, gradients), expected)
            except Exception as error:
                faults[name] = f"{[[s[1:] for s in each] for each in splits]}: {error!r:.300}"
    return faults


@pytest.mark.parametrize("rounds", [2, pytest.param(60, marks=pytest.mark.long)])
def test_operations_equal_the_plain_ones(rounds):
    assert on_ranks(4, find_faults, rounds) == [{}] * 4


class Gathers(list):
    def on_gather(self, operation, tensor, axis):
        self.append(operation)

    def on_product(self, layout):
        pass


@pytest.fixture
def gathers():
    """Simulates the first of two ranks on each axis."""
    axes = {kind: Axis(2, kind=kind) for kind in ("tensor", "context")}
    with state.replaced(**axes, observer=Gathers()):
        yield state.observer


def split_tensor(axis, dim, owners):
    splits = (Split(axis, dim, owners),)
    return wrap(local_part(torch.randn(SHAPE), splits), splits)


def test_a_shifted_loss_gathers_no_tokens(gathers):
    logits = split_tensor(state.context, 1, layouts.zigzag(6, 2))
    F.cross_entropy(logits[:, :-1].reshape(-1, 8), LABELS[:, 1:].reshape(-1))
    F.cross_entropy(logits[LABELS >= 0], LABELS[LABELS >= 0])
    assert gathers == []


def test_fused_heads_stay_split(gathers):
    query, key = split_tensor(state.tensor, 2, bytes([0, 0, 1, 1] * 2)).chunk(2, -1)
    query, key = (x.view(4, 6, 2, 2).transpose(1, 2) for x in (query, key))
    output = F.scaled_dot_product_attention(query, key, key, is_causal=True)
    assert (output.shape, output.local.shape, gathers) == ((4, 2, 6, 2), (4, 1, 6, 2), [])


def test_uses_of_one_tensor_share_a_gather(gathers):
    x = split_tensor(state.context, 1, layouts.zigzag(6, 2))
    x.cumsum(1), x[:, 0], whole(x)
    assert gathers == ["cumsum"]
    x.add_(1)
    assert type(x.cumsum(1)) is torch.Tensor
    assert gathers == ["cumsum"] * 2


def test_shapes_that_do_not_fit_still_fail(gathers):
    x = split_tensor(state.context, 1, layouts.zigzag(6, 2))
    with pytest.raises(RuntimeError, match="must match"):
        x + torch.ones(4, 7, 8)
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        F.cross_entropy(split_tensor(state.tensor, 2, layouts.even(8, 2)).mT, LABELS + 200)


def test_code_that_goes_round_the_rules_is_refused(gathers):
    x = split_tensor(state.context, 1, layouts.zigzag(6, 2))
    assert isinstance(x, SplitTensor)
    with pytest.raises(OarlockError, match=r"oarlock\.nn\.whole"):
        torch.vmap(torch.sin)(x.requires_grad_())
    with pytest.raises(OarlockError, match="Triton"):
        x.data_ptr()
