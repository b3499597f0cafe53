"""Settings that are empty, cut off, of the wrong kind, huge or endless get a short message."""

import json
import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from support.files import RUN, write
from support.processes import command

import oarlock
from oarlock.cli import main
from oarlock.settings import load_settings, patterns, to_data, to_yaml

TOO_MUCH = "every alias and reference written out"
TOO_DEEP = "nested 32 deep at most"
EXTENDS = "extends = base.yaml\n"


def doubling(line, levels=range(25)):
    return "".join(line.replace("NEW", f"a{n + 1}").replace("OLD", f"a{n}") for n in levels)


def refusal(capsys, *words):
    write("base.yaml")
    assert main(["train", *words]) == 2
    message = capsys.readouterr().err
    assert len(message) < 4000 and "Traceback" not in message
    assert not Path("runs").exists()
    return message


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "a.conf"])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda file: file.write_text("\n"), "is empty"),
        (lambda file: file.write_text('{"seed": [1,'), "line 1"),
        (lambda file: file.write_text("[1]"), "should map keys to values"),
        (lambda file: file.write_bytes(bytes(range(256))), "not text"),
        (lambda file: file.write_text('{"a":' * 2000 + "1" + "}" * 2000), "nested"),
        (lambda file: file.symlink_to("/dev/zero"), "the limit is 4 MiB"),
        (lambda file: file.symlink_to(file), "symbolic links"),
        (Path.mkdir, "is a folder"),
        (os.mkfifo, "It is a pipe"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_settings_file(name, make, expected, capsys):
    make(Path(name))
    message = refusal(capsys, name)
    assert name in message and expected in message


FILES = {
    "aliases.yaml": ("a0: &a0 [1]\n" + doubling("NEW: &NEW [*OLD, *OLD]\n"), TOO_MUCH),
    "text aliases.yaml": (f"a: &a {'x' * 80_000}\nb: [{'*a,' * 100}]", TOO_MUCH),
    "own alias.yaml": ("a: &a [*a]", TOO_DEEP),
    "texts.yaml": (doubling("NEW: ${OLD}${OLD}\n", range(25, -1, -1)) + "a0: x", TOO_MUCH),
    "lists.yaml": ("v:\n a0: [1]\n" + doubling(" NEW: ['${..OLD}', '${v[OLD]}']\n"), TOO_MUCH),
    "each other.yaml": ("a: ['${b}']\nb: ['${a}']", "lead back to themselves"),
    "nested references.yaml": ("a: " + "${" * 500 + "}" * 500, "more than 100 references"),
    "tag.yaml": ("compile: !!bool maybe", "line 1: not a valid bool"),
    "set.yaml": ("vars: {a: !!set {b}}", "no tag 'set'"),
    "escape.yaml": (r'a: "\UFFFFFFFF"', "escape.yaml: "),
    "documents.yaml": ("a: 1\n---\nb: 2", "expected a single document"),
    "pasted.yaml": ("model:\n  type:\xa0a\n  width: 1", "no-break space"),
    "comma.json": ('{"seed": 1,}', "no comma before a closing bracket"),
    "digits.yaml": (RUN + "seed: 0x" + "f" * 5000, "seed: '0xfff"),
    "digits.json": ('{"seed": ' + "9" * 5000 + "}", "a number that is too large"),
    "dots.json": (json.dumps({"a" + ".a" * 2000: 1}), TOO_DEEP),
    "data.json": (json.dumps({f"word{n}": n for n in range(2000)}), "And 1,990 more"),
    "large.conf": ("a = 1\n" * 30_000, "too many for HOCON"),
    "wide.conf": (EXTENDS + f"vars.a = {'x' * 80_000}\nvars.b = " + "${vars.a}" * 100, TOO_MUCH),
    "deep.conf": (EXTENDS + "a0 = 1\n" + doubling("NEW = [[${OLD}]]\n"), TOO_DEEP),
    "quotes.conf": ('a = "' + '\\"' * 30_000, "quotes.conf, line 1"),
    "include.conf": (f'include "{"a" * 300}"', "too long"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_odd_or_stands_for_too_much(name, capsys):
    text, expected = FILES[name]
    assert expected in refusal(capsys, str(write(name, text)))


def test_files_that_each_extend_the_next_twice(capsys):
    for number in range(30):
        write(f"{number}.yaml", f"extends: [{number + 1}.yaml, {number + 1}.yaml]")
    write("30.yaml", "seed: 1")
    assert "100 files at most" in refusal(capsys, "0.yaml")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "is not a DeepSpeed configuration"),
        ('{"fp16": {', "ds.json, line 1"),
        ("{train_batch_size: 1e999}", "a number that is too large"),
        ('{"gradient_clipping": NaN}', "a finite number"),
        (json.dumps({f"word{n}": n for n in range(2000)}), "ds_config.word0 is not a key"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_ds_config(text, expected, capsys):
    assert expected in refusal(capsys, "base.yaml", f"ds_config={write('ds.json', text)}")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.path=", "data.path is empty"),
        ("checkpoint.path=", "checkpoint.path is empty"),
        ("init_from=", "init_from.path is empty"),
        (r'data.path="a\0"', "has a NUL"),
        ("data.path=[[a]]", "is not allowed: it should be a path, or a list"),
        ("init_from={path: a, step: x}", "init_from.step: 'x' is not allowed: it should be a step"),
        ("extends=lm", "Write it in a settings file"),
        ("vars" + ".a" * 2000 + "=1", TOO_DEEP),
        ("optimizer.lr=.inf", "its lr should be a finite number"),
        *(
            (f"{key}={'9' * 20}", f"{key}: {'9' * 20} is not allowed")
            for key in ("steps", "epochs", "batch.size", "timeout.step", "log.source_megabytes")
        ),
        *(
            (f"{key}=100000", f"{key}: 100000 is not allowed")
            for key in ("data.workers", "data.prefetch", "runtime.threads")
        ),
        ("data.train={type: 'oarlock.text:Corpus', path: ''}", "data.train.path is empty"),
        ("model=script.py", "script.py:Name"),
        ("model=script.py:Net", "script.py exits as it is imported"),
        ("imports=script.py", "script.py exits as it is imported"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_override(override, expected, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write("script.py", "raise SystemExit(0)")
    assert expected in refusal(capsys, "base.yaml", override)


def test_a_constructors_refusal_names_the_users_line(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write("pooled.py", "import oarlock\ndef net(): return oarlock.nn.Table(9, 2, pooling='odd')")
    assert "pooled.py, line 2)" in refusal(capsys, "base.yaml", "model=pooled.py:net")


def test_repeated_wildcards_mean_what_one_does():
    path = ".".join(["a" * 30] * 30)
    assert not patterns.matches("**." * 30 + "*" * 30 + "b", path)
    assert patterns.matches("**." * 30 + "*" * 30 + "a", path)


def test_the_limits_spare_what_is_ordinary():
    """Many references, a pipe with a writer, and large values from Python."""
    reading, writing = os.pipe()
    references = "".join(f"  a{n}: ${{batch}}\n" for n in range(300))
    os.write(writing, f"{RUN}vars:\n{references}".encode())
    os.close(writing)
    settings = load_settings(f"/dev/fd/{reading}", ["vars.b=${vars.a0.size}"])
    os.close(reading)
    assert (settings.vars["a299"], settings.vars["b"]) == ({"size": 12}, 12)
    words = "word " * 900_000
    settings = load_settings(write("run.yaml"), ["seed=${steps}"], {"vars": {"words": words}})
    assert (settings.seed, settings.vars["words"]) == (4, words)


def test_a_pipes_writer_may_come_late():
    os.mkfifo("run.yaml")
    threading.Timer(0.2, Path("run.yaml").write_text, [RUN]).start()
    assert load_settings("run.yaml").steps == 4


def test_long_lists_of_data_files_load_and_load_again():
    paths = [f"/{'folder/' * 30}train-{number:05}.parquet" for number in range(5000)]
    given = load_settings(write("base.yaml"), keywords={"vars": {"paths": paths}})
    assert load_settings(write("config.yaml", to_yaml(given))).vars["paths"] == paths
    listed = f"{EXTENDS}vars.paths = {json.dumps(paths[:700])}\n"
    listed += "".join(f'vars.paths += "{path}"\n' for path in paths[700:715])
    assert load_settings(write("run.conf", listed)).vars["paths"] == paths[:715]


@pytest.mark.parametrize(
    "huge",
    [list(range(100_001)), ["é" * 2**20] * 3, "a" * (2**22 + 1)],
    ids=["many", "wide", "text"],
)
def test_what_python_gave_and_no_file_can_hold_is_written_as_an_object(huge):
    keywords = {"data.train.ids": huge, "data.train.names": ["a", "b"]}
    text = to_yaml(load_settings(write("base.yaml"), keywords=keywords))
    arguments = load_settings(write("config.yaml", text)).data.train.arguments
    assert arguments == {"ids": f"<builtins:{type(huge).__name__}>", "names": ["a", "b"]}


def numbered(ids):
    return [(torch.full((2,), float(number)),) for number in ids[:4]]


def mean(output, batch):
    return output.mean()


def test_a_run_that_was_given_a_huge_list_is_evaluated_with_another(capsys):
    data = {"train": {"type": numbered, "ids": list(range(100_001))}}
    data["validation"] = {"type": numbered, "ids": [1, 2, 3]}
    model = {"type": "torch.nn:Linear", "in_features": 2, "out_features": 1}
    settings = {"model": model, "task": mean, "data": data, "batch": {"size": 2}, "steps": 1}
    oarlock.train(None, out="run", **settings).finish()
    assert main(["eval", "run"]) == 2
    assert "as in data.train.ids=VALUE" in capsys.readouterr().err
    assert json.loads(command("eval", "run", "data.train.ids=[1]", "--json").stdout)["samples"] == 3


def test_oarlocks_own_classes_are_written_under_their_public_names():
    settings = load_settings(write("run.yaml"), keywords={"task": oarlock.OwnLoss})
    assert to_data(settings)["task"] == {"type": "oarlock:OwnLoss"}
