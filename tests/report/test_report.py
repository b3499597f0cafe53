"""What a report holds. How it behaves in a browser is in test_report_browser.py."""

import base64
import functools
import gzip
import html
import importlib.metadata
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.processes import records
from support.reports import write_run
from torch.optim import lr_scheduler

import oarlock
from oarlock import plot_runs, plot_schedule
from oarlock.cli import main
from oarlock.report import runs
from oarlock.report.charts import downsample
from oarlock.report.formatting import format_duration, hide_secrets
from oarlock.report.provenance import compare_settings
from oarlock.report.runs import Series


def drawn(page):
    packed = re.search(r'id="drawn">([^<]*)<', page.html)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def curves(page):
    charts = drawn(page)["charts"]
    return {(c["name"], one["split"], one["run"]): one for c in charts for one in c["curves"]}


def text_of(page, section):
    markup = re.search(rf'<section id="{section}">(.*?)</section>', page.html, re.DOTALL)[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def losses(*values):
    return [{"step": step, "loss": value} for step, value in enumerate(values, 1)]


def train(stop_at=None, **settings):
    settings |= {"model": lambda: torch.nn.Linear(2, 1), "batch": {"size": 2}, "steps": 8}
    settings |= {"task": lambda output, batch: output.square().mean()}
    settings |= {"data": dict.fromkeys(("train", "validation"), [torch.ones(2)] * 4)}
    settings |= {"log": {"every": 2}, "evaluate": {"every": 4}}
    for step in oarlock.train(out="run", **settings):
        step.log(story=f"Once upon step {step.number}", picture=torch.rand(3, 4, 4))
        if step.number == stop_at:
            break


def test_a_real_run_that_stopped_and_resumed():
    train(stop_at=4)
    assert "stopped" in text_of(plot_runs("run"), "summary")
    train()
    page = plot_runs("run")
    assert page.notes == []
    for split in ("train", "validation"):
        curve = curves(page)["loss", split, 0]
        written = records("run", split)
        assert curve["x"] == [record["step"] for record in written]
        assert curve["y"] == pytest.approx([record["loss"] for record in written], rel=1e-5)
    marks = {(mark["kind"], mark["x"]) for mark in drawn(page)["runs"][0]["marks"]}
    assert marks == {("checkpoint", 4), ("stop", 4), ("restart", 4), ("checkpoint", 8)}
    assert "finished 1 restart Steps 8 of 8" in text_of(page, "summary")
    assert "Once upon step 7" in text_of(page, "samples")
    assert page.html.count('src="data:image/png') == 8
    assert "Compute" in text_of(page, "time")
    assert "batch.size 2" in text_of(page, "settings")
    assert text_of(page, "origin").count(f"torch {importlib.metadata.version('torch')}") == 2


def test_neither_the_command_nor_a_plot_of_phases_imports_pytorch():
    write_run("run", losses(2, 1), outputs={"picture-00000002.png": Image.new("RGB", (4, 4))})
    script = (
        "import sys, oarlock.cli; from oarlock import plot_schedule\n"
        "assert oarlock.cli.main(['report', 'run']) == 0\n"
        "plot_schedule(oarlock.Schedule().cosine(0), steps=10); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{Path('run/report.html').absolute()}\n", "")


@given(
    st.lists(st.floats(-1e308, 1e308) | st.just(math.nan), min_size=1, max_size=200),
    st.integers(1, 20),
)
def test_thinning_keeps_each_stretchs_extremes_and_counts_all_that_is_not_finite(values, stretches):
    curve = downsample(Series(np.arange(len(values)) * 10.0, np.array(values)), stretches)
    json.dumps(curve, allow_nan=False)
    assert len(curve["x"]) <= 2 * stretches + 2
    kept = dict(zip(curve["x"], curve["y"], strict=True))
    size = curve.get("stretch", 1)
    assert all(y is None or y == float(f"{values[x // 10]:.6g}") for x, y in kept.items())
    assert sum(curve["bad"]["count"]) == np.isnan(values).sum()
    assert all(math.isnan(values[x // 10]) for x in curve["bad"]["x"])
    for first in range(0, len(values), size):
        finite = [float(f"{v:.6g}") for v in values[first : first + size] if not math.isnan(v)]
        shown = [y for x, y in kept.items() if first <= x // 10 < first + size]
        assert {min(finite), max(finite)} <= set(shown) if finite else shown == [None]


def test_a_long_run_keeps_its_spikes_at_their_steps():
    values = [1.0 + step % 2 / 10 for step in range(20_000)]
    values[7_776] = 9e30
    values[12_344] = None
    values[15_000] = 0.25
    curve = curves(plot_runs(write_run("run", losses(*values))))["loss", "train", 0]
    assert len(curve["x"]) < 8_010
    assert {(7_777, 9e30), (15_001, 0.25)} <= set(zip(curve["x"], curve["y"], strict=True))
    assert curve["bad"] == {"x": [12_345], "count": [1]}
    assert np.median(curve["means"]["y"]) == pytest.approx(1.05, abs=0.011)


@pytest.mark.long
def test_many_metrics_events_and_samples_stay_under_ten_megabytes():
    random = np.random.default_rng(0)
    names = [f"weights/block.{n}/norm" for n in range(300)]
    for run in range(3):
        rows = random.lognormal(0, 3, (1200, len(names))).tolist()
        outputs = {}
        for step in range(30):
            noise = random.integers(0, 256, (300, 300, 3), dtype=np.uint8)
            outputs[f"picture-{step:08d}.png"] = Image.fromarray(noise)
            outputs[f"text-{step:08d}.txt"] = '<"' * 50_000
        write_run(
            f"runs/{run}",
            [{"step": n, **dict(zip(names, row, strict=True))} for n, row in enumerate(rows)],
            [{"event": ("skipped", "checkpoint")[n % 2], "step": n} for n in range(20_000)],
            outputs=outputs,
        )
    page = plot_runs("runs")
    assert page.save("report.html").stat().st_size < 10e6
    assert len(curves(page)) == 900
    assert text_of(page, "samples").count("step 29") == 6


def test_a_live_run_is_read_whatever_byte_it_has_reached(monkeypatch):
    monkeypatch.setattr(runs, "_BYTES_PER_READ", 30)
    whole = (write_run("run", losses(30.5, 20.5, 10.5)) / "metrics.jsonl").read_bytes()
    for length in range(len(whole) + 1):
        Path("cut").write_bytes(whole[:length])
        notes = []
        read = runs.read_records(Path("cut"), notes)
        values = read["train"]["loss"].values.tolist() if read else []
        assert (values, notes) == ([30.5, 20.5, 10.5][: whole[:length].count(b"}")], [])


def test_a_run_with_no_records_yet_and_one_with_nothing_else():
    (write_run("new", settings={"steps": 50}) / "metrics.jsonl").unlink()
    (write_run("bare", losses(3, 2)) / "config.yaml").unlink()
    assert "unfinished no records yet Steps 0 of 50" in text_of(plot_runs("new"), "summary")
    page = plot_runs("new", "bare")
    assert page.notes == ["bare: There is no config.yaml."]
    assert list(curves(page)) == [("loss", "train", 1)]


def test_damage_is_named_and_the_rest_is_shown(capsys):
    run = write_run("run", outputs={"picture-00000001.png": Image.effect_noise((64, 64), 50)})
    picture = run / "outputs/picture-00000001.png"
    picture.write_bytes(picture.read_bytes()[:500])
    (run / "config.yaml").write_text("a: [")
    (run / "events.jsonl").write_text(
        '{"event": "odd", "step": 1, "time": "soon", "positions": 3}\n{"step": 1}\n'
        '{"event": "sta{"event": "start", "step": 0}\n{"event": "skipped", "step": 2}\n'
    )
    (run / "metrics.jsonl").write_bytes(
        b'\xef\xbb\xbf{"step": 1, "loss": 5, "by_class": [1, null], "weights": "ema"}\r\n\n'
        b'\0\0\xff\n[1]\n{"loss": 1}\n{"step": 3, "loss": 9}\n{"step": 2, "loss": Infinity}\n'
        b'{"step": 3, "loss": 4, "huge": 1' + b"0" * 400 + b', "wide": [' + b"0," * 99 + b"0]}\n"
    )
    assert main(["report", "run"]) == 0
    warnings = capsys.readouterr().err
    for cause in ("config.yaml, line 1", "3 lines are damaged", "wide has", "picture-00000001.png"):
        assert cause in warnings
    page = plot_runs("run")
    found = {name: curve["y"] for (name, _, _), curve in curves(page).items()}
    assert found == {"loss": [5, None, 4], "by_class/0": [1], "by_class/1": [None], "huge": [None]}
    assert "odd 1 positions 3 Skipped step 2" in text_of(page, "events")


def test_events_are_marked_once_and_the_last_one_says_how_the_run_stands():
    skipped = {"event": "skipped", "step": 3, "reason": "spike", "positions": [16, 24]}
    events = [{"event": "start", "step": 0}, skipped, {"event": "start", "step": 0}, skipped]
    events += [{"event": "rollback", "step": 5, "to": 2, "passed_over": [3, 4]}]
    events += [{"event": "failure", "step": 6, "message": "Rank 1 was killed."}]
    page = plot_runs(write_run("run", losses(3, 2), events))
    assert [mark["text"] for mark in drawn(page)["runs"][0]["marks"]] == [
        "Restart at step 0",
        "Skipped step at step 3: spike; samples 16 to 23",
        "Rollback at step 5: to step 2; passed over 3, 4",
        "Failure at step 6: Rank 1 was killed.",
    ]
    standing = "failed Rank 1 was killed. · 1 restart · 1 rollback · 1 skipped step"
    assert standing in text_of(page, "summary")
    again = write_run("again", losses(3, 2), [*events, {"event": "start", "step": 2}])
    assert "unfinished last record" in text_of(plot_runs(again), "summary")


def test_time_is_summed_by_phase_and_drawn_by_step():
    spent = {"seconds/compute": 90, "seconds/data": 10, "seconds/save": 0, "peak_memory": None}
    events = [{"event": "start", "step": 0, "time": 1000}]
    events += [{"event": "finish", "step": 30, "time": 1230}]
    page = plot_runs(write_run("run", [{"step": 10, **spent}, {"step": 30, **spent}], events))
    assert text_of(page, "time").endswith(
        "3 min 20 s in recorded steps, and 30 s more in starts, pauses, repeated steps and the "
        "last evaluation Compute 90.0% 3 min 0 s Waiting for data 10.0% 20 s"
    )
    assert ("peak_memory", "train", 0) not in curves(page)  # Unknown, which is not a NaN.
    assert curves(page)["seconds/compute", "train", 0]["y"] == [9, 4.5]
    assert drawn(page)["runs"][0]["clock"] == {"x": [0, 10, 30], "y": [0, 100, 200]}
    spelt = [format_duration(seconds) for seconds in (0.02, 59.99, 3599.7, 200_000)]
    assert spelt == ["20 ms", "1 min 0 s", "1 h 0 min", "2 d 8 h"]


def test_settings_are_told_apart():
    shared = {"seed": 0, "steps": 9, "data": {"shuffle": True}}
    first = {"clip": None, "optimizer": {"lr": 1}, "parameter_groups": [{"lr": 0.1}], "lora": None}
    second = {"clip": 2.0, "optimizer": {"lr": 1.0}, "parameter_groups": [{"lr": 0.2}]}
    assert compare_settings([shared | first, {}, shared | second]) == {
        "differ": [("parameter_groups.0.lr", ["0.1", None, "0.2"]), ("clip", [None, None, "2.0"])],
        "chosen": [("steps", ["9"]), ("optimizer.lr", ["1"])],
        "default": [("seed", ["0"]), ("data.shuffle", ["true"])],
    }


def test_keys_stay_out_of_a_page_that_is_passed_around():
    data = {"hf_token": "hunter2", "path": "s3://me:hunter2@store/a?sig=hunter2&part=1"}
    kept = {"tokenizer": "gpt2", "image_token": "</s>", "max_tokens": 5, "key": "text"}
    page = plot_runs(write_run("run", settings={"data": data | kept}))
    assert "hunter2" not in page.html
    assert all(f"data.{key} {value}" in text_of(page, "settings") for key, value in kept.items())
    assert hide_secrets("train a.api_key=hunter2 b=1") == "train a.api_key=(hidden) b=1"
    words = "--token {0} --db-password {0} --tokens 5 --eos-token x --header Bearer {0}"
    assert hide_secrets(words.format("hunter2")) == words.format("(hidden)")
    assert hide_secrets("Authorization: Bearer hunter2") == "Authorization: (hidden)"


def test_each_start_shows_where_it_came_from_but_not_its_code():
    git = {"commit": "abc123", "branch": "main", "changed": True}
    for number, rate in enumerate((0.1, 0.2), 1):
        start = Path(f"run/origin/{number:04d}")
        start.mkdir(parents=True)
        noted = {"step": 5 * number - 5, "command": "train hub.token=hunter2", "git": git}
        (start / "origin.json").write_text(json.dumps(noted))
        (start / "settings.yaml").write_text(f"optimizer: {{lr: {rate}}}")
        (start / "changes.diff").write_text("diff --git a/net.py b/net.py\n+my_idea = 1\n")
    page = plot_runs(write_run("run"))
    assert text_of(page, "origin").endswith(
        "start 2 of 2, at step 5 Command train hub.token=(hidden) Commit abc123 on main "
        "Uncommitted changes in net.py New settings optimizer.lr: 0.1 → 0.2"
    )
    assert "my_idea" not in page.html


def test_runs_are_found_and_named():
    for path in ("sweep/a/run", "sweep/b/run", "sweep/b/other"):
        write_run(path, losses(1))
    assert main(["report", "sweep/b"]) == 0
    named = ["sweep/a/run/metrics.jsonl", *Path("sweep/b").iterdir(), "sweep/b/../b/run/"]
    names = [run["name"] for run in drawn(plot_runs(*named))["runs"]]
    assert sorted(names) == ["a/run", "b/run", "other"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "There is no run folder nowhere"),
        (["empty"], "empty is not a run folder"),
        (["notes.txt"], "notes.txt is a file"),
        (["s3://bucket/run"], "is a URL"),
        (["run", "--to", "notes.txt"], "exists, and is not a report"),
        (["run", "--to", "notes.txt/report.html"], "Cannot write the report"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_lost(arguments, cause, capsys):
    write_run("run", losses(1))
    Path("empty").mkdir()
    Path("notes.txt").write_text("Mine")
    assert main(["report", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert Path("notes.txt").read_text() == "Mine"


def test_a_report_replaces_an_earlier_one_and_names_cannot_steer_the_terminal(capsys):
    run = write_run("red\x1b[31m", losses(1))
    (run / "config.yaml").unlink()
    for _ in range(2):
        assert main(["report", str(run)]) == 0
    assert "\x1b" not in "".join(capsys.readouterr())


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    with pytest.raises(oarlock.InputError, match="needs the 'report' extra"):
        plot_runs(write_run("run"))


@pytest.mark.parametrize(
    "schedule",
    [
        oarlock.Schedule(start=0).linear(1, steps=2).cosine(0.1),
        {"type": "step_drops", "at": [3, 6]},
        [{"end": 0.5, "steps": 4}],
        functools.partial(lr_scheduler.OneCycleLR, max_lr=0.3),
    ],
)
def test_a_schedule_is_plotted_as_a_run_uses_it(schedule):
    train(schedule=schedule, optimizer={"type": "adamw", "lr": 0.1})
    curve = curves(plot_schedule(schedule, steps=8, lr=0.1))["lr", "train", 0]
    assert curve["x"] == [*range(1, 9)]
    used = [record["lr"] for record in records("run", "train")]
    assert curve["y"][1::2] == pytest.approx(used, rel=1e-5)


@pytest.mark.parametrize(
    ("schedule", "keywords", "cause"),
    [
        ("warmup_cosin", {}, "Did you mean 'warmup_cosine'"),
        ({"type": "warmup_cosine", "warm": 1}, {}, "takes no such argument"),
        (oarlock.Schedule().hold(steps=20), {}, "the run has 10 steps"),
        (lr_scheduler.ReduceLROnPlateau, {}, "follows the validation loss"),
        (object(), {}, "is not a schedule"),
        ("constant", {"steps": 0}, "whole number above 0"),
        ("constant", {"lr": -1}, "number above 0"),
        ("constant", {"names": ["a", "b"]}, "one for each schedule"),
    ],
)
def test_what_cannot_be_plotted_is_refused(schedule, keywords, cause):
    with pytest.raises(oarlock.InputError, match=cause):
        plot_schedule(schedule, **{"steps": 10} | keywords)
