"""A run deletes and replaces only what it wrote."""

import shutil
from pathlib import Path

import pytest
from support import tiny
from support.files import write

import oarlock
from oarlock.tracking.run_folder import RunFolder

MINE = [
    *("notes.txt", "outputs/results-20240131.txt", "outputs/sample-00000009.txt", "facts/mine.md"),
    *("origin/0001/notes.md", "trackers/analysis.xlsx", "trackers/tensorboard/mine", "repeat.yaml"),
    *("profiles/mine.json.gz", "checkpoints/best.pt", "checkpoints/step-00000002/eval.json"),
    *("checkpoints/step-00000007/manifest.json", ".scratch/mine"),
]


class Diary:
    def start(self, run):
        self.file = run.folder / "diary/steps.txt"
        self.file.parent.mkdir(exist_ok=True)

    def log(self, step, values):
        with self.file.open("a") as file:
            file.write(f"{step}\n")


def busy_run(**settings):
    trackers = [{"type": "csv"}, {"type": Diary}]
    for step in tiny.run(log={"trackers": trackers}, profile={"steps": [1]}, **settings):
        step.log(sample="text")


def saved_steps(folder):
    return sorted(int(p.parent.name[5:]) for p in Path(folder).glob("checkpoints/*/rank-00000.bin"))


def files(folder="run"):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}


def put_mine(names=MINE):
    for name in names:
        write(f"run/{name}", "mine")


def are_whole(names=MINE):
    return {Path("run", name).read_text() for name in names} == {"mine"}


def test_overwrite_takes_all_that_the_run_wrote_and_nothing_else():
    tiny.run("log.origin=false", steps=1, out="fresh").finish()
    busy_run()
    assert {"trackers/diary/steps.txt", "outputs/sample-00000002.txt"} <= files()
    put_mine()
    assert [step for _, step, _ in RunFolder("run").logged_outputs()] == [1, 2]
    tiny.run("log.origin=false", steps=1, overwrite=True).finish()
    assert are_whole() and files() - set(MINE) == files("fresh")


def test_a_restart_pruning_and_a_new_save_leave_them_too():
    with pytest.raises(ZeroDivisionError):
        for _ in tiny.run():
            _ = 1 / 0
    put_mine()
    tiny.run().finish()
    assert saved_steps("run") == [2]
    tiny.run("checkpoint.every=2", "checkpoint.keep=1", steps=6).finish()
    assert are_whole() and saved_steps("run") == [6]
    assert files("run/checkpoints/step-00000002") == {"eval.json"}


def test_a_run_without_a_record_is_known_by_its_log_and_its_notes():
    busy_run()
    Path("run/.written").unlink()
    shutil.rmtree("run/trackers/diary")
    put_mine()
    tiny.run("log.origin=false", steps=1, overwrite=True).finish()
    assert are_whole()
    assert not [name for name in files() - set(MINE) if "/" in name and "checkpoints" not in name]


def test_a_fact_is_not_written_over_a_file_of_the_users():
    tiny.run().finish()
    write("run/facts/facts.json", "mine")
    data = tiny.points()
    data.facts = {"inputs": 2}
    model = {"type": "torch.nn:Linear", "in_features": "${facts.inputs}", "out_features": 1}
    with pytest.raises(oarlock.InputError, match=r"facts\.json is not the run's"):
        tiny.run(data=data, model=model, overwrite=True).finish()
    assert are_whole(["facts/facts.json"])


def test_two_texts_never_share_a_file_and_a_repeated_step_replaces_its_own():
    def log_all(step):
        for number, name in enumerate(["a/b", "a b", "A_B", "a/b", "é" * 300]):
            step.log(**{name: f"{step.number}.{number}"})

    tiny.run(steps=1).finish()
    put_mine(["outputs/a_b-00000002.txt"])
    with pytest.raises(ZeroDivisionError):
        for step in tiny.run():
            log_all(step)
            _ = 1 / 0
    for step in tiny.run():
        log_all(step)
    texts = {file.name.casefold(): file.read_text() for file in Path("run/outputs").iterdir()}
    assert sorted(texts.values()) == [*(f"2.{number}" for number in range(5)), "mine"]
