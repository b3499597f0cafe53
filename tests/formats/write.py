"""Writes the sample of the current format. In `tests`, run: python -m formats.write

The folder of a format that has been released is never written again.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

from support.processes import on_ranks

import oarlock
from oarlock.checkpoint.manifest import FORMAT
from oarlock.cli import main

WHOLE = {
    "model": {
        "type": "formats.model:Net",
        "rows": "${facts.rows}",
        "tokenizer": "${facts.tokenizer}",
    },
    "task": "formats.model:Task",
    "data": {
        "train": "formats.model:Pairs",
        "validation": {"type": "formats.model:Pairs", "size": 3},
    },
    "batch": {"size": 4},
    "steps": 5,
    "precision": "fp64",
    "optimizer": {"type": "adamw", "lr": 0.1},
    "ema": {"decay": 0.5},
    "guard": {"spike": 100},
    "log": {"every": 2, "origin": False},
    "evaluate": {"every": 3},
    "checkpoint": {"keep_lowest": "loss"},
    "runtime": {"device": "cpu"},
}
ADAPTED = WHOLE | {
    "lora": {"match": "first", "rank": 1},
    "companions": {"start": {}},
    "checkpoint": {"only_trainable": True},
}
RUNS = {"whole": WHOLE, "adapted": ADAPTED}
STOPS_AT = 3


def train(name, out, *overrides, stop=STOPS_AT):
    for step in oarlock.train(None, *overrides, out=out, **RUNS[name]):
        step.log(note="text")
        if step.number == stop:
            break


def write_run(name, out):
    if name == "whole":
        on_ranks(2, train, name, out, "mesh.shard=2")
    else:
        train(name, out)


def stored_types():
    """The names that recipes and their facts leave in a run folder."""
    files = Path(oarlock.__file__).parent.glob("recipes/*/*.yaml")
    found = {n for file in files for n in re.findall(r"oarlock[\w.]*:\w+", file.read_text())}
    tokenizers = ("Bytes", "Characters", "Pretrained", "Subwords")
    facts = {"oarlock.graph:Graph", "oarlock.recipes.stargraph:Notation"}
    return sorted(found | facts | {f"oarlock.text.tokenizers:{name}" for name in tokenizers})


def write(folder):
    with tempfile.TemporaryDirectory() as scratch:
        for name in RUNS:
            write_run(name, run := Path(scratch, name))
            oarlock.export(run, run / "export", plain=True)
            assert main(["predict", str(run), "--to", str(run / "predictions.jsonl")]) == 0
            # These have paths of this machine.
            (run / "train.log").unlink()
            (run / "checkpoints/.owner.json").write_text(json.dumps({"folder": f"/runs/{name}"}))
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns(".lock"))
    (folder / "types.txt").write_text("".join(f"{name}\n" for name in stored_types()))


if __name__ == "__main__":
    write(Path(__file__).with_name(str(FORMAT)))
