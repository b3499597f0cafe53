"""Readers and trainers, as real processes on loopback."""

import contextlib
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support.processes import Command, command, free_port, is_running, records, wait_until
from support.readers import Reader, using, write_job

from oarlock import InputError, OarlockError
from oarlock.data.fingerprint import compute_fingerprint
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.data_only import open_data
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.settings_checks import check_settings
from oarlock.readers.endpoint import Endpoint
from oarlock.settings import load_settings
from oarlock.settings.schema.readers import TOKEN_VARIABLE

long = pytest.mark.long


@pytest.fixture(autouse=True)
def _without_a_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def pair(job):
    as_a_task = {"RANK": "1", "WORLD_SIZE": "2"}
    readers = [Reader(job), Reader(job, workers=1, environment=as_a_task)]
    Command.started.clear()  # Or they would be ended after the first test.
    yield readers
    for reader in readers:
        reader.end()


@pytest.fixture
def start():
    with contextlib.ExitStack() as cleanup:

        def started(*arguments, **options):
            cleanup.callback((reader := Reader(*arguments, **options)).end)
            return reader

        yield started


@pytest.fixture
def faulty(start, job, tmp_path):
    """A reader whose dataset runs the code in its file `fault` for each sample."""

    def started(**options):
        fault = tmp_path / f"fault-{time.monotonic_ns()}"
        reader = start(job, environment={"FAULT": str(fault)}, **options)
        assert reader.address
        reader.fault = fault
        return reader

    return started


def remote(job, *overrides, **keywords):
    settings = load_settings(job, overrides, keywords)
    check_settings(settings, 1)
    return Datasets(settings, Mesh(settings))


def local(job, *overrides):
    return open_data(load_settings(job, overrides))


def assert_same(found, expected):
    found = list(found)
    expected = list(expected)
    assert found
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert type(found[0][0].batch) is type(expected[0][0].batch)


def figures(folder):
    names = ("step", "split", "loss", "grad_norm", "samples")
    return [[record.get(name) for name in names] for record in records(folder)]


def test_batches_are_those_of_local_loading_and_nothing_is_pickled(job, pair, monkeypatch):
    here = local(job)
    for name in ("dumps", "loads", "load", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    there = remote(job, using(*pair))
    abandoned = there.train_batches(0, 1000)
    next(abandoned)
    abandoned.close()
    for position in (80, 3):  # A guard goes back.
        assert_same(there.train_batches(position, 10), here.train_batches(position, 10))
    assert_same(there.validation_batches(), here.validation_batches())
    assert_same(
        remote(job, using(*pair), "data.workers=0").train_batches(0, 3), here.train_batches(0, 3)
    )
    assert compute_fingerprint(there.train_loader.source) == compute_fingerprint(
        here.train_loader.source
    )


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["data.train.type={}:AtOnce", "data.shuffle=false", "seed=5"], marks=long),
        [
            *("data.train.type={}:mixed", "data.train.weights=[3,1]", "data.collate={}:doubled"),
            *("data.validation.type={}:mixed", "evaluate.samples=13"),
        ],
    ],
    ids=["getitems", "mixture"],
)
def test_other_kinds_of_dataset(job, start, overrides):
    overrides = [override.format(job.with_name("job.py")) for override in overrides]
    there = remote(job, *overrides, using(start(job, *overrides)))
    here = local(job, *overrides)
    assert_same(there.train_batches(0, 8), here.train_batches(0, 8))
    assert_same(there.validation_batches(), here.validation_batches())


def test_a_trainer_needs_no_files_and_resumes_either_way(job, pair):
    elsewhere = write_job("elsewhere", has_data=False)
    command("train", job, "--out", "unbroken")
    command("train", job, "--out", "run", "steps=2")
    assert (
        "Readers 127" in command("train", elsewhere, using(*pair), "--out", "run", "steps=5").stdout
    )
    evaluated = json.loads(command("eval", "run", "--json").stdout)
    assert evaluated["loss"] == records("run", "validation")[-1]["loss"]
    command("train", job, "--out", "run")
    extra = [[step, "validation"] for step in (2, 5)]
    assert [row for row in figures("run") if row[:2] not in extra] == figures("unbroken")


@pytest.mark.parametrize(
    "layout",
    [
        ["mesh.replicate=2", "data.workers=1", "steps=3"],
        pytest.param(["mesh.shard=3", "batch.size=9"], marks=long),
        pytest.param(["mesh.pipeline=3"], marks=long),
        pytest.param(["mesh.tensor=2", "mesh.replicate=2", "data.share=true"], marks=long),
    ],
    ids=" ".join,
)
def test_on_several_ranks(job, pair, layout):
    command("train", job, *layout, "--out", "here")
    command("train", job, *layout, using(*pair), "--out", "there")
    assert figures("there") == figures("here")


@long
def test_graphs_train_predict_and_export_with_their_ids_and_without_their_files(start):
    Path("edges.tsv").write_text("".join(f"u{n % 23}\tlikes\tv{n % 19}\n" for n in range(400)))
    job = "twhin", "data.path=edges.tsv", "data.train.ids=text", "batch.size=128", "steps=2"
    command("train", *job, "--out", "here")
    reader = start(*job)
    assert reader.address
    Path("edges.tsv").unlink()
    elsewhere = {"OARLOCK_CACHE": str(Path("another cache").absolute())}
    command("train", *job, using(reader), "--out", "there", environment=elsewhere)
    assert figures("there") == figures("here")
    command("predict", "there", "--to", "ranks.jsonl", environment=elsewhere)
    assert json.loads(Path("ranks.jsonl").read_text().splitlines()[0])["lhs"].startswith("u")
    reader.end()
    command("export", "there", "--to", "exported", environment=elsewhere)


@long
@pytest.mark.parametrize(
    "job",
    [
        ["stargraph", "batch.size=4"],
        ["lm", "data.path=text.txt", "vars.tokenizer=bpe", "batch.size=2", "task.sample_tokens=2"],
    ],
    ids=lambda job: job[0],
)
def test_recipes_get_their_tokenizers(job, start):
    Path("text.txt").write_text(" ".join(f"word{n % 91}" for n in range(5000)))
    job = [*job, "steps=2", "model.depth=1", "evaluate.samples=2"]
    command("train", *job, using(start(*job)), "--out", "there")
    command("train", *job, "--out", "here")
    assert figures("there") == figures("here")


@long
def test_check_compares_the_readers_samples(job, pair, start):
    command("check", job, using(*pair), "mesh.shard=2")
    per_call = f"data.train.type={job.with_name('job.py')}:AtOnce", "batch.micro=null"
    reader = start(job, *per_call)
    command("check", job, *per_call, using(reader), "mesh.shard=2")
    unchecked = "mesh.shard=2", "layout_independent=false"
    found = command("check", job, *per_call, using(reader), *unchecked, status=1)
    assert "A sample is not a function of its position" in found.stdout


def test_loading_runs_ahead_and_spreads_over_readers_and_their_workers(job, faulty):
    readers = faulty(), faulty()
    for reader in readers:
        note = f"open({f'{reader.fault}.log'!r}, 'a').write(f'{{os.getpid()}} ')"
        reader.fault.write_text(f"time.sleep(0.005); {note}")
    batches = remote(job, using(*readers)).train_batches(0, 1000)
    next(batches)
    logs = [Path(f"{reader.fault}.log") for reader in readers]

    def loaded():
        return [log.read_text().split() if log.exists() else [] for log in logs]

    ahead = 8 * (1 + 4 * 2)  # Four workers, two steps each.
    wait_until(lambda: sum(map(len, loaded())) == ahead)
    time.sleep(0.1)
    assert sum(map(len, loaded())) == ahead
    assert [len(set(workers)) for workers in loaded()] == [2, 2]


def test_readers_are_killed_frozen_and_restarted_and_no_sample_is_lost(job, start, caplog):
    first = start(job)
    second = start(job)
    batches = remote(job, using(first, second), "data.readers.timeout=0.7").train_batches(0, 60)
    found = [next(batches) for _ in range(5)]
    first.send(signal.SIGSTOP)
    found += [next(batches) for _ in range(20)]
    assert f"{first.address} is set aside: it did not answer within 0.7 s" in caplog.text
    second.end()
    again = start(job, port=second.port)
    found += [next(batches) for _ in range(20)]
    first.send(signal.SIGCONT)
    again.send(signal.SIGTERM)
    assert_same([*found, *batches], local(job).train_batches(0, 60))


@long
def test_a_run_waits_for_readers_and_ends_as_a_local_one_though_they_keep_dying(job, start):
    ports = [free_port(), free_port()]
    length = ["steps=150", "mesh.replicate=2"]
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    run = Command("train", job, *length, f"data.readers={addresses}", "--out", "there")
    wait_until(lambda: "Waiting up to 300 s" in run.stdout)
    for turn, number in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]):
        reader = start(job, port=ports[turn % 2])
        wait_until(lambda step=10 + 30 * turn: f"step {step}/" in run.stdout)
        reader.send(number)
        reader.wait()
    assert run.status is None
    start(job, port=ports[1])
    assert run.wait().status == 0, run.stderr
    command("train", job, *length, "--out", "here")
    assert figures("there") == figures("here")


def test_when_none_answers_the_error_names_each(job, start):
    absent = f"127.0.0.1:{free_port()}"
    frozen = start(job)
    with pytest.raises(OarlockError, match=f"within 0.5 s.\n  {absent}: nothing listens there"):
        remote(job, f"data.readers={absent}", "data.readers.patience=0.5")
    data = remote(job, f"data.readers={frozen.address},{absent}")
    limits = data._settings.data.readers  # Only now: a busy machine may be slow to start.
    limits.timeout = 0.4
    limits.patience = 0.5
    frozen.send(signal.SIGSTOP)
    with pytest.raises(
        OarlockError, match=r"No reader gave positions 0 to 1 of data.train"
    ) as error:
        next(data.train_batches(0, 5))
    assert f"{frozen.address}: it did not answer" in str(error.value)
    assert f"{absent}: nothing listens" in str(error.value)


def test_errors_in_the_dataset_arrive_with_their_traceback(job, faulty):
    reader = faulty()
    data = remote(job, using(reader))
    reader.fault.write_text("{}['colour']")
    place = f"While the reader at {reader.address} loaded positions 0 to 1 of data.train"
    with pytest.raises(OarlockError, match=f"(?s){place}.*in __getitem__.*KeyError: 'colour'"):
        next(data.train_batches(0, 1))
    reader.fault.write_text("raise oarlock.InputError('Row 3 is torn.')")
    with pytest.raises(InputError, match=f"{place}:\nRow 3 is torn.$"):
        next(data.train_batches(0, 1))
    reader.fault.write_text("open('/nowhere')")
    with pytest.raises(OarlockError, match=f"(?s){place}.*Traceback.*FileNotFoundError"):
        next(data.train_batches(0, 1))
    reader.fault.write_text("os.kill(os.getpid(), 9)")
    with pytest.raises(OarlockError, match="3 workers died while they loaded positions 0 to 1"):
        next(remote(job, using(reader), "batch.size=2").train_batches(0, 1))
    reader.fault.unlink()
    assert_same(data.train_batches(0, 3), local(job).train_batches(0, 3))


@pytest.mark.parametrize(
    "fault",
    [
        "open('/nowhere')",
        pytest.param("time.sleep(600)", marks=long),
        pytest.param("os.kill(os.getpid(), 9)", marks=long),
    ],
)
def test_a_reader_whose_machine_is_at_fault_is_passed_over(job, pair, faulty, fault, caplog):
    reader = faulty()
    reader.fault.write_text(fault)
    data = remote(job, using(reader, pair[0]), "data.readers.timeout=1")
    assert_same(data.train_batches(0, 8), local(job).train_batches(0, 8))
    assert f"reader at {reader.address}" in caplog.text
    if "sleep" in fault:
        wait_until(lambda: "in __getitem__" in reader.stderr)
        reader.fault.unlink()
        assert_same(remote(job, using(reader)).train_batches(0, 2), local(job).train_batches(0, 2))


@long
def test_a_queue_longer_than_the_timeout_is_no_failure(job, faulty, caplog):
    reader = faulty(workers=1)
    reader.fault.write_text("time.sleep(0.05)")
    limits = "data.readers.timeout=1", "data.readers.patience=1", "data.workers=16"
    assert_same(
        remote(job, using(reader), *limits).train_batches(0, 8), local(job).train_batches(0, 8)
    )
    assert "set aside" not in caplog.text


def test_other_settings_are_refused_by_name(job, pair):
    cases = {
        "seed=1": "seed is 0 there, and 1 here",
        "data.shuffle=false": "data.shuffle is true there, and false here",
        "data.train.size=30": "data.train.size is not set there, and 30 here",
        "data.validation.size=8": "data.validation.size is 9 there, and 8 here",
        "data.path=/other/rows.npy": 'data.path is ".*rows.npy" there, and "/other/rows.npy" here',
        f"data.train.type={job.parent}/job.py:AtOnce": 'data.train.type is "job:Noisy" there',
        f"data.collate={job.parent}/job.py:doubled": "data.collate.type is not set there",
    }
    for override, message in cases.items():
        with pytest.raises(InputError, match=f"{pair[0].address}: {message}"):
            remote(job, using(pair[0]), override)
    assert not remote(job, using(pair[0]), "data.validation=null", "batch.size=3").has_validation
    with pytest.raises(InputError, match=r"data.train: it is a Python object"):
        remote(
            job, using(pair[0]), "data.path=null", **{"data.train": [1], "data.validation": None}
        )
    with pytest.raises(InputError, match=r"facts.itself is a .*Noisy.*give it save\(folder\)"):
        remote(job, using(pair[0]), "model.width=${facts.itself}")


def test_other_code_is_refused_by_name(start):
    edited = write_job("job")
    Path("job/job.py").write_text(Path("job/job.py").read_text() + "from steps_of_job import flip")
    Path("job/steps_of_job.py").write_text("def flip(): return 1")
    reader = start(edited)
    assert reader.address
    Path("job/steps_of_job.py").write_text("def flip(): return -1")
    refused = command("train", edited, using(reader), status=2).stderr
    assert f"{reader.address}: The module steps_of_job is another version" in refused


def test_other_data_is_refused_at_the_start_and_after_a_restart(job, pair, start, caplog):
    other = write_job("other", seed=1)
    first = start(job)
    data = remote(job, using(first), "data.readers.patience=2")
    first.end()
    impostor = start(other, port=first.port)
    with pytest.raises(InputError, match=r"data.train is not that which .* content differs"):
        remote(job, using(pair[0], impostor))
    with pytest.raises(OarlockError, match=f"{first.address}: its data.train is not that which"):
        next(data.train_batches(0, 1))
    assert f"The reader at {first.address} is refused" in caplog.text


@long
def test_a_resume_notices_that_the_readers_have_other_data(job, start):
    command("train", job, "--out", "run", "steps=2")
    reader = start(write_job("other", seed=1))
    refused = command("train", job, using(reader), "--out", "run", status=2)
    assert "The training data is not the same" in refused.stderr


@long
def test_streams_and_state_are_refused(job):
    Path("stateful.py").write_text(
        "class Counting(list):\n"
        "    def __init__(self): super().__init__([1])\n"
        "    state_dict = load_state_dict = list.copy\n"
    )
    for dataset, message in {
        "data.validation=support.models:Streamed": "validation: a reader cannot serve a stream",
        "data.train=stateful.py:Counting": "data.train: it has a state_dict",
    }.items():
        assert message in command("reader", job, dataset, "--port", 0, status=2).stderr


def test_a_token_is_needed_beyond_loopback(job, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)  # Nothing is bound, whatever the outcome.
    for host in ("0.0.0.0", "::", "[::]", "", "192.0.2.1", "node7", "127.0.0.1.example"):
        for token in ("", " "):
            monkeypatch.setenv(TOKEN_VARIABLE, token)
            with pytest.raises(InputError, match=f"not a loopback address.*Set {TOKEN_VARIABLE}"):
                Endpoint(host, 0, None, None)
    assert all(Endpoint(host, 0, None, None).is_local for host in ("localhost", "::1", "[::1]"))
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    assert not Endpoint("0.0.0.0", 0, None, None).is_local


def test_it_listens_on_loopback_only_and_a_taken_port_is_an_error(job, pair):
    refused = command("reader", job, "--port", pair[0].port, status=2)
    assert f"Cannot listen at {pair[0].address}: Address already in use" in refused.stderr
    processes = [psutil.Process(pair[0].pid), *pair[0].family()]
    bound = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert [(ip.removeprefix("::ffff:"), port) for ip, port in bound] == [
        ("127.0.0.1", pair[0].port)
    ]


@long
def test_the_token_is_checked_and_written_nowhere(job, start, monkeypatch, tmp_path):
    secret = "pässword-1a2b3c"
    reader = start(job, environment={TOKEN_VARIABLE: f"{secret}\n"})
    with pytest.raises(InputError, match=f"{reader.address}: its {TOKEN_VARIABLE} is not set here"):
        remote(job, using(reader))
    monkeypatch.setenv(TOKEN_VARIABLE, secret[:-1])
    with pytest.raises(InputError, match=f"{reader.address}: its {TOKEN_VARIABLE} is not ours"):
        remote(job, using(reader))
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}
    run = command("train", job, using(reader), environment={TOKEN_VARIABLE: secret, **proxy})
    written = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    said = run.stdout + run.stderr + reader.stdout + reader.stderr
    assert not any(b"1a2b3c" in content for content in [*written, said.encode()])


def test_samples_need_the_token_too_and_nonsense_does_no_harm(job, pair, start):
    from pyarrow import flight

    with pytest.raises(flight.FlightUnauthenticatedError):
        guarded = start(job, environment={TOKEN_VARIABLE: "secret"})
        flight.connect(f"grpc://{guarded.address}").do_get(flight.Ticket("{}"))
    with pytest.raises(flight.FlightServerError, match="not a request"):
        flight.connect(f"grpc://{pair[0].address}").do_get(flight.Ticket(b"\x80\x04"))
    assert_same(remote(job, using(pair[0])).train_batches(0, 1), local(job).train_batches(0, 1))
    with flight.FlightServerBase("grpc://127.0.0.1:0") as stranger:
        address = f"127.0.0.1:{stranger.port}"
        with pytest.raises(InputError, match=f"{address}: it is not a reader"):
            remote(job, f"data.readers={address}")


@long
@pytest.mark.skipif(not shutil.which("openssl"), reason="It makes the certificates.")
def test_tls(job, start):
    for name in ("ours", "other"):
        words = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=reader "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(words.split(), check=True, capture_output=True)
    reader = start(job, "--certificate", "ours.pem", "--key", "ours.key")
    data = remote(job, using(reader), "data.readers.certificate=ours.pem")
    assert_same(data.train_batches(0, 2), local(job).train_batches(0, 2))
    for certificate, message in {
        "other.pem": "(?i)certificate.verif",
        "null": "if it uses TLS",
        "ours.key": "not a PEM certificate",
        "lost.pem": "No such file",
    }.items():
        limits = f"data.readers.certificate={certificate}", "data.readers.patience=0.001"
        with pytest.raises(OarlockError, match=message):
            remote(job, using(reader), *limits)
    with pytest.raises(InputError, match="not a PEM certificate and its"):
        Endpoint("127.0.0.1", 0, Path("ours.pem"), Path("other.key"))


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=long), signal.SIGKILL]
)
def test_a_signal_leaves_no_process(job, faulty, number):
    reader = faulty()
    reader.fault.write_text(f"Path({f'{reader.fault}.busy'!r}).touch(); time.sleep(600)")
    trainer = Command("train", job, using(reader))
    try:
        wait_until(Path(f"{reader.fault}.busy").exists)
        family = reader.family()
        assert len(family) == 3
        for process in family if number == signal.SIGINT else ():  # As a terminal does.
            process.send_signal(number)
        reader.send(number)
        assert reader.wait(10).status == (-number if number == signal.SIGKILL else 128 + number)
        wait_until(lambda: not any(map(is_running, family)), 5)
        assert reader.stderr == ""
    finally:
        os.kill(trainer.pid, signal.SIGKILL)


@long
def test_a_script_that_leaves_its_loop_exits_cleanly_while_a_reader_is_frozen(job, pair, start):
    frozen = start(job)
    script = (
        "import oarlock, os, signal\n"
        f"for step in oarlock.train({str(job)!r}, {using(frozen, pair[0])!r}, steps=99):\n"
        f"    os.kill({frozen.pid}, signal.SIGSTOP)\n"
        "    if step.number == 2: break\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Stopped at step 2" in done.stdout


def test_a_fork_after_grpc_is_an_error_and_no_hang(job, pair):
    def in_child():
        with pytest.raises(OarlockError, match="gRPC does not survive"):
            remote(job, using(*pair))

    remote(job, using(*pair))
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_ways_to_write_the_addresses(job):
    def addresses(*overrides):
        return load_settings(job, overrides).data.readers.addresses

    expected = ["node7:8815", "10.0.0.7:90"]
    assert addresses("data.readers=node7,10.0.0.7:90") == expected
    assert addresses("data.readers=[node7, 10.0.0.7:90]", "data.readers.timeout=2") == expected
    assert addresses("data.readers='[::1]:90'") == ["[::1]:90"]
    for bad in ("[]", "node:0", "node:70000", "8815", "[8815]", "http://node:1", "a@b:1"):
        with pytest.raises(InputError, match=r"data\.readers.* is not allowed"):
            addresses(f"data.readers={bad}")
