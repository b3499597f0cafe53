"""What a command waits for before its first step, and what a record costs. These tests count."""

import collections
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.files import write
from support.models import regression_settings
from support.processes import command, records

import oarlock
from oarlock import compat
from oarlock.cli import main
from oarlock.tracking import terminal
from oarlock.watchdog.memory import peak_memory

CODE = """
import os, torch
with open("imports.txt", "a") as imports:
    imports.write(f"{os.environ.get('RANK')}\\n")

def model(width: int = 4):
    return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Dropout(0.1))

def data():
    return torch.utils.data.TensorDataset(torch.randn(16, 3))

def task(output, batch):
    return output.square().mean()
"""
SETS_A_SWITCH = """
torch.backends.cuda.matmul.allow_tf32 = True

@torch.nn.modules.module.register_module_forward_hook
def check(*_):
    assert torch.backends.cuda.matmul.allow_tf32
"""
SETTINGS = """
model: net.py:model
task: net.py:task
data: {train: net.py:data, validation: net.py:data}
schedule: torch.optim.lr_scheduler:CosineAnnealingLR
batch: {size: 4}
steps: 2
runtime: {device: cpu}
"""
SLOW = {"torch._dynamo", "sympy", "torch.distributed.tensor", "rich", "omegaconf"}


@pytest.fixture(autouse=True)
def _project():
    write("net.py", CODE)
    write("run.yaml", SETTINGS)


def imports_of(*words, status=0):
    """How many of the command's processes have imported each module."""
    words = [sys.executable, "-X", "importtime", "-m", "oarlock", *words]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[-2000:]
    return collections.Counter(re.findall(r"import time:[ \d|]+(\S+)\n", done.stderr))


def test_help_imports_no_library_and_a_misspelt_key_only_those_that_find_it():
    shown = imports_of("--help")
    assert "argparse" in shown and not shown.keys() & {"pydantic", "yaml", "torch", *SLOW}
    refused = imports_of("train", "run.yaml", "stpes=1", status=2)
    assert "pydantic" in refused and not refused.keys() & {"torch", "numpy", *SLOW}


def test_plain_training_imports_pytorch_once_and_its_slow_parts_never():
    together = imports_of("train", "run.yaml", "--nproc=2")
    assert together["torch.nn.modules.linear"] == together["oarlock.engine.trainer"] == 1
    assert sorted(Path("imports.txt").read_text().split()) == ["0", "1"]
    resumed = imports_of("train", "run.yaml", "steps=3")
    assert [record["step"] for record in records("runs/run", "train")] == [2, 3]
    assert not (together | resumed).keys() & SLOW


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_switch_that_the_users_file_sets_holds_on_any_number_of_ranks(ranks):
    write("net.py", CODE + SETS_A_SWITCH)
    command("train", "run.yaml", f"--nproc={ranks}")


def test_ranks_refuse_a_mistake_in_a_block_once_and_leave_nothing():
    done = command("train", "run.yaml", "model.wdith=2", "--nproc=2", status=2)
    assert done.stderr.count("Did you mean 'width'?") == 1
    assert not Path("runs").exists()


@pytest.mark.parametrize("kind", ["AdamW", "Adam", "SGD", "Adagrad"])
def test_an_optimizer_without_the_compiler_is_the_same_optimizer(kind):
    found = []
    for make in (
        getattr(torch.optim, kind),
        compat.without_dynamo_wrappers(getattr(torch.optim, kind)),
    ):
        weight = torch.ones(3, requires_grad=True)
        steps = []
        optimizer = make([weight], lr=0.1, fused=True)
        optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
        for _ in range(2):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        found.append((weight.tolist(), steps, type(optimizer).__name__))
    assert found[0] == found[1] and found[0][0] != [1, 1, 1]


@pytest.mark.parametrize("words", [["--version"], ["train", "--help"], []])
def test_what_only_prints(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    assert re.match(r"oarlock \d|usage: oarlock ", capsys.readouterr().out)


def test_the_bar_is_drawn_by_the_clock_and_not_for_each_record(monkeypatch):
    ours, theirs = pty.openpty()
    clock = [0.0]
    drawn = []
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with open(ours, "rb"), open(theirs, "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        shown = terminal.TerminalHandler()
        shown.start(0, 2000)
        shown._bar.update = lambda task, description, **_: drawn.append(description)
        for step in range(1, 1002):
            clock[0] += 0.001 if step <= 1000 else 60
            shown.advance(step)
            shown.show_metrics({"step": step, "loss": step})
        assert 3 <= len(drawn) <= 8 and drawn[-1].startswith("loss 1,001")
        shown.close()


def test_a_run_whose_reader_has_gone_still_saves(monkeypatch):
    """As when Ctrl-C ends the `tee` behind it."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        oarlock.train(out="run", **regression_settings(steps=2)).finish()
    assert Path("run/checkpoints/step-00000002").is_dir()


@pytest.mark.long
def test_peak_memory_is_not_the_parents():
    program = "import torch; from oarlock.watchdog.memory import peak_memory as peak\n"
    program += "cpu = torch.device('cpu'); before = peak(cpu); torch.ones(2**24)\n"
    program += "print(before, peak(cpu) - before)"
    held = torch.ones(2**26)
    before, gain = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert before < peak_memory(held.device) - 2**27 and 2**25 < gain < 2**27
