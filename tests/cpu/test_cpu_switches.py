"""Each switch of `runtime.cpu` turns its shortcut off. test_accelerator_path compares results."""

import cProfile
from pathlib import Path

import pytest
import torch
from support.matrix import SUBJECTS

import oarlock
from oarlock import compat
from oarlock.cpu.memory import empty_for_lookups
from oarlock.cpu.switches import cpu_switches, use_cpu_switches
from oarlock.cpu.upcast import needs_upcast
from oarlock.settings.schema import CpuConfig

# A function that only the shortcut calls.
SIGNS = {
    "keep_freed_memory": ("memory.py", "keep_freed_memory"),
    "widen_products": ("upcast.py", "kernel"),
    "tiled_loss": ("tiled_loss.py", "exp_"),
    "direct_adam": ("cpu_kernels.py", "step"),
}


@pytest.mark.parametrize("off", [None, "plain_scalars", *SIGNS])
def test_a_run_takes_all_shortcuts_but_the_one_that_is_off(off, monkeypatch):
    monkeypatch.setattr(compat, "cpu_has_fast_matmul", lambda dtype: False)
    settings = SUBJECTS["lm"].settings(optimizer="adamw", precision="bf16", steps=2)
    overrides = ["runtime.device=cpu", *([f"runtime.cpu.{off}=false"] if off else [])]
    with cProfile.Profile() as profile:
        oarlock.train(None, *overrides, out="run", **settings).finish()
    codes = [entry.code for entry in profile.getstats() if not isinstance(entry.code, str)]
    called = {(Path(code.co_filename).name, code.co_name) for code in codes}
    # Where scalars are tensors, the optimizer's own step skips a bad update.
    missing = {"direct_adam" if off == "plain_scalars" else off} - {None}
    assert {name for name, sign in SIGNS.items() if sign not in called} == missing
    assert all(vars(cpu_switches).values())


@pytest.mark.parametrize("on", [True, False])
def test_compiled_attention_is_banded_or_fused(on):
    graphs = []
    x = torch.randn(1, 2, 8, 4)
    attend = torch.compile(oarlock.nn.Attention(), backend=lambda g, _: graphs.append(g) or g)
    with use_cpu_switches(CpuConfig(banded_attention=on)):
        attend(x, x, x)
    assert ("scaled_dot_product_attention" not in graphs[0].code) == on


@pytest.mark.parametrize("on", [True, False])
def test_rows_are_in_numpys_memory_or_pytorchs(on):
    with use_cpu_switches(CpuConfig(huge_pages=on)):
        rows = empty_for_lookups((5, 3), torch.float32, "cpu")
    assert rows.untyped_storage().resizable() != on


@pytest.mark.parametrize(
    ("avx512", "instructions", "widened"),
    [(True, False, True), (True, True, False), (False, False, False)],
    ids=["emulated on AVX-512", "AVX-512 with bf16", "Arm with bf16"],
)
def test_bf16_that_pytorch_admits_is_widened_only_if_emulated(
    avx512, instructions, widened, monkeypatch
):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    assert needs_upcast(torch.bfloat16) == widened
