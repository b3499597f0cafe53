"""A save is whole or does not count, and damage never passes in silence."""

import contextlib
import errno
import json
import os
import pickle
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.files import write
from support.full_disk import room_for
from support.models import regression_settings, transformer_settings
from support.processes import FORKSERVER, command, on_ranks, records
from support.runs import saved_steps
from support.traces import traced

import oarlock
from acceptance import chaos
from oarlock.checkpoint import manifest, snapshot, staging, storage
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.weights.sources import CheckpointWeights
from oarlock.errors import OarlockError

SETTINGS = transformer_settings(steps=6, optimizer="adamw", checkpoint={"every": 2})
NEWEST = Path("run/checkpoints/step-00000004")


def weights_at(step, folder="run"):
    with Checkpoint(storage.open_store(Path(folder, "checkpoints")), step) as checkpoint:
        weights = CheckpointWeights(checkpoint)
        return {name: weights.read(name) for name in weights.meta_tensors}


def _die_at_call(number, out):
    """Counts every call by which a save changes or flushes the file system."""
    calls = []
    torch.set_num_threads(1)  # As in the test's own process, so that sums round alike.

    def deadly(function):
        def call(*args, **kwargs):
            if threading.current_thread().name == "oarlock-save":
                calls.append(function)
                if len(calls) == number:
                    os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, deadly(getattr(os, name)))
    oarlock.train(
        None, "checkpoint.keep=1", "runtime.device=cpu", "log.origin=false", out=out, **SETTINGS
    ).finish()


@pytest.mark.long
def test_killed_at_each_stage_of_a_save():
    expected = traced(SETTINGS)
    traced(SETTINGS, out="base", last_step=2)
    resumed_from = []
    for number in range(1, 100):
        shutil.copytree("base", out := f"run{number}")
        process = FORKSERVER.Process(target=_die_at_call, args=(number, out))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        found = traced(SETTINGS, out=out)
        resumed_from.append(6 - len(found.losses))
        torch.testing.assert_close(found.weights[-1], expected.weights[-1], rtol=0, atol=0)
        assert [record["step"] for record in found.records] == [1, 2, 3, 4, 5, 6]
        assert [path.name for path in Path(out).glob("checkpoints/.*")] == [".owner.json"]
    assert resumed_from == sorted(resumed_from)
    assert min(resumed_from.count(2), resumed_from.count(4)) > 4


class Explosive:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped byte": lambda: flip(NEWEST / "rank-00000.bin", 5000),
    "a short file": lambda: os.truncate(NEWEST / "rank-00000.bin", 100),
    "a missing file": lambda: (NEWEST / "rank-00000.bin").unlink(),
    "a flipped digit": lambda: flip(
        NEWEST / "manifest.json", (NEWEST / "manifest.json").read_text().index('"format"') + 10
    ),
    "a short manifest": lambda: os.truncate(NEWEST / "manifest.json", 100),
    "a missing manifest": lambda: (NEWEST / "manifest.json").unlink(),
    "a pickled manifest": lambda: (NEWEST / "manifest.json").write_bytes(pickle.dumps(Explosive())),
    "pickled data": lambda: torch.save(Explosive(), NEWEST / "rank-00000.bin"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_the_run_falls_back(damage):
    traced(SETTINGS, out="run", last_step=4)
    DAMAGE[damage]()
    found = traced(SETTINGS, out="run")
    assert "step-00000004" in found.log
    assert "Falling back to step 2" in found.log
    torch.testing.assert_close(found.weights, traced(SETTINGS).weights[2:], rtol=0, atol=0)
    torch.testing.assert_close(weights_at(4), found.weights[1], rtol=0, atol=0)
    assert not Path("unpickled").exists()


def test_damage_that_one_rank_finds_sends_all_back():
    traced(SETTINGS, "mesh.shard=3", ranks=3, out="run", last_step=4)
    flip(NEWEST / "rank-00002.bin", 9)
    found = traced(SETTINGS, "mesh.shard=3", ranks=3, out="run")
    assert "in rank-00002.bin, the bytes of" in found.log
    assert len(found.losses) == 4


def test_every_byte_is_checked():
    settings = regression_settings(steps=2, optimizer="adamw", checkpoint={"keep": 1})
    traced(settings, out="run", last_step=1)
    generator = random.Random(0)
    for file in Path("run/checkpoints/step-00000001").iterdir():
        for place in (0, -1, *generator.sample(range(file.stat().st_size), 15)):
            flip(file, place)
            with pytest.raises(oarlock.OarlockError, match="no usable checkpoint"):
                traced(settings, out="run")
            flip(file, place)
    assert len(traced(settings, out="run").losses) == 1


def test_with_no_usable_checkpoint_the_run_stops():
    words = "train", write("run.yaml"), "checkpoint.keep=1", "--out", "run"
    command(*words)
    DAMAGE["a flipped byte"]()
    assert "step-00000004 is damaged" in command(*words, "steps=6", status=2).stderr
    shutil.rmtree("run/checkpoints")
    assert "--overwrite" in command(*words, "steps=6", status=2).stderr
    assert len(records("run", "train")) == 4


def test_a_newer_format_is_not_mistaken_for_damage(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT", manifest.FORMAT + 1)
        traced(SETTINGS, out="run", last_step=4)
    with pytest.raises(oarlock.InputError, match="Upgrade Oarlock"):
        traced(SETTINGS, out="run")


def _with_a_full_disk(out, full_rank):
    run = oarlock.train(None, "checkpoint.keep=1", "runtime.device=cpu", out=out, **SETTINGS)
    with contextlib.ExitStack() as stack:
        for step in run:
            if step.rank == full_rank:
                stack.enter_context(room_for(20_000))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_write_is_loud_and_costs_no_older_checkpoint(ranks):
    traced(SETTINGS, out="run", last_step=2)
    with pytest.raises(
        oarlock.OarlockError, match=f"(?s)step-00000004.*{os.strerror(errno.EFBIG)}"
    ):
        on_ranks(ranks, _with_a_full_disk, "run", ranks - 1)
    assert sorted(os.listdir("run/checkpoints")) == [".owner.json", "step-00000002"]
    assert len(traced(SETTINGS, out="run").losses) == 4


def test_pruning_goes_by_step_and_not_by_file_time():
    traced(SETTINGS, out="run", last_step=4)
    for path in Path("run/checkpoints/step-00000002").rglob("*"):
        os.utime(path, (time.time() + 1000,) * 2)
    os.utime("run/checkpoints/step-00000002", (time.time() + 1000,) * 2)
    assert len(traced(SETTINGS, "checkpoint.keep=1", out="run", last_step=5).losses) == 1
    assert saved_steps() == [5]


def test_a_damaged_checkpoint_is_not_one_of_those_kept():
    traced(SETTINGS, out="run", last_step=4)
    DAMAGE["a flipped byte"]()
    traced(SETTINGS, "checkpoint.every=5", "checkpoint.keep=2", out="run", last_step=5)
    assert 2 in saved_steps()


def test_a_writer_that_is_held_up_saves_each_step_as_it_was(monkeypatch):
    write_file = storage.FolderStore.write
    released = threading.Semaphore(0)

    def held_up(self, step, *arguments):
        assert step == 7 or released.acquire(timeout=30), "The loop waited for the write."
        write_file(self, step, *arguments)

    monkeypatch.setattr(storage.FolderStore, "write", held_up)
    expected = {}
    for step in oarlock.train(None, "checkpoint.keep=9", "steps=7", out="run", **SETTINGS):
        expected[step.number] = {n: w.cpu().clone() for n, w in step.model.state_dict().items()}
        if step.number in (4, 6, 7):  # Two steps after the save began.
            released.release()
    for number in (2, 4, 6, 7):
        torch.testing.assert_close(weights_at(number), expected[number], rtol=0, atol=0)


def scripted(output, batch, context):
    score = [5, 9, 3, 8, float("nan"), 4, 4, 6][context.step - 1]
    return {"loss": models.squared_error(output, batch), "score": score}


@pytest.mark.parametrize(("rule", "best"), [("keep_lowest", 3), ("keep_highest", 2)])
def test_retention_across_a_resume(rule, best):
    keep = {"every": 2, "keep": 2, rule: "score"}
    settings = regression_settings(task=scripted, steps=8, evaluate={"every": 1}, checkpoint=keep)
    settings["data.validation"] = models.Points(2)
    traced(settings, "checkpoint.keep_steps=[1]", out="run", last_step=4)
    traced(settings, out="run")
    assert saved_steps() == [1, best, 6, 8]
    assert oarlock.export("run", "export", step="best") == best


def _with_a_clock(out):
    """The second rank's clock stands still."""
    now = [0.0]
    from oarlock.checkpoint import manager

    manager.time = type("Clock", (), {"monotonic": lambda: now[0]})
    settings = regression_settings(
        steps=50, checkpoint={"minutes": 2, "keep": 9}, log={"every": 50}
    )
    for step in oarlock.train(None, "runtime.device=cpu", out=out, **settings):
        now[0] += 6 * (step.rank == 0)


def test_saves_by_the_clock():
    on_ranks(2, _with_a_clock, "run")
    assert saved_steps() == [20, 40, 50]


def test_each_rank_writes_its_own_part_once():
    def sizes(ranks, shard):
        traced(SETTINGS, f"mesh.shard={shard}", ranks=ranks, out=f"{ranks}{shard}", last_step=1)
        return [file.stat().st_size for file in Path(f"{ranks}{shard}").rglob("*.bin")]

    (whole,) = sizes(1, 1)
    for layout in (sizes(3, 1), sizes(4, 2)):
        assert sum(layout) == whole
        assert max(layout) < 1.2 * whole / len(layout)


def test_large_tensors_are_cut_into_chunks(monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_BYTES", 300)
    first = traced(SETTINGS, out="run", last_step=4)
    content = json.loads((NEWEST / "manifest.json").read_text())
    assert len(content["tensors"]["model/table.weight"]["chunks"]) == 7
    torch.testing.assert_close(weights_at(4), first.weights[-1], rtol=0, atol=0)
    expected = traced(SETTINGS).weights[4:]
    torch.testing.assert_close(
        traced(SETTINGS, "mesh.shard=3", ranks=3, out="run").weights, expected
    )


def test_another_runs_checkpoints_and_its_own_source_are_safe_from_a_run():
    traced(SETTINGS, "checkpoint.path=shared", out="first", last_step=2)
    with pytest.raises(oarlock.InputError, match=r"checkpoints of the run in .*first"):
        traced(SETTINGS, "checkpoint.path=shared", out="second")
    with pytest.raises(oarlock.InputError, match="the only copy of the starting weights"):
        oarlock.train(
            None,
            "checkpoint.path=shared",
            "init_from=first",
            out="first",
            overwrite=True,
            **SETTINGS,
        ).finish()
    taken_over = traced(
        SETTINGS, "checkpoint.path=shared", "resume.accept=checkpoint.path", out="second"
    )
    assert len(taken_over.losses) == 4


def lose_the_place():
    with pytest.raises(OarlockError) as refusal:
        for step in oarlock.train(None, "checkpoint.path=shared", out="first", **SETTINGS):
            if step.number == 1 and os.environ.get("RANK", "0") == "0":
                # As if both had found the place free, and this one had claimed it last.
                storage.open_store(Path("shared").absolute()).claim("/elsewhere/second")
                write("shared/.partial/being-written")
    return str(refusal.value)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_whose_place_was_taken_stops_before_it_writes_there(ranks):
    for message in on_ranks(ranks, lose_the_place):
        assert "the run in /elsewhere/second has taken" in message
    left = sorted(path.name for path in Path("shared").rglob("*"))
    assert left == [".owner.json", ".partial", "being-written"]


def test_a_run_goes_on_saving_without_the_note_of_its_claim():
    for step in oarlock.train(None, out="run", **SETTINGS):
        if step.number == 1:
            Path("run/checkpoints/.owner.json").unlink()
    assert saved_steps() == [2, 4, 6]


def test_overwrite_deletes_the_runs_checkpoints_and_no_others():
    traced(SETTINGS, out="run")
    write("run/checkpoints/mine.txt")
    oarlock.train(None, "steps=1", out="run", overwrite=True, **SETTINGS).finish()
    assert sorted(os.listdir("run/checkpoints")) == [".owner.json", "mine.txt", "step-00000001"]
    with pytest.raises(oarlock.InputError, match="checkpoints of the run in"):
        oarlock.train(
            None, "checkpoint.path=run/checkpoints", out="other", overwrite=True, **SETTINGS
        ).finish()
    assert saved_steps() == [1]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.text("a/$", max_size=3) | st.integers() | st.sampled_from(["$tensor", "$tuple"])


@given(
    st.recursive(
        LEAVES,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    )
)
def test_state_survives_json(state):
    text = json.dumps(snapshot.encode_tree(state, "state", None), allow_nan=False)
    assert repr(snapshot.decode_tree(json.loads(text), None, None)) == repr(state)


@pytest.mark.long
def test_random_kills_change_nothing(tmp_path):
    outcome = chaos.run(tmp_path, kills=6, seed=0, context=FORKSERVER)
    assert outcome.problems == []
    assert outcome.kills == 6
    assert outcome.during_a_save > 0


def test_checkpoints_that_were_moved_away_do_not_count_as_kept():
    settings = regression_settings(steps=6, **{"checkpoint.every": 1, "checkpoint.keep": 3})
    for step in oarlock.train(out="run", **settings):
        if step.number == 6:
            step._checkpoints._writer.wait()
            for number in (4, 5):
                Path(f"run/checkpoints/step-{number:08}").rename(f"step-{number}")
    assert saved_steps() == [3, 6]
