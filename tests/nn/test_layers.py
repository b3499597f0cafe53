"""The fused layers against plain PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock.nn
from oarlock.cpu import banded_attention, tiled_loss
from oarlock.cpu.upcast import upcast_matmuls
from oarlock.logits import kernels


def loss_and_gradients(total, *tensors):
    return total, *torch.autograd.grad(total * 0.3, tensors)


@pytest.mark.parametrize("chunk", [1, 4, None])
def test_the_chunked_loss_is_cross_entropy(chunk):
    torch.manual_seed(0)
    layer = oarlock.nn.LinearCrossEntropy(6, 11, chunk=chunk).double()
    hidden = (50 * torch.randn(3, 5, 6, dtype=torch.float64)).requires_grad_()
    labels = torch.randint(11, (3, 5)).masked_fill(torch.rand(3, 5) < 0.3, -100)
    plain = F.cross_entropy(layer(hidden).flatten(0, 1), labels.flatten(), reduction="sum")
    torch.testing.assert_close(
        loss_and_gradients(layer(hidden, labels), hidden, layer.weight),
        loss_and_gradients(plain, hidden, layer.weight),
        rtol=1e-12,
        atol=1e-12,
    )


@pytest.mark.parametrize("kernel", [kernels.cross_entropy, kernels.cross_entropy_in_place])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.bfloat16, 4e-3)])
def test_both_kernels_of_the_loss_in_several_tiles(kernel, dtype, error, monkeypatch):
    monkeypatch.setattr(tiled_loss, "_TILE_LOGITS", 25)
    torch.manual_seed(0)
    logits = (20 * torch.randn(29, 11)).to(dtype)
    logits[:, 0] = -torch.inf
    labels = torch.randint(1, 11, (29,))
    weights = torch.rand(29, dtype=torch.promote_types(dtype, torch.float32))
    exact = logits.double().clone().requires_grad_()
    plain = F.cross_entropy(exact, labels, reduction="none")
    found = [tensor.double() for tensor in kernel(logits, labels, weights, kernels.Classes(11))]
    torch.testing.assert_close(
        found, [plain, *torch.autograd.grad(plain, exact, weights.double())], rtol=error, atol=error
    )


def test_the_chunked_loss_compiles_as_part_of_a_larger_graph():
    layer = oarlock.nn.LinearCrossEntropy(4, 1024)
    graphs = []
    hidden = torch.randn(600, 4, requires_grad=True)
    labels = torch.randint(1024, (600,))
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(hidden, labels), layer(hidden, labels))
    assert "exp2_" not in graphs[0].print_readable(print_output=False)


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_the_chunked_loss_never_holds_all_logits():
    layer = oarlock.nn.LinearCrossEntropy(2, 100, chunk=10)
    with LargestTensor() as watch:
        layer(
            torch.randn(200, 2, requires_grad=True), torch.zeros(200, dtype=torch.long)
        ).backward()
    assert watch.largest == 10 * 100


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize("documents", [None, torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 2, 2]])])
@pytest.mark.parametrize("causal", [True, False])
def test_each_route_of_attention_is_the_definition(causal, documents, is_compiling, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    monkeypatch.setattr(banded_attention, "_MIN_BAND_LENGTH", 1)
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, heads, 5, 4, dtype=torch.float64) for heads in (6, 2, 2))
    scores = query @ key.repeat_interleave(3, 1).mT / 2
    for sample, asks, seen in itertools.product(range(2), range(5), range(5)):
        is_other = documents is not None and documents[sample, asks] != documents[sample, seen]
        if is_other or (causal and seen > asks):
            scores[sample, :, asks, seen] = -torch.inf
    expected = scores.softmax(-1) @ value.repeat_interleave(3, 1)
    torch.testing.assert_close(oarlock.nn.Attention(causal)(query, key, value, documents), expected)


def one_token_at_a_time(layer, x):
    def swiglu(row, gate_up, down):
        gate, up = (gate_up @ row).chunk(2)
        return down @ (F.silu(gate) * up)

    rows = []
    for row in x.flatten(0, 1):
        scores = (layer.router.weight @ row).sigmoid()
        chosen = (scores + layer.routing_bias).argsort(descending=True)[: layer.top_k]
        weights = scores[chosen] / (scores[chosen].sum() if layer.top_k > 1 else 1)
        outputs = [swiglu(row, layer.experts.gate_up[n], layer.experts.down[n]) for n in chosen]
        shared = swiglu(row, layer.shared_gate_up.weight, layer.shared_down.weight)
        rows.append(shared + weights @ torch.stack(outputs))
    return torch.stack(rows).view_as(x)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mixture_of_experts_is_the_definition(dtype, top_k):
    torch.manual_seed(0)
    layer = oarlock.nn.MixtureOfExperts(8, 4, 5, top_k, shared=6, balance_rate=0.25).to(dtype)
    layer.routing_bias[1] = -9  # It gets no token.
    x = torch.randn(2, 7, 8, dtype=dtype, requires_grad=True)
    tensors = x, *layer.parameters()
    torch.testing.assert_close(
        loss_and_gradients(layer(x, mask=x[..., 0] > 0).square().sum(), *tensors),
        loss_and_gradients(one_token_at_a_time(layer, x).square().sum(), *tensors),
    )
    load = layer.load.tolist()
    assert (load[1], sum(load)) == (0, top_k * (x[..., 0] > 0).sum())
    layer.balance()
    assert layer.routing_bias[1] == -8.75
    assert layer.routing_bias[load.index(max(load))] == -0.25


def test_products_by_way_of_fp32_are_those_of_pytorch():
    torch.manual_seed(0)
    x, weight, kernel = (
        torch.randn(shape).bfloat16().requires_grad_()
        for shape in [(2, 3, 8, 8), (8, 8), (3, 3, 1, 1)]
    )

    def results():
        mixed = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        output = F.conv2d(F.linear(mixed, weight, weight[0]), kernel) @ x / 8
        into = torch.mm(weight.detach(), weight.detach(), out=torch.empty_like(weight))
        return (
            output,
            into,
            weight.float() @ weight.float(),
            *torch.autograd.grad(output.mean(), [x, weight, kernel]),
        )

    expected = results()
    with upcast_matmuls(torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0.02, atol=0.02)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_compiled_attention_takes_bands_at_one_length_and_one_graph_for_all_others():
    torch.compiler.reset()  # It remembers the shapes of other tests.
    graphs = []
    attend = oarlock.nn.Attention()
    compiled = torch.compile(attend, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for length in (259, 130, 77, 300):
        inputs = [torch.randn(2, n, length, 4).double().requires_grad_() for n in (4, 2, 2)]
        found, expected = (
            loss_and_gradients(f(*inputs).square().sum(), *inputs) for f in (compiled, attend)
        )
        torch.testing.assert_close(found, expected)
    assert [graph.code.count(".softmax(") for graph in graphs] == [4, 1]
