"""Run folders, weights and places to write that are damaged, foreign, moved or read-only."""

import ctypes
import json
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from formats import write as sample
from safetensors.torch import save_file
from support.files import write
from support.processes import FORKSERVER, records
from support.runs import contents, saved_steps

import oarlock
from oarlock.checkpoint.weights.sources import SafetensorsWeights
from oarlock.cli import main
from oarlock.settings.reading.formats import dump_yaml

TRAIN = "train run.yaml --out run"
NEWEST = "run/checkpoints/step-00000003"
START = "train run.yaml --out new init_from=given"
INDEX = "given/model.safetensors.index.json"
needs_a_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="There is none.")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    sample.train("whole", run, "checkpoint.every=2")
    return run


@pytest.fixture(autouse=True)
def _a_run_that_stopped_at_step_three(stopped):
    shutil.copytree(stopped, "run")
    write("run.yaml", dump_yaml(sample.WHOLE))


@pytest.fixture
def said(capfd, caplog):
    def run(words, status=0):
        capfd.readouterr()
        found = main(words.split() if isinstance(words, str) else words)
        text = "".join(capfd.readouterr()) + caplog.text
        assert found == status and "Traceback" not in text, text
        return text

    return run


def edit(path, change, encoding="utf-8"):
    Path(path).write_text(change(Path(path).read_text()), encoding)


def remove(*paths):
    for path in map(Path, paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def newer():
    edit("run/progress.json", lambda text: text.replace('"format": 1', '"format": 99'))


def weights(path, *names):
    write(path, "")
    save_file({name: torch.tensor(float(len(path))) for name in names}, path)


REFUSED = [
    *((newer, words, "Upgrade Oarlock") for words in (f"{TRAIN} --overwrite", "eval run")),
    (newer, "report run", "progress.json has format 99"),
    (lambda: remove("run/config.yaml"), "eval run", "config.yaml is missing"),
    (lambda: write("run/config.yaml", "mine: 1"), TRAIN, "Move it out of the run folder"),
    (lambda: write("run/config.yaml", "mine: 1"), "eval run", "run/config.yaml: "),
    (lambda: remove("run/checkpoints", "run/progress.json"), TRAIN, "records, but no checkpoint"),
    (lambda: (remove("run/train.log"), write("run/train.log/a")), TRAIN, "train.log is a folder"),
    (lambda: write(f"{NEWEST}/manifest.json", "[" * 10**5), "eval run", "not a manifest"),
    (lambda: os.truncate(f"{NEWEST}/rank-00000.bin", 9), "export run --to new", "has 9 bytes"),
    (dict, "eval run mesh.shard=100000", "one host starts at most"),
    (dict, "eval run/config.yaml", "is a file"),
    (dict, "train run.yaml --out run.yaml/new", "A file is where a folder should be"),
    (dict, "train run.yaml --out new checkpoint.path=run.yaml", "A file is where a folder"),
    (dict, "train run.yaml --out new checkpoint.path=run/checkpoints --overwrite", "run in"),
    (lambda: Path("new").symlink_to("gone/a"), "train run.yaml --out new", "A broken link is"),
    (dict, "train run.yaml --out new checkpoint.path=new/facts", "is for other files"),
    (dict, f"train run.yaml --out {NEWEST}", "is a checkpoint"),
    (dict, f"export run --to {NEWEST}/export", "is a checkpoint"),
    (dict, "export run --to run.yaml/new", "A file is where a folder should be"),
    (dict, "predict run --to run.yaml/new.jsonl", "A file is where a folder should be"),
    (lambda: write(INDEX, "{}"), "export run --to given", "not from an Oarlock export"),
    (lambda: write("a.jsonl.parts/mine"), "predict run --to a.jsonl", "mine is in the way"),
    (lambda: write(INDEX, "[" * 10**5), START, "not an index"),
    (lambda: write(INDEX, '{"weight_map": {"a": "b"}}'), START, "given/b"),
    (
        lambda: (write(INDEX, '{"weight_map": {"a": "b"}}'), weights("given/b", "c")),
        *(START, "lists a in b, which does not have it"),
    ),
    (lambda: [weights(f"given/{n}.safetensors", n) for n in "ab"], START, "Name one of them"),
    (lambda: (write("given/a"), torch.save({}, "given/pytorch_model.bin")), START, "is a pickle"),
    (
        lambda: weights("given/adapter_model.safetensors", "base_model.model.first.lora_A.weight"),
        *(START, "is an adapter"),
    ),
]


@pytest.mark.parametrize(("prepare", "words", "cause"), REFUSED)
def test_what_cannot_be_used_is_named_and_nothing_changes(prepare, words, cause, said):
    prepare()
    before = contents(".")
    assert cause in said(words, status=2)
    assert contents(".") == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda: remove("run/config.yaml"),
        lambda: edit("run/config.yaml", lambda text: f"# Mine.\n{text}", "utf-16"),
        lambda: write("run/progress.json", '{"format": 1, "location": 3, "saved": "a"}'),
        lambda: write("run/progress.json", "[" * 10**5),
        lambda: edit("run/metrics.jsonl", str.strip, "utf-8-sig"),
        lambda: write("run/checkpoints/.owner.json", "[]"),
        lambda: os.truncate(f"{NEWEST}/rank-00000.bin", 9),  # The rows' ids are read first.
    ],
)
def test_a_run_goes_on_with_all_its_records(damage, said):
    damage()
    said(TRAIN)
    lines = Path("run/metrics.jsonl").read_text("utf-8-sig").splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 3, 4, 5, 5]


@pytest.mark.parametrize(
    "change",
    [lambda text: text.replace(", ", ",\n"), lambda text: f"[{text.replace(chr(10), ',')}]"],
)
def test_records_that_another_program_rewrote_are_kept(change, said):
    edit("run/metrics.jsonl", change)
    before = Path("run/metrics.jsonl").read_bytes()
    said(TRAIN)
    assert Path("run/metrics.jsonl.before-1").read_bytes() == before
    assert [record["step"] for record in records("run")] == [4, 5, 5]


def test_settings_that_were_cut_short_are_not_used_in_silence(said):
    edit("run/config.yaml", lambda text: text.replace("\n", "\r\n"), "utf-8-sig")
    assert "not as the run wrote it" not in said("eval run")
    edit("run/config.yaml", lambda text: text.partition("precision")[0])
    assert "not as the run wrote it" in said("eval run")


def test_only_checkpoints_go_to_a_url():
    for act in (
        lambda to: oarlock.train("run.yaml", out=to).finish(),
        lambda to: oarlock.export("run", to),
        lambda to: oarlock.plot_runs("run").save(to),
    ):
        with pytest.raises(oarlock.InputError, match="s3://bucket/new is a URL"):
            act("s3://bucket/new")


def test_a_checkpoint_can_be_named_by_itself(said):
    expected = said("eval run --step 2")
    Path("link").symlink_to("run/checkpoints/step-00000002")
    assert said("eval link") == said("eval run/checkpoints/step-00000002") == expected
    shutil.copytree("link", "given")
    assert oarlock.export("given", "export") == 2
    assert "Weights from" in said(START)


def test_an_index_decides_between_files_and_other_files_do_not_matter(said):
    weights("given/first", "a", "b"), weights("given/second", "a", "b")
    write(INDEX, '{"weight_map": {"a": "first", "b": "second"}}')
    found = SafetensorsWeights(Path("given"))
    assert (found.read("a"), found.read("b")) == (len("given/first"), len("given/second"))
    remove("given")
    oarlock.export("run", "given", plain=True)
    Path("given/model.safetensors").rename("given/mine.safetensors")
    write("given/._mine.safetensors"), write("given/manifest.json", "{}")
    said(START)


def test_odd_names_links_and_moves(said):
    odd = "a [é]*? #%20 $x"
    Path(odd).mkdir(), Path("link").symlink_to(odd)
    train = ["train", "run.yaml", "steps=1", f"checkpoint.path='{odd}/run/saved'", "--out"]
    said([*train, f"{odd}/run"])
    assert "Resuming" in said([*train, "link/run", "steps=2"])
    said([*train, f"{odd}/run", "--overwrite"])
    Path(odd, "run").rename(moved := f"{odd}/{odd}")
    said(["export", moved, "--to", f"{odd}/export"])
    said(["predict", moved, "--to", f"{odd}/{odd}.parquet"])
    for source in (moved, f"{odd}/export"):
        said(["train", "run.yaml", "steps=1", f"init_from='{source}'", "--overwrite"])


def test_two_runs_never_save_to_one_place(said):
    words = "train run.yaml checkpoint.path=shared --out"
    with pytest.raises(ZeroDivisionError):
        for _ in oarlock.train("run.yaml", "checkpoint.path=shared", out="first"):
            1 / 0  # noqa: B018
    assert "the run in" in said(f"{words} second", status=2)  # Though it has saved nothing yet.
    said(f"{words} first")
    shutil.copytree("first", "copy")
    for more in ("steps=6", "--overwrite"):
        assert "the run in" in said(f"{words} copy {more}", status=2)
    remove("first")
    assert "Resuming from step 5" in said(f"{words} copy steps=6")


def test_the_weights_that_a_run_still_needs_are_not_exported_over(said):
    oarlock.export("run", "given")
    said(f"{START} freeze=first checkpoint.only_trainable=true")
    assert "which it still needs" in said("export new --to given", status=2)
    Path("link").symlink_to("run")
    assert "the only copy" in said(f"{TRAIN} init_from=link --overwrite", status=2)


@needs_a_full_device
@pytest.mark.parametrize(
    ("file", "status"), [(".config.yaml.partial", 2), ("events.jsonl", 1), ("train.log", 2)]
)
def test_a_full_disk_is_named(file, status, said):
    Path("run", file).unlink(missing_ok=True)
    Path("run", file).symlink_to("/dev/full")
    assert "No space left on device" in said(TRAIN, status)
    Path("run", file).unlink(missing_ok=True)
    assert saved_steps() == [2, 3] and "Resuming from step 3" in said(TRAIN)


@needs_a_full_device
def test_a_run_outlives_the_disk_that_its_output_goes_to(monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(TRAIN.split()) == 0


def _without_privileges(commands):
    if os.geteuid() == 0:  # Root may write anywhere, for as long as it has its capabilities.
        header = (ctypes.c_uint32 * 2)(0x20080522, 0)
        none = (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0
    return {words: main(words.split()) for words in commands}


@pytest.mark.skipif(sys.platform != "linux", reason="It gives up Linux's capabilities.")
def test_a_read_only_run_is_read_and_an_unreadable_one_is_named():
    shutil.copytree("run", "closed")
    Path("closed").chmod(0)
    for path in (Path("run"), *Path("run").rglob("*")):
        path.chmod(0o555)
    works = ["eval run", "export run --to given", "predict run --to a.jsonl", "report run"]
    works += ["generate run --prompt a", "train run.yaml init_from=run"]
    fails = [TRAIN, "export run --to run/new", "predict run --to run/a.jsonl", "eval closed"]
    fails += ["train run.yaml --out closed/new", "report closed", "report run --to run"]
    fails += [
        f"train run.yaml --out new {s}" for s in ("init_from=closed", "checkpoint.path=run/a")
    ]
    with ProcessPoolExecutor(1, FORKSERVER) as pool:
        statuses = pool.submit(_without_privileges, works + fails).result()
    assert statuses == dict.fromkeys(works, 0) | dict.fromkeys(fails, 2)
