"""What reaches train.log from each rank, and the traces of chosen steps."""

import gzip
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.files import MODELS, write
from support.marks import long
from support.models import perceptron, regression_settings, squared_error
from support.processes import command, on_ranks
from support.traces import assert_same, traced
from support.tracked import KEY

import oarlock


def said(path="run/train.log"):
    """For each rank, its lines without their heads."""
    found = {}
    for line in Path(path).read_text().splitlines():
        rank, text = re.fullmatch(r"\S+ \S+ rank (\d+) [A-Z]+ (.*)", line).groups()
        found[int(rank)] = found.get(int(rank), "") + text + "\n"
    return found


def _warns_then_fails(output, batch, context):
    log = logging.getLogger("oarlock.own")
    rank = os.environ["RANK"]
    if context.step == 1:
        log.warning("All ranks say this.")
        log.warning("Only rank %s says this.", rank)
    if context.step == 3 and rank == "1":
        log.warning("Something is amiss.")
        raise ZeroDivisionError(f"\x1b[2J the key is {KEY}")
    return squared_error(output, batch)


def _train(has_own_disk, **changes):
    os.environ["WANDB_API_KEY"] = KEY
    if has_own_disk:
        os.environ |= {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    out = "elsewhere" if has_own_disk and os.environ["RANK"] == "1" else "run"
    oarlock.train(out=out, **regression_settings(**changes)).finish()


@pytest.mark.parametrize("has_own_disk", [False, True])
def test_another_ranks_warnings_and_error_reach_the_log(has_own_disk):
    with pytest.raises(oarlock.OarlockError, match="the key is <WANDB_API_KEY>"):
        on_ranks(2, _train, has_own_disk, task=_warns_then_fails)
    first = said()[0]
    second = said()[1]
    assert "All ranks say this" in first and "Only rank 0" in first
    assert second.startswith("Only rank 1 says this.\nThe run failed.\nBefore that: Something is")
    assert "in _warns_then_fails" in second
    assert second.endswith("ZeroDivisionError: \ufffd[2J the key is <WANDB_API_KEY>\n")
    assert not Path("elsewhere").exists()


def test_a_crash_before_the_first_step_is_logged_and_does_not_spoil_the_folder():
    def broken():
        raise RuntimeError("too large")

    for _ in range(2):
        with pytest.raises(RuntimeError):
            oarlock.train(out="run", **regression_settings(model=broken)).finish()
    oarlock.train(out="run", **regression_settings(model=perceptron)).finish()
    assert said()[0].count("RuntimeError: too large") == 2
    assert "Finished" in said()[0]


def test_a_run_that_fails_before_its_first_checkpoint_keeps_its_story():
    def task(output, batch, context):
        assert context.step < 3 or is_mended, "a passing fault"
        return squared_error(output, batch)

    is_mended = False
    settings = regression_settings(task=task, **{"log.trackers": "csv"})
    with pytest.raises(AssertionError):
        oarlock.train(out="run", **settings).finish()
    is_mended = True
    first = Path("run/trackers/run.json").read_text()
    oarlock.train(out="run", **settings).finish()
    assert said()[0].count("AssertionError: a passing fault") == 1
    assert Path("run/trackers/run.json").read_text() == first
    assert len(list(Path("run/origin").iterdir())) == 2
    oarlock.train(out="run", overwrite=True, **settings).finish()
    assert "a passing fault" not in said()[0]


@pytest.mark.long
def test_an_error_in_the_loops_body_reaches_the_log():
    write("net.py", MODELS.read_text())
    loop = "for step in oarlock.train(out='run', **net.regression_settings()):\n    step.oops"
    done = subprocess.run([sys.executable, write("go.py", f"import net, oarlock\n{loop}")])
    assert done.returncode == 1
    assert "step.oops" in said()[0] and "AttributeError" in said()[0]


def test_a_loop_that_ends_well_leaves_no_hook_behind():
    before = getattr(sys.excepthook, "previous", sys.excepthook)
    for _ in oarlock.train(out="run", **regression_settings()):
        break
    assert sys.excepthook is before


def traces(run="run"):
    """The steps that each file has."""
    found = {}
    for path in sorted(Path(run, "profiles").iterdir()):
        names = [
            event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        ]
        assert "aten::addmm" in names
        found[path.name] = sorted(int(name[5:]) for name in names if name.startswith("step "))
    return found


@pytest.mark.parametrize("ranks", [1, long(2)])
def test_chosen_steps_are_traced_on_each_rank_and_the_run_is_the_same(ranks):
    settings = regression_settings(steps=8)
    found = traced(settings, "profile={steps: 1, every: 4, length: 2}", out="run", ranks=ranks)
    assert traces() == {
        f"step-{steps[0]:08d}-rank-{rank:05d}.json.gz": steps
        for steps in ([1, 2], [4, 5], [8])
        for rank in range(ranks)
    }
    assert re.search(r"trace of steps 4 to 5 is .*\n.*operator\n( *[\d.]+% .*\n){10}", said()[0])
    assert_same(found, traced(settings, ranks=ranks), tolerance=0)


@pytest.mark.long
def test_one_rank_can_trace_memory_shapes_and_stacks():
    wanted = "profile={steps: [2, 9], ranks: 1, memory: true, shapes: true, stacks: true}"
    done = command("train", write("run.yaml"), wanted, "--nproc=2", "--out=run")
    assert traces() == {"step-00000002-rank-00001.json.gz": [2]}
    text = gzip.decompress(next(Path("run/profiles").iterdir()).read_bytes()).decode()
    assert all(part in text for part in ("[memory]", "Input Dims", "token_loss"))
    assert "rank 1: The trace of step 2" in done.stdout and "ends before step 9" in done.stdout


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("profile.memory=true", "needs 'steps' or 'every'"),
        ("profile={every: 2, length: 3}", "no more than 'every'"),
        ("profile={steps: 1, ranks: 1}", "last rank is 0"),
    ],
)
def test_a_profile_that_would_record_nothing_is_refused(setting, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(regression_settings(), setting)
