"""The list of all checks, in three parts. They start in this order, so long ones come first."""

from functools import partial

from acceptance.gpu import attention, suites, training
from acceptance.gpu.findings import TOLERANCE, Check

# The files of tests/gpu are few and long, so their tests are spread over this many processes.
_WORKERS_FOR_A_LONG_FILE = 4


def _training(host):
    for kind, function in (("resume", training.resumed), ("train", training.against_the_host)):
        for case in training.CASES:
            ranks = {"needs": case.ranks, "devices": case.ranks, "processes": case.ranks}
            yield Check(f"{kind}/{case.name}", partial(function, case=case), **ranks)
    for how in ("compiled", "eager"):
        for precision in TOLERANCE:
            given = {"precision": precision, "is_compiled": how == "compiled"}
            findings = partial(attention.packed_documents, **given)
            yield Check(f"attention/{precision} {how}", findings)
    for case in training.CASES:
        if case.ranks > 1:
            findings = partial(training.checked_on_the_host, case=case)
            yield Check(f"check/{case.name}", findings, case.ranks, devices=0, processes=case.ranks)


def _tests(host):
    # A test takes as many devices as it finds, up to 8.
    devices = 1 if host.is_rehearsal else min(host.devices, 8)
    for name, file in suites.test_files().items():
        is_spread = name.startswith("gpu/") and devices == 1 and not host.is_rehearsal
        workers = _WORKERS_FOR_A_LONG_FILE if is_spread else 1
        findings = partial(suites.tests, file=file, workers=workers)
        yield Check(f"tests/{name}", findings, devices=devices, processes=workers)


def _speed(host):
    alone = {"devices": host.devices, "is_timed": True}
    # Each contender costs a start and its compiles: 2 graphs for Oarlock, and 3 for the loop. The
    # libraries that wrap that loop are no faster than it, and need installing.
    with_loop = "Oarlock,tuned DDP,tuned bare loop"
    lm = partial(suites.benchmark, workload="lm")
    yield Check("speed/gpt2", partial(lm, size="124m", contenders="Oarlock"), **alone)
    yield Check("speed/lm", partial(lm, size="1b", contenders=with_loop), **alone)
    layouts = partial(suites.benchmark, workload="layouts", size="1b", contenders="*")
    yield Check("speed/layouts", layouts, needs=2, **alone)


PARTS = {"training": _training, "tests": _tests, "speed": _speed}


def checks_of(parts, host):
    return [check for part in PARTS if part in parts for check in PARTS[part](host)]
