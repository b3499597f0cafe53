"""Compilation changes speed only."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.device import DEVICE
from support.files import write
from support.processes import command, records
from support.traces import assert_same, traced
from torch.utils.checkpoint import checkpoint

import oarlock
from oarlock.compat import cpu_kernels
from oarlock.parallel.compile_and_recompute import BlockCompiler

TINY_LM = [
    *("model.width=16", "model.heads=4", "model.kv_heads=2", "model.depth=3", "model.dropout=0.2"),
    *("vars.length=8", "batch.size=8", "steps=3", "optimizer.type=sgd", "optimizer.lr=0.1"),
    *("schedule=null", "task.sample_tokens=2", "precision=fp64", "data.path=text.txt"),
]


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "batch.micro=2 mesh.shard=2 recompute=true"),
        (2, "batch.micro=2"),
        (4, "mesh.tensor=2 mesh.shard=2"),
        (4, "mesh.tensor=2 mesh.pipeline=2 plan.sequence_parallel=true recompute=true"),
        (4, "mesh.context=2 mesh.pipeline=2 pipeline.schedule=interleaved_1f1b"),
        (4, "mesh.expert=2 mesh.shard=2 mesh.tensor=2 model.experts=4"),
        (1, "model.experts=4 batch.micro=4"),
        (2, "mesh.expert=2 model.experts=4 recompute=true"),
    ],
)
def test_a_compiled_model_has_the_eager_gradients_dropout_included(ranks, layout):
    write("text.txt", "the quick brown fox jumps over the lazy dog\n" * 9)
    expected = traced({"extends": "lm"}, *TINY_LM, *(o for o in layout.split() if "model." in o))
    found = traced({"extends": "lm"}, *TINY_LM, "compile=true", *layout.split(), ranks=ranks)
    assert "Cannot compile" not in found.log
    assert_same(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_routing_is_compiled_and_recomputation_adds_no_load(dtype):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def results(function):
        layer.load = torch.zeros(4, dtype=torch.long)
        output = checkpoint(function, x, use_reentrant=False)
        return output, torch.autograd.grad(output.square().sum(), layer.parameters()), layer.load

    torch.compiler.reset()  # Earlier tests may have used up its limit of recompilations.
    torch.manual_seed(0)
    graphs = []
    layer = oarlock.nn.MixtureOfExperts(16, 8, 4).to(dtype)
    x = torch.randn(3, 8, 16, dtype=dtype)
    compiled = torch.compile(layer, backend=backend, fullgraph=dtype == torch.bfloat16)
    torch.testing.assert_close(results(compiled), results(layer))
    assert layer.load.sum() == 2 * 24
    assert [sum(name in code for code in graphs) for name in (".topk(", "argsort(")] == [1, 1]


def products(x, weight, bias):
    hidden = F.linear(x, weight, bias).tanh()
    return torch.baddbmm(bias[:3], hidden[:, :, ::2], hidden[:, :, 1::2].mT, alpha=0.5)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Its compiler would drop the rounding.")
@pytest.mark.skipif(DEVICE != "cpu", reason="Only a CPU's products are widened.")
def test_compiled_code_widens_its_own_products(caplog):
    def refusing(plain):
        def kernel(keys, *args, **kwargs):
            assert args[1].dtype == torch.float32
            return plain.call_boxed(keys, *args, **kwargs)

        return kernel

    def result_and_gradients(function, dtype):
        torch.manual_seed(0)
        shapes = (2, 3, 5), (8, 5), (8,)
        inputs = [(torch.randn(s) / 2).bfloat16().to(dtype).requires_grad_() for s in shapes]
        result = function(*inputs)
        assert result.dtype == dtype
        return [t.float() for t in (result, *torch.autograd.grad(result.square().sum(), inputs))]

    names = [f"aten::{n}{form}" for n in ("mm", "addmm", "bmm", "baddbmm") for form in ("", ".out")]
    with cpu_kernels.replace_cpu_kernels(dict.fromkeys(names, refusing)):
        found = result_and_gradients(BlockCompiler([torch.bfloat16])(products), torch.bfloat16)
    assert "Cannot compile" not in caplog.text
    expected = result_and_gradients(products, torch.float32)
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.03)


def test_widened_products_still_take_rounded_operands():
    def product(left, right):
        return (left.bfloat16() @ right.bfloat16()).float() + 2**-20

    # In bf16 the first is 1, and so is the second's product with ones.
    left = torch.tensor([[1 + 2**-10, -1], [1, 2**-10]])
    right = torch.ones(2, 2)
    found = BlockCompiler([torch.bfloat16])(product)(left, right)
    assert (found - 2**-20).tolist() == [[0, 0], [1, 1]]


@pytest.mark.long
def test_without_a_compiler_it_warns_and_runs_eagerly(tmp_path):
    file = write("run.yaml")
    environment = {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    # A new interpreter, because PyTorch reads these when it is imported.
    words = [sys.executable, "-m", "oarlock", "train", file, "compile=true", "--out", "compiled"]
    shown = subprocess.check_output(words, env=os.environ | environment, text=True)
    assert shown.count("Cannot compile here") == 1
    command("train", file)
    assert records("compiled", "validation") == records("runs/run", "validation")
