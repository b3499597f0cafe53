"""The command that checks Oarlock on a GPU, as far as a CPU can show."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tarfile
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from support.files import write
from support.processes import is_running, wait_until

from acceptance.gpu import __main__ as command
from acceptance.gpu import checks, suites, training
from acceptance.gpu.findings import Check, Finding, difference
from acceptance.gpu.host import ROOT, Host
from acceptance.gpu.resources import Resources

# Its child leaves the session, and loses its parent.
LEAVES_AN_ORPHAN = ["sh", "-c", "setsid sleep 100 & echo $! >pid.new; mv pid.new pid"]


@pytest.fixture
def run(monkeypatch):
    """Runs the command with these checks, and returns its exit status and its report."""

    def run_checks(functions, *words):
        made = [Check(function.__name__, function) for function in functions]
        made.append(Check("wide", sound, needs=9))
        monkeypatch.setitem(checks.PARTS, "training", lambda host: made)
        status = command.main(["training", "--device", "cpu", "--out", "out", *words])
        (report,) = Path("out").glob("*.md")
        return status, report.read_text()

    return run_checks


def sound(trial):
    print("Its last words.")
    yield Finding.of("", True)


def hanging(trial):
    yield Finding.of("before the hang", True)
    subprocess.run(LEAVES_AN_ORPHAN, check=True)
    time.sleep(100)


def has_the_orphan_ended():
    try:
        return not is_running(psutil.Process(int(Path("pid").read_text())))
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "This needs a GPU"),
        (["--only", "train/*,trian"], "no check is named 'trian'"),
        (["speed", "--only", "train/*"], "no check is named 'train/*' in speed"),
        (["trainig"], "there is no part 'trainig'"),
        (["--deadline", "0"], "not a whole number above 0"),
        (["--device", "cpu", "compil=false"], "Did you mean 'compile'"),
    ],
)
def test_it_refuses_before_it_writes_anything(words, message, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        command.main(words)
    assert message in capsys.readouterr().err
    assert not Path("build").exists()


def test_it_leaves_one_report_and_one_archive_and_no_process(run):
    def untidy(trial):
        subprocess.run(LEAVES_AN_ORPHAN, check=True)
        yield Finding.of("", True)

    assert run([sound, untidy])[0] == 0
    assert has_the_orphan_ended()
    report, archive = sorted(Path("out").iterdir())
    with tarfile.open(archive) as logs:
        assert logs.extractfile(f"{report.stem}/sound/output.log").read() == b"Its last words.\n"


def test_it_goes_on_past_a_failure(run):
    def broken(trial):
        yield Finding.within("first", difference(torch.tensor(torch.nan), torch.tensor(1.0)), 1)
        raise RuntimeError("rank 1 failed.\nTraceback\nRuntimeError: a | b\nSome advice.")

    def killed(trial):
        yield Finding.of("", True)
        os.kill(os.getpid(), signal.SIGKILL)

    status, report = run([broken, killed, sound])
    assert status == 1
    assert "RuntimeError: a \\| b" in report
    assert "3 failed, 2 passed, 1 skipped" in report
    assert report.endswith("Not passed: broken, killed.\n")


def test_checks_run_side_by_side(run):
    def meeting(mine, other, trial):
        Path(mine).touch()
        wait_until(Path(other).exists)
        yield Finding.of("", True)

    first = functools.partial(meeting, "first", "second")
    second = functools.partial(meeting, "second", "first")
    first.__name__ = "first"
    second.__name__ = "second"
    assert run([first, second], "--jobs", "2")[0] == 0


@pytest.mark.parametrize(
    ("option", "detail", "not_passed"),
    [
        ("--time-limit", "ended by the time limit of 1 s", "hanging"),
        ("--deadline", "not begun before the deadline", "hanging, sound"),
    ],
)
def test_a_limit_ends_the_whole_tree_and_is_no_pass(run, option, detail, not_passed):
    status, report = run([hanging, sound], "--jobs", "1", option, "1")
    assert status == 1
    assert detail in report
    assert report.endswith(f"Not passed: {not_passed}.\n")
    # On a busy host the limit may come before the orphan.
    if Path("pid").exists():
        assert "before the hang" in report
        assert has_the_orphan_ended()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_ends_its_checks_and_leaves_the_report(run, number, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(Path.cwd()))
    process = multiprocessing.get_context("fork").Process(target=run, args=([hanging],))
    process.start()
    wait_until(Path("pid").exists)
    os.kill(process.pid, number)
    process.join()
    wait_until(has_the_orphan_ended)
    (report,) = Path("out").glob("*.md")
    assert report.read_text().endswith("Not passed: hanging.\n")
    assert any(Path("out").glob("*.tar.gz")) == (number == signal.SIGTERM)


def test_checks_share_single_devices_only():
    resources = Resources(Host("cuda", 4, "", processes_per_device=2), jobs=9)
    pair = Check("pair", sound, devices=2, processes=2)
    other_pair = Check("other pair", sound, devices=2, processes=2)
    singles = [Check(str(number), sound) for number in range(5)]
    assert resources.claim(pair) == [0, 1]
    assert [resources.claim(check) for check in singles] == [[2], [3], [2], [3], None]
    assert resources.claim(other_pair) is None
    assert resources.claim(Check("too many", sound, devices=0, processes=4)) is None
    assert resources.claim(Check("on the CPU", sound, devices=0, processes=3)) == []
    resources.release(pair)
    assert resources.claim(other_pair) == [0, 1]


def test_a_timed_check_has_the_host_to_itself():
    resources = Resources(Host("cuda", 2, ""), jobs=16)
    timed = Check("timed", sound, is_timed=True)
    other = Check("other", sound, devices=0)
    assert (resources.claim(other), resources.claim(timed)) == ([], None)
    resources.release(other)
    assert (resources.claim(timed), resources.claim(other)) == ([0], None)


def test_a_check_gets_its_devices_from_among_those_of_the_job(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    assert Host("cuda", 3, "").variables([1, 2]) == {"CUDA_VISIBLE_DEVICES": "6,7"}


RECOMPILES = """
import subprocess, sys

def test_it():
    script = '''
import torch
torch._dynamo.config.recompile_limit = 1
scaled = torch.compile(lambda x, name: x * len(name), backend="eager")
scaled(torch.ones(1), "a"), scaled(torch.ones(1), "bb")
'''
    subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
"""


@pytest.mark.long
def test_a_compile_that_falls_back_is_a_failure(run):
    def recompiling(trial):
        yield from suites.tests(trial, write("test_it.py", RECOMPILES), workers=2)

    def without_a_compiler(trial):
        os.environ["CXX"] = "/no/compiler"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("kernels").absolute())
        words = write("run.yaml"), "compile=true", "--out", Path("run").absolute()
        yield Finding.of("", trial.python("oarlock", "train", *words) == 0)

    status, report = run([recompiling, without_a_compiler])
    assert status == 1
    assert report.count("a compile fell back to eager") == 2
    assert "2 passed, 2 failed" in report


def test_each_failed_test_is_named_and_a_missing_library_skips(run):
    text = """
import sys
sys.modules["peft"] = None
def test_sound(): pass
def test_wrong(): assert 1 == 2
def test_optional(): raise RuntimeError("No module named 'peft'")
def test_needed(): raise RuntimeError("No module named 'oars'")
"""

    def tests(trial):
        yield from suites.tests(trial, write("test_it.py", text), workers=1)

    status, report = run([tests])
    assert status == 1
    assert "2 failed, 1 passed, 1 skipped" in report
    assert [name in report for name in ("test_wrong", "test_needed", "test_optional")] == [1, 1, 0]


def test_every_file_of_tests_exists():
    assert [name for name, file in suites.test_files().items() if not file.exists()] == []


def test_without_a_pack_it_says_how_to_make_one():
    words = [sys.executable, "-m", "acceptance.gpu.offline", "speed", "--pack", Path.cwd()]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "make gpu-pack" in done.stderr


@pytest.mark.parametrize(("waits", "verdict"), [(0, "failed"), (1, "passed"), (2, "failed")])
def test_only_the_deliberate_wait_may_be_seen_and_it_must_be(waits, verdict, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    with training._noting_waits(places := []):
        for _ in range(waits):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    assert training._judged_waits(places, training.CASES[0]).verdict == verdict
