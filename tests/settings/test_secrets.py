"""Text from the environment reaches no file or message, and nothing unsafe crosses a network."""

import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch.distributed as dist
import yaml
from support import models
from support.files import write
from support.processes import command, on_ranks

import oarlock
from oarlock import wire
from oarlock.distributed import objects
from oarlock.readers import protocol
from oarlock.settings import load_settings, to_data, to_yaml

NET = """
import torch
from torch import nn

class Net(nn.Linear):
    def __init__(self, activation="relu"):
        super().__init__(2, 1)
    def save_pretrained(self, folder):
        pass

class Data(torch.utils.data.TensorDataset):
    def __init__(self, fails=False, **given):
        if fails:
            raise RuntimeError(f"No way in with {given}")
        super().__init__(torch.ones(16, 2), torch.ones(16, 1))

class Notes:
    def start(self, run):
        (run.folder / "notes.txt").write_text(str(run.settings))
    def log(self, step, values):
        pass

def fit(output, batch):
    return (output - batch[1]).square().mean()
"""
BASE = """
model: {type: "net.py:Net"}
task: {type: "net.py:fit"}
data: {train: {type: "net.py:Data"}}
batch: {size: 8}
steps: 2
"""
RUN = """
extends: base.yaml
vars: {account: "${oc.decode:${oc.env:ACCOUNT}}", word: "${oc.env:WORD}"}
steps: ${oc.env:LENGTH}
log: {trackers: [{type: "net.py:Notes"}]}
checkpoint: {path: "${oc.env:STORE}/one"}
data:
  train:
    direct: ${oc.env:DB_PASS}
    inside: "postgres://me:${oc.env:WORD}@db.invalid/x"
    through: ["x-${vars.word}"]
    whole: ${vars.account}
"""
SECRETS = {
    "DB_PASS": 'made\\up"-one',
    "WORD": "mdup2",
    "ACCOUNT": "{user: someone, phrase: madeup-three}",
    "STORE": "madeup-four",
    "SOME_TOKEN": "madeup-five",
}
TRACES = (b"-one", b"mdup2", b"madeup")


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    write("net.py", NET)
    write("base.yaml", BASE)
    write("run.yaml", RUN)
    for name, value in (SECRETS | {"LENGTH": "2"}).items():
        monkeypatch.setenv(name, value)


def contents(folder):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        yield file.name, file.read_bytes()
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                own = [name for name in archive.namelist() if not name.startswith("elsewhere")]
                yield from ((name, archive.read(name)) for name in own)


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_file_or_message_has_text_from_the_environment(ranks):
    environment = SECRETS | {"LENGTH": "2"}
    words = "train", "run.yaml", "--out=r", f"--nproc={ranks}", "data.train.typed=madeup-five"
    done = [
        command(*words, environment=environment),
        command(*words, "steps=3", environment=environment),
        command("report", "r", environment=environment),
        command(*words, "steps=4", "data.train.fails=true", environment=environment, status=1),
        command(*words, "seed=${oc.env:WORD}", environment=environment, status=2),
    ]
    assert "Changed steps: 2 -> 3" in done[1].stdout and done[1].stdout.count("Changed") == 1
    assert "No way in with {'direct': '${oc.env:DB_PASS}'" in done[3].stderr
    found = [*contents("r"), *contents("madeup-four")]
    assert {"notes.txt", "manifest.json", "report.html"} <= dict(found).keys()
    found += [("terminal", (each.stdout + each.stderr).encode()) for each in done]
    assert [name for name, content in found if any(map(content.__contains__, TRACES))] == []


def test_the_stored_settings_give_the_same_values_and_keep_their_numbers():
    settings = load_settings("run.yaml", ["data.train.typed=a madeup-five", r"vars.x=\${kept}"])
    again = load_settings(write("elsewhere/config.yaml", to_yaml(settings)))
    assert to_data(again) == to_data(settings)
    assert again.data.train.arguments["direct"] == SECRETS["DB_PASS"]
    assert yaml.safe_load(to_yaml(settings))["steps"] == 2


@pytest.mark.parametrize("value", ["madeup-six", "73916482"])
def test_hocon_keeps_a_reference_too(value, monkeypatch):
    monkeypatch.setenv("CODE", value)
    text = 'extends = base.yaml\ndata.path = ${CODE}\ndata.train.url = "x/"${CODE}'
    settings = load_settings(write("run.conf", text))
    assert settings.data.train.arguments["url"] == f"x/{value}"
    assert value not in to_yaml(settings)


def test_a_run_is_exported_without_variables_that_only_its_data_needs(monkeypatch):
    oarlock.train("run.yaml", "checkpoint.path=null", out="r").finish()
    monkeypatch.delenv("DB_PASS")
    assert oarlock.export("r", "weights") == 2
    refused = command(
        "eval",
        "r",
        "data.validation=net.py:Data",
        "data.validation.direct=${oc.env:NEVER_SET}",
        status=2,
    )
    assert "comes from the variable" in refused.stderr


def test_a_new_password_resumes_and_a_new_choice_of_model_does_not(monkeypatch):
    monkeypatch.setenv("KIND", "relu")
    choice = "model.activation=${oc.env:KIND}"
    oarlock.train("run.yaml", choice, out="r").finish()
    monkeypatch.setenv("DB_PASS", "madeup-seven")
    assert oarlock.train("run.yaml", choice, "steps=3", out="r").finish()["train"]["step"] == 3
    oarlock.train("run.yaml", "model.activation=relu", "steps=3", out="r").finish()
    monkeypatch.setenv("KIND", "tanh")
    with pytest.raises(oarlock.InputError, match=r"model.activation: .* with another value"):
        oarlock.train("run.yaml", choice, "steps=4", out="r").finish()


def test_a_signature_holds_for_one_message_to_one_start_of_a_reader(monkeypatch):
    monkeypatch.setenv("OARLOCK_READER_TOKEN", "madeup-eight")
    verifier = protocol.Verifier("first")
    signer = protocol.Signer("first")
    one, two, three = (signer.sign(content) for content in (b"one", b"two\n", b"three"))
    assert b"madeup" not in one
    assert [verifier.verify(m) for m in (two, one, one)] == [b"two\n", b"one", None]
    assert verifier.verify(three.replace(b"three", b"other")) is None
    with pytest.raises(protocol.ReaderRestarted):
        protocol.Verifier("second").verify(three)
    assert protocol.Verifier("second").verify(three.replace(b"first", b"second")) is None
    for _ in range(9000):
        assert verifier.verify(signer.sign(b"")) == b""
    assert verifier.verify(one) is None


def _train_without_pickles(overrides):
    def refuse(*_, **__):
        raise AssertionError("A rank has unpickled.")

    pickle.loads = pickle.Unpickler = dist.distributed_c10d._object_to_tensor = refuse
    settings = models.transformer_settings(**{"data.validation": models.Sequences(5)})
    for steps in (1, 2):
        records = oarlock.train(None, *overrides, f"steps={steps}", out="r", **settings).finish()
    return json.dumps(records["validation"]["step"])


@pytest.mark.parametrize("layout", ["mesh.shard=2", "mesh.pipeline=2", "mesh.context=1"])
def test_ranks_unpickle_nothing(layout):
    is_shared = f"runtime.cpu.shared_memory={layout != 'mesh.shard=2'}"
    assert on_ranks(2, _train_without_pickles, [layout, is_shared]) == ["2", "2"]


class Cache:
    __slots__ = ("__dict__", "length")


class Closing:
    def __del__(self):
        pass


def test_ranks_send_plain_objects_and_errors_but_no_code():
    cache = Cache()
    cache.length = 3
    cache.kinds = {models.torch.bfloat16}
    found, error = wire.from_bytes(wire.to_bytes([cache, oarlock.InputError("No.")], "it"))
    assert (type(found), found.length, found.kinds) == (Cache, 3, cache.kinds)
    assert (type(error), str(error)) == (oarlock.InputError, "No.")
    for value in (print, Cache, Closing()):
        with pytest.raises(oarlock.InputError, match=r"it\[0\] is a .* a rank cannot send"):
            wire.to_bytes([value], "it")


def _collectives():
    for _ in oarlock.train(None, "steps=1", out="r", **models.regression_settings()):
        mine = "x" * 2000 * dist.get_rank()
        return [
            objects.all_gather_object(mine, None),
            objects.broadcast_object(mine, None, 1),
            objects.gather_object(mine, None),
            objects.scatter_object([1, "y" * 900], None),
        ]


def test_values_of_unequal_lengths_reach_the_right_ranks():
    both = ["", "x" * 2000]
    assert on_ranks(2, _collectives) == [[both, both[1], both, 1], [both, both[1], [], "y" * 900]]
