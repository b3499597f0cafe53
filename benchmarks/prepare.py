"""Preparing text: its speed against the tokenizer alone, its memory, and the start of a run."""

import argparse
import functools
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import oarlock
from benchmarks.harness import interleaved, peak_megabytes, ratio
from oarlock.text import Corpus
from oarlock.text.datasets.corpus import standard_library_files
from oarlock.text.tokenizers import Subwords, load_tokenizer

DOCUMENT = 2500
BATCH = 1000
VOCABULARY = 32768


def documents():
    """Python's standard library, in parts of the size of a web page."""
    text = "".join(file.path.read_text("utf-8", "replace") for file in standard_library_files())
    return [text[start : start + DOCUMENT] for start in range(0, len(text), DOCUMENT)]


def write_json_lines(path, texts, megabytes):
    lines = itertools.cycle([json.dumps({"text": text}).encode() + b"\n" for text in texts])
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(next(lines))
    return path


def write_sparse_tokens(path, count):
    np.random.default_rng(0).integers(256, size=4096).astype("<u2").tofile(path)
    os.truncate(path, 2 * count)
    return path


def tokenizer_alone(path, definition):
    """Its fastest call, on texts that are in memory already. The ids are never even fetched."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    with path.open() as file:
        texts = [json.loads(line)["text"] for line in file]
    start = time.perf_counter()
    for first in range(0, len(texts), BATCH):
        tokenizer.encode_batch_fast(texts[first : first + BATCH], add_special_tokens=False)
    return {"MB/s": path.stat().st_size / 1e6 / (time.perf_counter() - start)}


def preparation(path, definition):
    """From the file on disk to the flushed cache, with the file's checksum."""
    tokenizer = Subwords(definition) if definition else "bytes"
    with tempfile.TemporaryDirectory(dir=path.parent) as os.environ["OARLOCK_CACHE"]:
        start = time.perf_counter()
        Corpus(path, tokenizer=tokenizer)
        seconds = time.perf_counter() - start
    return {"MB/s": path.stat().st_size / 1e6 / seconds, "MiB": peak_megabytes()}


def first_step(path):
    """After a run on a small file has made the imports, which would hide a difference."""

    def seconds(file):
        start = time.perf_counter()
        settings = f"data.path={file}", "model.depth=1", "data.validation=null", "steps=2"
        steps = iter(oarlock.train("lm", *settings, out=path.parent / "run", overwrite=True))
        next(steps)
        taken = time.perf_counter() - start
        list(steps)
        return taken

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    seconds(write_sparse_tokens(path.with_name("warm.bin"), 10**4))
    return {"seconds": seconds(path)}


def measure_speed(folder, texts, definition, megabytes, rounds):
    path = write_json_lines(folder / "text.jsonl", texts, megabytes)
    contenders = {"tokenizer": tokenizer_alone, "oarlock": preparation}
    figures = interleaved(contenders, 1, rounds, path, definition)
    alone, ours = (figures[name]["MB/s"] for name in contenders)
    speeds = f"{statistics.median(ours):.1f} MB/s against {statistics.median(alone):.1f}"
    return f"Preparing {megabytes} MB: {speeds} for the tokenizer alone, or {ratio(ours, alone)}"


def measure_memory(folder, texts, definition, sizes):
    peaks = []
    for megabytes in sizes:
        path = write_json_lines(folder / "text.jsonl", texts, megabytes)
        (figures,) = interleaved({f"{megabytes} MB": preparation}, 1, 1, path, definition).values()
        peaks.append(f"{figures['MiB'][0]:.0f} MiB for {megabytes:,} MB")
    return f"Peak memory, {'in subwords' if definition else 'byte by byte'}: {', '.join(peaks)}"


def measure_start(folder, rounds):
    files = {f"10^{n}": write_sparse_tokens(folder / f"{n}.bin", 10**n) for n in (6, 10)}
    contenders = {name: functools.partial(first_step, file) for name, file in files.items()}
    small, large = (f["seconds"] for f in interleaved(contenders, 1, rounds).values())
    times = f"{statistics.median(large):.3f} s on 10^10 tokens, {statistics.median(small):.3f} s"
    return f"To the end of the first step: {times} on 10^6, or {ratio(large, small)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help="default: a BPE that is trained on the text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=int, default=20, help="of text, for the speed")
    sizes = {"type": int, "nargs": "+", "metavar": "MB"}
    parser.add_argument("--byte-sizes", default=[100, 1000], help="for the memory", **sizes)
    parser.add_argument("--subword-sizes", default=[20, 200], help="the same, slower", **sizes)
    given = parser.parse_args()
    texts = documents()
    named = given.tokenizer and load_tokenizer(given.tokenizer)
    definition = (named or Subwords.train(texts, VOCABULARY)).definition()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(measure_speed(folder, texts, definition, given.megabytes, given.rounds), flush=True)
        print(measure_memory(folder, texts, None, given.byte_sizes), flush=True)
        print(measure_memory(folder, texts, definition, given.subword_sizes), flush=True)
        print(measure_start(folder, given.rounds))


if __name__ == "__main__":
    main()
