"""HOCON settings files, and the other spellings on the command line."""

import http.server
import json
import threading
from pathlib import Path

import pytest
import yaml
from pyhocon import ConfigFactory
from support.files import MODELS, RUN, write
from support.processes import command, records

from oarlock.cli import main
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError
from oarlock.settings import load_settings, to_yaml


def load(text, *overrides):
    write("base.yaml", RUN)
    return load_settings(write("run.conf", f"extends = base.yaml\n{text}"), overrides)


@pytest.mark.parametrize(
    "text",
    [
        'a = 1e-4, b: True, c = null // why\n d = net.py:Net  # and why\n e = """x\n"y" z"""',
        "a { b = 1, c = 2 }\n a { c = 3 }\n a.d.e = [1, [2], {f = 3},\n]",
        'n = 3\n a = run ${vars.n} of "the lot"\n b = ${vars.n}\n c = ${vars.n}x${vars.n}',
        "a { x = 1, y = 2 }\n b = ${vars.a} { y = 3 }\n c = ${vars.b.y}",
        "a = [1]\n b = ${vars.a} [2] [3]\n c = [${vars.a}, {d = ${vars.a}}]",
        "a = ${vars.b}\n b = ${vars.c}\n c = last",
        "a = 1\n a = ${?NOT_SET_ANYWHERE}\n b = ${?NOT_SET_ANYWHERE}\n c = x${?NOT_SET_ANYWHERE}",
    ],
)
def test_a_file_means_what_it_does_to_pyhocon(text):
    text = f"vars {{\n{text}\n}}"
    assert load(text).vars == json.loads(json.dumps(ConfigFactory.parse_string(text)["vars"]))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("vars.a = 5m", "5m"),
        ('vars.a\xa0=\xa0"x\xa0\ty"', "x\xa0\ty"),
        ("vars { a { b = 1 }, a = 5, a { c = 2 } }", {"c": 2}),
        ('vars.a = "caf\\u00e9 \\/"', "café /"),
        ('vars.a = "C:\\data"', "C:\\data"),
        ('vars.a = "${steps} stays"', "${steps} stays"),
        ("vars.a = true story", "true story"),
        ("vars.a = [1]\nvars { a += 2\n a += [3] }", [1, 2, 3]),
        ("vars.a = x\nvars.a = ${vars.a}/y", "x/y"),
        ("vars.a { b = 1 }\nvars.a = ${vars.a} { c = ${vars.a.b} }", {"b": 1, "c": 1}),
        ('vars.a { "b.c" = 1 }', {"b.c": 1}),
        ("vars.a = ${batch.size}", 12),
        ("STEPS = 9\nvars.a = ${Steps}", 9),
    ],
)
def test_values(text, value):
    settings = load(text)
    assert settings.vars["a"] == value
    assert load_settings(write("again.yaml", to_yaml(settings))).vars["a"] == value


def test_substitutions_see_overrides_and_later_files():
    text = """
        width = 8
        adam { type_ = adam, lr = 0.1, betas = [0.5, 0.6] }
        optimizer = ${adam} { eps = 0.25 }
        model.width = ${width}
        vars { name = w${width}-${optimizer.lr}, beta = ${optimizer.betas} }
    """
    settings = load(text, "width=32", "optimizer.lr=0.5", "adam.betas.1=0.7")
    assert settings.model.arguments["width"] == 32
    assert settings.vars == {"name": "w32-0.5", "beta": [0.5, 0.7]}
    assert settings.optimizer.type == "adam"
    assert settings.optimizer.arguments == {"lr": 0.5, "betas": [0.5, 0.7], "eps": 0.25}
    later = write("later.yaml", "extends: run.conf\nwidth: 5\nseed: ${width}")
    assert (load_settings(later).vars["name"], load_settings(later).seed) == ("w5-0.1", 5)


def test_an_own_value_that_nothing_uses_is_refused():
    with pytest.raises(InputError, match="width is not a setting"):
        load("width = 8")
    with pytest.raises(InputError, match="sizes is not a setting"):
        load("sizes.seed = 8\nseed = ${sizes.seed}", "sizes.sead=1")


def test_the_environment_fills_what_the_settings_lack(monkeypatch):
    monkeypatch.setenv("RATE", "1e-4")
    settings = load("optimizer.lr = ${RATE}\nvars.a = r${RATE}\nseed = ${NOT_SET}", "seed=3")
    assert (settings.optimizer.arguments["lr"], settings.vars["a"]) == (1e-4, "r1e-4")
    assert settings.seed == 3


def test_a_recipe_takes_facts_and_references_through_a_file():
    text = "extends = lm\nvars.length = 32\nmodel.depth = ${facts.depth}\nvars.n = ${model.length}"
    settings = load_settings(write("run.conf", text), ["vars.length=16"])
    assert settings.model.arguments["depth"] == "${facts.depth}"
    assert settings.vars["n"] == 16


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path):
    write("a/parts/base.yaml", RUN)
    write("a/parts/data.conf", 'extends = base.yaml\nroot = texts\nmodel.type_ = "net.py:Net"')
    write("a/parts/rate.conf", "lr = 0.5\neps = ${lr}")
    text = """
        include "parts/data"
        optimizer { include required(file("parts/rate.conf")) }
        data.path = ${root}/train.txt
        checkpoint.path = kept
    """
    settings = load_settings(file := write("a/run.conf", text))
    assert settings.model.type == f"{tmp_path}/a/parts/net.py:Net"
    assert settings.data.path == f"{tmp_path}/a/parts/texts/train.txt"
    assert settings.checkpoint.path == f"{tmp_path}/a/kept"
    assert settings.optimizer.arguments == {"lr": 0.5, "eps": 0.5}
    assert load_settings(file, ["root=here"]).data.path == f"{tmp_path}/here/train.txt"


def test_type_with_an_underscore_works_in_every_form():
    file = write("run.yaml", RUN + "optimizer: {type_: adam, betas: [0.5, 0.6]}\n")
    assert load_settings(file).optimizer.type == "adam"
    settings = load_settings(file, ["optimizer.type_=sgd"])
    check_settings(settings, 1)
    assert (settings.optimizer.type, settings.optimizer.arguments) == ("sgd", {})
    groups = load("parameter_groups = [{ndim = 1, schedule.type_ = constant}]").parameter_groups
    assert groups[0].schedule.type == "constant"


def test_no_include_fetches_or_imports_anything(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    asked = []
    monkeypatch.syspath_prepend(write("planted/__init__.py", "open('ran', 'w')").parent.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/more.conf"
        write("inner.conf", f'include "{url}"')
        for text in (
            f'include "{url}"',
            f'INCLUDE required(url("{url}"))',
            f'vars.a = [{{ include file("{url}") }}]',
            'include "inner.conf"',
            'include package("planted.inner:more.conf")',
        ):
            with pytest.raises(InputError, match="only files can be included"):
                load(text)
        server.shutdown()
    assert asked == []
    assert not Path("ran").exists()


DOUBLING = "".join(f"vars.a{n + 1} = ${{vars.a{n}}} ${{vars.a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = ${bach.size}", r"run.conf, line 2: \$\{bach.size\} is set neither.*'batch.size'"),
        ("seed = ${clip}\nclip = ${seed}", "depends on itself"),
        ("\nfreeze = [layers.*]", "line 3: cannot read.*needs quotes"),
        ("mesh { shard = 2", "line 2: a value or a closing bracket is missing"),
        ('include "run.conf"', "run.conf -> run.conf"),
        ('include required("gone.conf")', "gone.conf, but there is no such file"),
        ('include "base.yaml"', "Name it in extends"),
        ("vars.a = [1] x", "cannot be joined"),
        ("steps = 1\nepochs = 1", "Keep one of them"),
        ("vars.a0 = [1]\n" + DOUBLING, "every alias and reference written out"),
        ("vars.a0 = x\n" + DOUBLING, "every alias and reference written out"),
        ("vars.a = " + "[" * 2000, "nested too deep"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(InputError, match=message):
        load(text)
    assert ConfigFactory.parse_string("a = 1, b = ${a}")["b"] == 1  # The library is as it was.


def test_a_missing_include_is_optional_but_not_silent(caplog):
    assert load('include "local.conf"').steps == 4
    assert "local.conf, which is left out" in caplog.text


def test_the_short_flags_give_the_run_of_the_long_ones():
    text = f"""
        model {{ type_ = "{MODELS}:perceptron" }}
        task = "{MODELS}:squared_error"
        data.train.type_ = "{MODELS}:Points"
        batch.size = 8, steps = 9, log.every = 1, runtime.device = cpu
    """
    write("run.conf", text.replace("\n", "\r\n"))
    flags = ["-M", "steps=5", "seed=1", "-c", "run.conf", "-o", "short", "seed=2", "-M", "steps=3"]
    assert main(["train", *flags, "--no-progress-bar"]) == 0
    assert main(["train", "run.conf", "steps=3", "seed=2", "--out", "long"]) == 0
    short, long = ([record["loss"] for record in records(out)] for out in ("short", "long"))
    assert short == long
    assert len(short) == 3
    assert yaml.safe_load(Path("short/config.yaml").read_text())["log"]["progress_bar"] is False
    assert json.loads(command("check", *flags, "--no_pbar", "--json").stdout)["ok"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a settings file, or a recipe"),
        (["-c", "a.conf", "-c", "b.conf"], "-c is given twice"),
        (["-c", "lm", "mnist"], "'mnist' is not an override"),
    ],
)
def test_there_is_one_target(words, message, capsys):
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err
