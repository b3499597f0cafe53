"""The command that checks Oarlock on a GPU, as far as a CPU can show."""

import warnings
from pathlib import Path

import pytest
import torch

from acceptance.gpu import __main__ as command
from acceptance.gpu import training
from acceptance.gpu.findings import Finding, difference


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "This needs a GPU"),
        (["--only", "train/*,trian"], "no check is named 'trian'"),
        (["--device", "cpu", "compil=false"], "Did you mean 'compile'"),
    ],
)
def test_it_refuses_before_it_writes_anything(words, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit, match="2"):
        command.main(words)
    assert message in capsys.readouterr().err
    assert not Path("build").exists()


def test_it_goes_on_past_a_failure(monkeypatch):
    def broken(trial):
        yield Finding.within("first", difference(torch.tensor(torch.nan), torch.tensor(1.0)), 1)
        raise RuntimeError("rank 1 failed.\nTraceback\nRuntimeError: a | b\nSome advice.")

    def sound(trial):
        yield Finding.of("", True)

    checks = [command.Check("a", broken), command.Check("b", sound, 9), command.Check("c", sound)]
    monkeypatch.setattr(command, "_checks", lambda: checks)
    assert command.main(["--device", "cpu"]) == 1
    (report,) = Path("build/gpu").glob("*/report.md")
    assert "RuntimeError: a \\| b" in report.read_text()
    assert report.read_text().endswith("2 failed, 1 skipped, 1 passed.\n")
    assert command.main(["--device", "cpu", "--only", "b,c"]) == 0


@pytest.mark.parametrize(("waits", "verdict"), [(0, "failed"), (1, "passed"), (2, "failed")])
def test_only_the_deliberate_wait_may_be_seen_and_it_must_be(waits, verdict, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    with training._noting_waits(places := []):
        for _ in range(waits):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert training._judged_waits(places, training.CASES[0], False).verdict == verdict
