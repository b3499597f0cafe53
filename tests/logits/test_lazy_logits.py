"""Lazy logits behave as the ordinary tensor does, and a cross-entropy never computes them whole."""

import copy
import io
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import oarlock
from oarlock.logits import chunked, lazy
from oarlock.logits.layers import OutputLayers

CLASSES = 520
LABELS = torch.tensor([[3, -100, 77, 500, 1], [-100, -100, 9, 41, 2], [8, 0, 311, -100, 6]])
CLASS_WEIGHTS = torch.linspace(0.5, 2, CLASSES, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_rows_per_chunk", lambda *_: 4)


def outcome(use, is_lazy, dtype=torch.float64, autocast=False):
    """Returns a use's result and gradients, and whether the logits have been computed."""
    torch.manual_seed(0)
    layer = nn.Linear(6, CLASSES).to(dtype)
    hidden = torch.randn(3, 5, 6, dtype=dtype, requires_grad=True)
    layers = OutputLayers(layer, [] if is_lazy else [layer])
    with layers.active():
        with torch.autocast("cpu", enabled=autocast):
            logits = layer(hidden * 1)
            call = logits.buffer.call if is_lazy else None
            result = use(logits)
        spread = torch.linspace(1, 2, result.numel()).view_as(result)
        gradients = torch.autograd.grad((result * spread).sum(), [hidden, *layer.parameters()])
    return [result + 0, *gradients], call and call.is_computed


def assert_ordinary(use, is_computed, **options):
    found, was_computed = outcome(use, True)
    torch.testing.assert_close(found, outcome(use, False)[0], rtol=1e-11, atol=1e-11, **options)
    assert is_computed is None or was_computed == is_computed


def flat(logits, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), LABELS.flatten(), **options)


def _within(context, function, x):
    with context:
        return function(x)


FUSED = {
    "flat": flat,
    "sum": lambda x: flat(x, reduction="sum"),
    "each": lambda x: flat(x, reduction="none").mul_(2),
    "smoothed": lambda x: flat(x, label_smoothing=0.2),
    "smoothed each": lambda x: flat(x, label_smoothing=0.2, reduction="none"),
    "class weights": lambda x: flat(x, weight=CLASS_WEIGHTS),
    "another ignored": lambda x: F.cross_entropy(x[0], LABELS[0].abs(), ignore_index=77),
    "module": lambda x: nn.CrossEntropyLoss()(x.permute(0, 2, 1), LABELS),
    "transposed each": lambda x: F.cross_entropy(x.transpose(1, 2), LABELS, reduction="none"),
    "shifted": lambda x: F.cross_entropy(x[:, :-1].reshape(-1, CLASSES), LABELS[:, 1:].flatten()),
    "length first": lambda x: F.cross_entropy(x.transpose(0, 1).flatten(0, 1), LABELS.T.flatten()),
    "last position": lambda x: F.cross_entropy(x[:, -1], LABELS[:, -1]),
    "masked": lambda x: F.cross_entropy(x[LABELS > 5], LABELS[LABELS > 5]),
    "picked": lambda x: F.cross_entropy(x[torch.arange(3), [4, 2, 2]], LABELS[:, 4]),
    "padded vocabulary": lambda x: F.cross_entropy(x[..., :510].flatten(0, 1), LABELS.flatten()),
    "later classes": lambda x: F.cross_entropy(x[..., 7:].clone().mT, LABELS),
    "each sample": lambda x: sum(map(F.cross_entropy, x, LABELS)),
    "squeezed in place": lambda x: F.cross_entropy(x[:1].clone().squeeze_(0), LABELS[0]),
    "offloaded": lambda x: _within(torch.autograd.graph.save_on_cpu(), flat, x),
    "beside a metric": lambda x: flat(x) * torch.no_grad()(flat)(x),
}


@pytest.mark.parametrize("name", FUSED)
def test_views_slices_and_casts_lead_to_a_chunked_loss(name):
    assert_ordinary(FUSED[name], is_computed=False)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert type(x) is torch.Tensor  # An extension needs real memory.
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def changed_after_a_copy(x):
    before = x.clone()
    x[:, :, 5] = -30
    x[0].mul_(2)
    return flat(x) + flat(before)


def hooked_late(x):
    loss = flat(x, label_smoothing=0.1)
    x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return loss


def penalised_gradient(x):
    loss = flat(x)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + gradient.square().sum()


def as_a_leaf(x):
    leaf = x.detach().requires_grad_()
    flat(leaf).backward()
    return (x * leaf.grad).sum()


def through_a_file(x):
    file = io.BytesIO()
    torch.save(x.detach(), file)
    file.seek(0)
    return x * torch.load(file) * copy.deepcopy(x.detach())


def replaced_data(x):
    x.data = x.data.clamp(-0.5, 0.5)
    other = torch.zeros(1, dtype=x.dtype)
    other.data = x[0, 0].detach()
    return flat(x) + other.sum()


def written_through_a_diagonal(x):
    before = x.clone()
    x.diagonal(0, 1, 2).fill_(0)
    return flat(x) + flat(before)


def with_a_metric_in_inference_mode(x):
    with torch.inference_mode():
        best = x[:, :-1].argmax(-1).sum().item()
    return flat(x.tanh()) * best


OTHER = {
    "data": replaced_data,
    "diagonal": written_through_a_diagonal,
    "inference mode": with_a_metric_in_inference_mode,
    "masked elements": lambda x: x[torch.arange(x.numel()).view(x.shape) % 3 == 0],
    "checkpointed": lambda x: checkpoint(flat, x, use_reentrant=False) * x.argmax(-1).sum(),
    "capped": lambda x: flat(x.tanh()),
    "accuracy": lambda x: flat(x) + x.argmax(-1).sum(),
    "soft labels": lambda x: F.cross_entropy(x.mT, x.detach().mT.softmax(1).flip(1)),
    "rounded": lambda x: flat(x.float().double()),
    "over positions": lambda x: F.cross_entropy(x, LABELS[:, :1].abs().expand(3, CLASSES) % 5),
    "every other class": lambda x: F.cross_entropy(x[..., ::2].mT, LABELS.clamp(max=9)),
    "joined": lambda x: flat(torch.cat([x[:1], x[1:]])),
    "custom function": lambda x: flat(Reversed.apply(x)),
    "changed in place": changed_after_a_copy,
    "late hook": hooked_late,
    "gradient penalty": penalised_gradient,
    "numpy": lambda x: x * torch.from_numpy(x.detach().numpy()) * torch.tensor(x.tolist()),
    "saved": through_a_file,
    "printed": lambda x: flat(x) * len(f"{x.detach()}"),
    "whole": lambda x: flat(oarlock.nn.whole(x)),
    "mapped": lambda x: torch.vmap(F.cross_entropy)(x, LABELS),
    "compiled": lambda x: torch.compile(lambda y: flat(y * 2), backend="aot_eager")(x),
}


@pytest.mark.parametrize("name", OTHER)
def test_any_other_use_gets_the_ordinary_tensor(name):
    assert_ordinary(OTHER[name], is_computed=True)


@pytest.mark.parametrize(
    "use",
    [
        as_a_leaf,
        lambda x: torch.compile(flat, backend="aot_eager")(x),
    ],
)
def test_uses_that_may_go_either_way(use):
    assert_ordinary(use, is_computed=None)


def test_random_chains_of_views_are_followed():
    steps = [
        lambda x, dim: x.transpose(0, dim),
        lambda x, dim: x.narrow(dim, 1, x.shape[dim] - 1) if x.shape[dim] > 2 else x,
        lambda x, dim: x.unsqueeze(dim),
        lambda x, dim: x.flatten(0, dim),
        lambda x, dim: x.flip(dim) if dim == 2 else x.clone(),
        lambda x, dim: x.contiguous(),
        lambda x, dim: x.unsqueeze(0).expand(2, *x.shape),
        lambda x, dim: x.chunk(2, dim)[-1],
        lambda x, dim: x.movedim(dim, -1),
    ]
    fused = 0
    for seed in range(150):

        def use(x, seed=seed):
            choose = random.Random(seed)
            for _ in range(4):
                x = choose.choice(steps)(x, choose.randrange(x.ndim))
            x = x.unsqueeze(0).movedim(1 + x.shape.index(max(x.shape)), 1)
            labels = torch.arange(x[:, 0].numel()).view(x[:, 0].shape) % 4
            return F.cross_entropy(x, labels, ignore_index=2, reduction="none")

        found, is_computed = outcome(use, True)
        torch.testing.assert_close(found, outcome(use, False)[0], msg=f"The seed is {seed}.")
        fused += not is_computed
    assert fused > 50


def test_gradients_can_be_differentiated_and_taken_twice():
    def second_order(is_lazy):
        torch.manual_seed(0)
        layer = nn.Linear(6, CLASSES).double()
        hidden = torch.randn(3, 5, 6, dtype=torch.float64, requires_grad=True)
        loss = flat((lazy.linear if is_lazy else F.linear)(hidden, *layer.parameters()))
        first = torch.autograd.grad(2 * loss, hidden, retain_graph=True)
        (again,) = torch.autograd.grad(loss, hidden, create_graph=True)
        return first, torch.autograd.grad(again.square().sum(), layer.parameters())

    torch.testing.assert_close(second_order(True), second_order(False), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("use", [flat, lambda x: flat(x.float()), lambda x: x.softmax(-1)])
def test_autocast_has_the_ordinary_dtypes(use):
    found, _ = outcome(use, True, torch.float32, autocast=True)
    expected, _ = outcome(use, False, torch.float32, autocast=True)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=2e-3)


def test_nothing_to_score_gives_what_pytorch_does():
    nothing = torch.full_like(LABELS, -100)
    assert_ordinary(lambda x: F.cross_entropy(x.mT, nothing), is_computed=False, equal_nan=True)


def test_a_label_that_is_no_class_is_an_error():
    with pytest.raises(RuntimeError, match="out of bounds"):
        outcome(lambda x: F.cross_entropy(x.mT, LABELS + 600), True)


def test_logits_are_those_of_the_call_whatever_happens_to_the_layer():
    layer = nn.Linear(6, CLASSES)
    hidden = torch.randn(15, 6, requires_grad=True)
    expected = layer(hidden).detach()
    with OutputLayers(layer, []).active():
        layer.requires_grad_(False)
        logits = layer(hidden)
        layer.requires_grad_(True)
        for tensor in (hidden, *layer.parameters()):
            tensor.data.zero_()
        flat(logits).backward()
    assert layer.weight.grad is None and layer.bias.grad is None and hidden.grad.any()
    torch.testing.assert_close(logits.detach(), expected)


def test_a_kept_slice_holds_no_copy_of_the_weight():
    layer = nn.Linear(6, CLASSES)
    hidden = torch.randn(40, 6)
    layers = OutputLayers(layer, [])
    with layers.active(), torch.no_grad():
        kept = layer(hidden)[-1].clone()
    matrix = weakref.ref(kept.buffer.call.matrix)
    layers.finish_batch()
    assert matrix() is None
    torch.testing.assert_close(kept + 0, layer(hidden)[-1])
