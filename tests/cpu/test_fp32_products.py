"""oneDNN's products are those of PyTorch's own kernels."""

import itertools

import pytest
import torch

from oarlock.cpu.fp32_products import onednn_products


def products():
    torch.manual_seed(0)
    square = torch.randn(256, 256)
    layouts = [square, square.T, torch.randn(256, 300)[:, 7:263], square[0].expand(256, 256)]
    results = []
    for left, right in itertools.product(layouts, repeat=2):
        results += [left @ right, torch.mm(left, right, out=torch.empty(256, 300)[:, :256])]
    unset = torch.full((256, 256), torch.nan)
    return [
        *results,
        torch.addmm(square[0], square, square),
        torch.addmm(square, square, square, beta=0.5, alpha=2),
        torch.addmm(square[:, :1], square, square, beta=3, out=torch.empty(256, 256)),
        square.clone().addmm_(square, square),
        square.clone().addmm_(square, square, beta=2),
        unset.addmm_(square, square, beta=0),
    ]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here.")
def test_any_strides_and_options_give_the_same_products():
    with onednn_products(), torch.profiler.profile() as profile:
        found = products()
    torch.testing.assert_close(found, products(), rtol=1e-4, atol=1e-3)
    calls = sum(e.count for e in profile.key_averages() if e.key == "mkldnn::_linear_pointwise")
    assert calls == len(found) - 1  # The one with `alpha` is left to PyTorch.
