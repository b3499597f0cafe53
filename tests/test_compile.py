"""Compilation changes speed only."""

import os
import subprocess
import sys

import pytest
from support.files import write
from support.processes import command, records
from support.traces import assert_same, traced

TINY_LM = [
    *("model.width=16", "model.heads=4", "model.kv_heads=2", "model.depth=3", "model.dropout=0.2"),
    *("vars.length=8", "batch.size=8", "steps=3", "optimizer.type=sgd", "optimizer.lr=0.1"),
    *("schedule=null", "task.sample_tokens=2", "precision=fp64", "data.path=text.txt"),
]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "batch.micro=2 mesh.shard=2 recompute=true"),
        *(
            pytest.param(ranks, layout, marks=pytest.mark.long)
            for ranks, layout in [
                (2, "batch.micro=2"),
                (4, "mesh.tensor=2 mesh.shard=2"),
                (4, "mesh.tensor=2 mesh.pipeline=2 plan.sequence_parallel=true recompute=true"),
                (4, "mesh.context=2 mesh.pipeline=2 pipeline.schedule=interleaved_1f1b"),
                (4, "mesh.expert=2 mesh.shard=2 mesh.tensor=2 model.experts=4"),
                (2, "mesh.expert=2 model.experts=4 recompute=true"),
            ]
        ),
    ],
)
def test_a_compiled_model_has_the_eager_gradients_dropout_included(ranks, layout):
    write("text.txt", "the quick brown fox jumps over the lazy dog\n" * 9)
    expected = traced({"extends": "lm"}, *TINY_LM, *(o for o in layout.split() if "model." in o))
    found = traced({"extends": "lm"}, *TINY_LM, "compile=true", *layout.split(), ranks=ranks)
    assert "Cannot compile" not in found.log
    assert_same(found, expected)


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
