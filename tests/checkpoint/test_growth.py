"""Nothing costs more as a run gets longer. These tests count."""

import gc
import itertools
import json
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import Points, regression_settings
from support.processes import records
from support.tracked import csv_rows

import oarlock
from oarlock.checkpoint import storage
from oarlock.data.sampling import SampleOrder
from oarlock.tracking import metrics_file as reading
from oarlock.tracking.trackers.csv_file import Csv

SETTINGS = regression_settings(**{"data.validation": Points(5), "log.origin": False})


def train(*overrides):
    return oarlock.train(None, *overrides, out="run", **SETTINGS)


def calls_of(monkeypatch, owner, name):
    calls = []
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or plain(*a, **k))
    return calls


def test_steps_records_evaluations_and_saves_leave_no_objects_behind(monkeypatch):
    periods = "log.every=1", "evaluate.every=2", "checkpoint.every=10"
    blocks = []
    with open("screen.txt", "w") as screen, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        for step in train("steps=601", *periods, "checkpoint.keep_lowest=loss"):
            if step.number % 100 == 1:
                step._checkpoints._writer.wait()
                gc.collect()
                sys._clear_type_cache()
                blocks.append(sys.getallocatedblocks())
    # The least, because caches fill now and then. A leak would be in each stretch.
    assert min(after - before for before, after in itertools.pairwise(blocks[1:])) < 10


def test_a_resume_parses_few_of_the_records_and_still_knows_the_last_of_each_split(monkeypatch):
    for step in train("steps=9", "log.every=1", "evaluate.every=2"):
        if step.number == 3:
            break
    metrics = Path("run/metrics.jsonl")
    before = records("run")
    metrics.write_text(20_000 * (json.dumps(before[0] | {"step": 0}) + "\n") + metrics.read_text())
    parsed = calls_of(monkeypatch, reading.json, "loads")
    run = train("steps=9", "log.every=1")
    for _ in run:
        assert run.records == {"train": before[-1], "validation": before[-2]}
        assert len(parsed) < 200
        break
    assert [record["step"] for record in records("run")[20_000:]] == [1, 2, 2, 3, 4]


JUNK = [b"\n", b"\0\0\0\n", b"[1]\n", b'{"step": "x"}\n', b'{"step": 1\n', b"\xff\n"]


@given(
    lines=st.lists(st.integers(0, 2) | st.sampled_from(JUNK), max_size=12),
    end=st.sampled_from([b"", b'{"st', b"\0"]),
    step=st.integers(0, 8),
)
def test_the_search_in_the_records_finds_what_reading_them_all_would(
    tmp_path_factory, lines, end, step
):
    file = tmp_path_factory.mktemp("run") / "metrics.jsonl"
    text = b""
    kept = b""
    steps = [0]
    for line in lines:
        if isinstance(line, bytes):
            text += line
        else:
            steps.append(steps[-1] + line)
            text += json.dumps({"step": steps[-1], "pad": "x" * len(text)}).encode() + b"\n"
            kept = text if steps[-1] <= step else kept
    file.write_bytes(text + end)
    later = [n for n, same in reading.read_records_by_step(file, step, step + 3) for _ in same]
    assert later == [n for n in steps if step < n <= step + 3]
    reading.truncate_after(file, step)
    assert file.read_bytes() == kept


@pytest.mark.parametrize("keep", [2, 100])
@pytest.mark.parametrize("place", ["kept", "memory://growth"])
def test_checkpoints_that_pile_up_are_not_listed_for_each_save(place, keep, monkeypatch):
    is_url = "://" in place
    place = f"{place}-{keep}"
    listing = (storage.ObjectStore, "_list_files") if is_url else (storage.FolderStore, "steps")
    calls = calls_of(monkeypatch, *listing)
    settings = "checkpoint.every=1", f"checkpoint.keep={keep}", f"checkpoint.path={place}"
    for step in train("steps=12", *settings):
        if step.number == 3:
            calls.clear()
    assert any(len(call) == 1 for call in calls) == (keep == 2)  # Only before one is removed.
    assert storage.open_store(place).steps() == list(range(1, 13))[-keep:]


def test_a_resume_adds_to_the_csv_file_unless_someone_has_changed_it(monkeypatch):
    logged = calls_of(monkeypatch, Csv, "log")
    file = Path("run/trackers/metrics.csv")
    for steps in (2, 4, 5):
        train(f"steps={steps}", "log.every=1", "log.trackers=csv").finish()
        assert [row["step"] for row in csv_rows("run")] == [str(n + 1) for n in range(steps)]
        if steps == 4:
            file.write_text(file.read_text().replace(",", ";"))
    assert [step for _, step, _ in logged] == [1, 2, 3, 4, 1, 2, 3, 4, 5]


def test_the_order_of_any_number_of_samples_takes_the_same_memory():
    peaks = []
    for size in (10**4, 10**4, 10**12):
        tracemalloc.start()
        indices = SampleOrder(size, 0, shuffle=True).indices(range(7 * size, 7 * size + 64))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(set(indices)) == 64 and size / 2 < max(indices) < size
    assert peaks[2] < 1.1 * peaks[1]
