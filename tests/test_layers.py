"""The fused layers against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock.nn
from oarlock.mesh.widening import widened_products
from oarlock.nn.attention import _by_matmul


def loss_and_gradients(loss, *tensors):
    return loss, *torch.autograd.grad(loss * 0.3, tensors)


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


@pytest.mark.parametrize("causal", [True, False])
def test_both_routes_of_attention_agree_with_the_definition(causal):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, heads, 5, 4, dtype=torch.float64) for heads in (6, 2, 2))
    scores = query @ key.repeat_interleave(3, 1).mT / 2
    scores += torch.full((5, 5), -torch.inf).triu(1) if causal else 0
    expected = scores.softmax(-1) @ value.repeat_interleave(3, 1)
    for route in (oarlock.nn.attention, _by_matmul):
        torch.testing.assert_close(route(query, key, value, causal), expected)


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
    with widened_products(torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0.02, atol=0.02)
    torch.testing.assert_close(results(), expected, rtol=0, atol=0)
