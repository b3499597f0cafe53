"""Files, overrides and `type` blocks."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.files import RUN, write
from support.processes import records

from oarlock import InputError
from oarlock.cli import main
from oarlock.engine.building.settings_checks import check_settings
from oarlock.settings import load_settings, to_data

OWN_CODE = """\
from pathlib import Path
import oarlock, torch
from neighbour import WIDTH

@oarlock.register("registered_in_a_file")
def net(table: Path | None = None, note: str = "", inner=None):
    return torch.nn.Linear(WIDTH, 1)
"""


def test_scientific_notation_is_a_float_everywhere():
    file = write("run.yaml", RUN + "clip: 1e-4\noptimizer: {type: adamw, eps: 1E-4}\n")
    settings = load_settings(file, ["optimizer.lr=1e-4", "optimizer.betas=[1e-4,.5]"])
    assert settings.clip == 1e-4
    assert settings.optimizer.arguments == {"eps": 1e-4, "lr": 1e-4, "betas": [1e-4, 0.5]}


def test_overrides_win_whatever_their_value():
    file = write("run.yaml", RUN + "clip: 1\nseed: 7\ncompile: true\n")
    overrides = [
        "clip=null",
        "seed=3",
        "seed=0",
        "compile=false",
        "vars.a=x=y",
        "vars.b=007",
        "vars.c=",
    ]
    settings = load_settings(file, overrides)
    assert (settings.clip, settings.seed, settings.compile) == (None, 0, False)
    assert settings.vars == {"a": "x=y", "b": "007", "c": ""}


def test_extends_merges_in_order_and_interpolates_last():
    write("base/a.yaml", RUN + "seed: 1\nclip: 1\nvars: {width: 8}\n")
    write("base/b.json", json.dumps({"seed": 2, "clip": 2, "model": {"width": "${vars.width}"}}))
    file = write("run.yaml", "extends: [base/a.yaml, base/b.json]\nclip: 3\nepochs: 2\n")
    settings = load_settings(file, ["vars.width=32"])
    assert (settings.seed, settings.clip, settings.steps, settings.epochs) == (2, 3, None, 2)
    assert settings.model.arguments == {"dropout": 0.1, "width": 32}
    assert load_settings(file, ["steps=5"]).epochs is None


def test_paths_are_relative_to_where_they_were_written(tmp_path):
    write("project/own_code.py", OWN_CODE)
    write("project/neighbour.py", "WIDTH = 3")
    write("project/base.yaml", RUN)
    model = "model: {type: registered_in_a_file, table: t.csv, note: t.csv}"
    write("project/run.yaml", f"extends: base.yaml\nimports: own_code.py\n{model}\n")
    for overrides, folder in [([], tmp_path / "project"), (["model.table=t.csv"], tmp_path)]:
        settings = load_settings("project/run.yaml", overrides)
        check_settings(settings, 1)
        assert settings.model.arguments == {"table": folder / "t.csv", "note": "t.csv"}
        assert settings.model.build().in_features == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    Path("windows.yaml").write_bytes((RUN + "# café\n").replace("\n", "\r\n").encode(encoding))
    assert to_data(load_settings("windows.yaml")) == to_data(load_settings(write("run.yaml")))


def test_the_saved_settings_repeat_the_run(tmp_path, monkeypatch):
    overrides = [
        "optimizer.lr=1e-2",
        "schedule.type=warmup_cosine",
        r"vars.text=\${kept}",
        "vars.n='1e3'",
    ]
    assert main(["train", str(write("run.yaml")), *overrides]) == 0
    monkeypatch.chdir(tmp_path / "runs")
    assert main(["train", "run/config.yaml", "--out", "again"]) == 0
    assert records("again", "validation") == records("run", "validation")
    assert load_settings("again/config.yaml").vars == {"text": "${kept}", "n": "1e3"}
    assert yaml.safe_load(Path("run/config.yaml").read_text())["checkpoint"]["keep"] == 3


@pytest.mark.parametrize(
    ("addition", "arguments", "expected"),
    [
        ("", "stpes=3", ["stpes", "3", "Did you mean 'steps'"]),
        ("", "batch.mirco=3", ["batch.mirco", "Did you mean 'batch.micro'"]),
        ("", "lr=0.1", ["Did you mean 'optimizer.lr'"]),
        ("", "precision=bf61", ["precision", "bf61", "Did you mean 'bf16'"]),
        ("", "steps=-1", ["steps", "-1"]),
        ("", "steps=true", ["steps", "should be a number"]),
        ("", "steps", ["'steps' is not an override"]),
        ("", "model.widht=8", ["model.widht", "8", "Did you mean 'width'"]),
        ("", "model.width=wide", ["model.width", "wide"]),
        ("", "model.type=missing.py:Net", ["model.type", "no file", "missing.py"]),
        ("", "model.type=torch.nn:Linaer", ["Did you mean 'Linear'"]),
        ("", "model.type=torch.nn:Linear", ["model.in_features is missing"]),
        ("", "optimizer.type=adamv", ["optimizer.type", "adamv", "Did you mean 'adam"]),
        ("", "optimizer.learning_rate=1", ["optimizer.learning_rate"]),
        ("", "seed=${step}", ["seed", "Did you mean 'steps'"]),
        ("", "loss_scale.initial=4", ["no effect unless precision is fp16"]),
        ("", "mesh.shard=2 --nproc 3", ["mesh.shard=2", "has 3"]),
        ("", "batch.size=2 --nproc 3", ["batch.size", "Use 3"]),
        ("", "runtime.device=tpu", ["runtime.device", "tpu"]),
        ("steps: 9\n", "", ["line 10", "'steps' is repeated"]),
        ("epochs: 9\n", "", ["steps and epochs"]),
        ("extends: run.yaml\n", "", ["in a loop"]),
        ("clip: [1\n", "", ["run.yaml, line"]),
        ("clip: !!python/object/apply:os.getcwd []\n", "", ["run.yaml, line 10"]),
    ],
)
def test_a_mistake_is_named_before_anything_starts(addition, arguments, expected, capsys):
    assert main(["train", str(write("run.yaml", RUN + addition)), *arguments.split()]) == 2
    message = capsys.readouterr().err
    assert [part for part in expected if part not in message] == [], message
    assert "Traceback" not in message
    assert not Path("runs").exists()


def test_an_unknown_target_or_command_gets_a_suggestion(capsys):
    assert main(["train", "mnsit"]) == main(["trian", "mnist"]) == 2
    message = capsys.readouterr().err
    assert "Did you mean 'mnist'" in message
    assert "Did you mean 'train'" in message


def test_the_environments_secrets_are_written_nowhere(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "a-secret-value")
    assert main(["train", str(write("run.yaml"))]) == 0
    files = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert len(files) >= 3
    assert b"a-secret-value" not in b"".join(files) + str(capsys.readouterr()).encode()


def test_a_misspelt_key_waits_for_no_pytorch():
    program = "import sys, oarlock.cli as cli\n"
    program += "print(cli.main(['train', 'lm', 'x=1']), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 False\n"


def typed(prompt: str = "", names: list[str] | None = None, rate=0.1, is_on=True, word="a"):
    pass


def arguments_from(target, *overrides):
    settings = load_settings(target, overrides, {"task.type": typed})
    settings.task.check()
    return settings.task.arguments


@pytest.mark.parametrize(
    "text", ["1.10", "1e3", "1_000", "+5", "0x1F", "no", "True", "{name}", "[1, 2]", "[INST] Hi"]
)
def test_text_stays_as_it_was_typed(text):
    assert arguments_from(write("run.yaml"), f"task.prompt={text}") == {"prompt": text}


def test_so_does_text_in_files_lists_references_and_paths():
    more = "extends: run.yaml\nvars: {v: 2.50}\ntask: {prompt: '${vars.v}', names: [1.10, no, 7]}"
    write("run.yaml")
    expected = {"prompt": "2.50", "names": ["1.10", "no", "7"]}
    assert arguments_from(write("more.yaml", more)) == expected
    assert arguments_from("more.yaml", "task.prompt=7")["prompt"] == "7"
    as_json = write("more.json", '{"extends": "run.yaml", "task": {"prompt": 1.10}}')
    assert arguments_from(as_json) == {"prompt": "1.10"}
    settings = load_settings("run.yaml", ["data.path=2024_01", "init_from=1.10", "freeze=[0.10]"])
    assert [Path(path).name for path in (settings.data.path, settings.init_from.path)] == [
        "2024_01",
        "1.10",
    ]
    assert settings.freeze == ["0.10"]


def test_a_number_in_quotes_is_a_number_where_one_is_wanted():
    optimizer = {"lr": "0.001", "betas": ["0.9", "0.95"]}
    settings = load_settings(write("run.yaml"), (), {"optimizer": optimizer})
    settings.optimizer.check(1)
    assert settings.optimizer.arguments == {"lr": 0.001, "betas": [0.9, 0.95]}
    found = arguments_from("run.yaml", "task.rate='1e-2'", "task.is_on='false'", "task.word='7'")
    assert found == {"rate": 0.01, "is_on": False, "word": "7"}


def test_toml_is_read_and_its_faults_are_named():
    write("run.yaml")
    settings = load_settings(write("run.toml", 'extends = "run.yaml"\n[batch]\nsize = 6\n'))
    assert (settings.batch.size, settings.steps) == (6, 4)
    with pytest.raises(InputError, match=r"run.toml is not valid TOML: .*line 1"):
        load_settings(write("run.toml", "steps: 4"))
