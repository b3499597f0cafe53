"""The time to a validation loss of 1.88 on tiny Shakespeare, from the command on.

The text is the file that $SHAKESPEARE or data.path= names, or else the recipe's download.
"""

import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
import time
from operator import itemgetter
from pathlib import Path

import psutil

import oarlock
from benchmarks.speed import plain_shakespeare
from benchmarks.speed.runner import Contender
from oarlock.recipes.shakespeare import SHA256, URL

LOSS = 1.88
PLAIN = "plain loop"
OURS = "Oarlock"
_SECONDS_BETWEEN_LOOKS = 0.05


def _text(options):
    given = [word.partition("=")[2] for word in options.overrides if word.startswith("data.path=")]
    if not (path := given[-1] if given else os.environ.get("SHAKESPEARE")):
        try:
            return oarlock.download("tinyshakespeare.txt", [URL], SHA256)
        except oarlock.InputError as error:
            raise oarlock.InputError(f"{error}\nFor a copy of it, set SHAKESPEARE=FILE.") from None
    if not Path(path).expanduser().is_file():
        raise oarlock.InputError(f"There is no file {path}, which should be tiny Shakespeare.")
    return Path(path).expanduser()


def _plain(text, options, seed, folder):
    words = [plain_shakespeare.__file__, text, folder / "metrics.jsonl", f"--loss={LOSS}"]
    words += [f"--steps={options.steps}"] if options.steps else []
    return [*words, f"--device={options.device}", f"--seed={seed}"]


def _ours(text, options, seed, folder):
    words = ["-m", "oarlock", "train", "shakespeare-quick", "--out", folder, "--nproc=1"]
    words += [f"steps={options.steps}"] if options.steps else []
    words += [f"runtime.device={options.device}", f"seed={seed}", *options.overrides]
    return [*words, f"data.path={json.dumps(str(text), ensure_ascii=False)}"]


def _evaluations(file):
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [record for record in map(json.loads, lines) if record["split"] == "validation"]


def _timed(words_for, seeds):
    """Up to the first evaluation that is low enough, or else to the last."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/output", "w+") as output:
        (folder := Path(scratch, "run")).mkdir()
        command = [sys.executable, *map(str, words_for(next(seeds), folder))]
        fresh = os.environ | {"OARLOCK_CACHE": f"{scratch}/cache"}  # So both number the text anew.
        start = time.monotonic()
        seen = []
        resident = 0
        is_running = True
        with psutil.Popen(command, stdout=output, stderr=output, env=fresh) as process:
            while is_running:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                is_running = process.poll() is None
                news = _evaluations(folder / "metrics.jsonl")[len(seen) :]
                seen += [record | {"at": time.monotonic() - start} for record in news]
                with contextlib.suppress(psutil.Error):
                    resident = max(resident, process.memory_info().rss)
        if process.returncode or not seen:
            output.seek(0)
            raise RuntimeError(output.read() or "It made no evaluation.")
    last = next((record for record in seen if record["loss"] <= LOSS), seen[-1])
    spared = sum(record.get("took", 0) for record in seen[: seen.index(last)])
    figures = {"seconds": last["at"] - spared, "MiB": resident / 2**20}
    return figures | {"loss": last["loss"], "steps": last["step"], "tokens": int(last["tokens"])}


def time_to_loss(options, section):
    text = _text(options)
    # None of these seeds served to tune the recipe.
    works = {
        name: functools.partial(
            _timed, functools.partial(words, text, options), itertools.count(101)
        )
        for name, words in {PLAIN: _plain, OURS: _ours}.items()
    }
    results = section.run([Contender(name, work, ranks=0) for name, work in works.items()])
    columns = {
        "Seconds": ("{:.1f}", itemgetter("seconds")),
        "Loss": ("{:.3f}", itemgetter("loss")),
        "Steps": ("{:,.0f}", itemgetter("steps")),
        "MiB": ("{:,.0f}", itemgetter("MiB")),
    }
    section.figures(works, columns)
    section.say(
        f"Seconds are from the command to the end of the first evaluation at or under {LOSS}, "
        "which is over the whole of the last 10% of the text. The plain loop's earlier evaluations "
        "are left out of its time. Each round has another seed. MiB is the process's whole "
        "resident size."
    )
    if len({count for result in results.values() for count in result["tokens"]}) > 1:
        section.fail("The contenders were evaluated on different characters.")
    above = {name: sum(loss > LOSS for loss in result["loss"]) for name, result in results.items()}
    if above.get(PLAIN):
        section.say(
            f"Runs of the plain loop that ended above it, and count in full: {above[PLAIN]}."
        )
    if above.get(OURS):
        section.fail(f"Oarlock ended above {LOSS} in {above[OURS]} of its runs.")
    ratios = [] if above.get(OURS) else section.ratios(OURS, PLAIN)
    section.target(f"Time to a loss of {LOSS}, against the plain loop", ratios, most=1 / 3)
