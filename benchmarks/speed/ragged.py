"""An unedited Llama of `transformers` on real texts of varying length, in padded micro-batches.

$GSM8K names the folder of GSM8K's files, and $C4 a file of C4's documents in JSON Lines. A token is
a word or a sign.
"""

import itertools
import json
import os
import re
import zlib
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.speed import llama, peers, rank
from benchmarks.speed.problem import Problem, under_oarlock
from benchmarks.speed.report import TOLERANCE
from benchmarks.speed.runner import Contender
from oarlock.errors import InputError

BATCH = 32
MICRO = 4
_LONGEST_DOCUMENT = 1024


def IMPORTS(options):
    return ["transformers.models.llama.modeling_llama", *peers.imports(options)]


def data_file(variable, name=""):
    """Returns the file that an environment variable leads to, or None if that is not set."""
    if not os.environ.get(variable):
        return None
    file = Path(os.environ[variable], name).expanduser()
    if not file.is_file():
        raise InputError(f"{variable}: there is no file {file}.")
    return file


def records(file, count):
    """Returns a file's first records, and goes through it again if it has fewer."""
    with file.open(encoding="utf-8") as lines:
        found = list(map(json.loads, itertools.islice(lines, count)))
    return list(itertools.islice(itertools.cycle(found), count))


def sample(prompt, completion):
    """Returns a sample of which only the completion is scored."""
    labels = [-100] * len(prompt) + completion
    return {"input_ids": torch.tensor(prompt + completion), "labels": torch.tensor(labels)}


def pad(samples):
    rows = [each["input_ids"] for each in samples]
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
        "labels": pad_sequence([each["labels"] for each in samples], True, -100),
    }


def _tokens(text, vocabulary):
    return [zlib.crc32(word.encode()) % vocabulary for word in re.findall(r"\w+|\S", text)]


def _questions(file, vocabulary, count):
    return [
        sample(_tokens(record["question"], vocabulary), _tokens(record["answer"], vocabulary))
        for record in records(file, count)
    ]


def _documents(file, vocabulary, count):
    texts = (record["text"] for record in records(file, count))
    return [sample([], _tokens(text, vocabulary)[:_LONGEST_DOCUMENT]) for text in texts]


def _model(size, vocabulary):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=size.width,
        intermediate_size=size.hidden,
        num_hidden_layers=size.depth,
        num_attention_heads=size.heads,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _race(options, section, make_samples, file, steps, goals):
    if BATCH % (MICRO * options.ranks):
        raise InputError(f"--ranks should divide {BATCH // MICRO}.")
    size = llama.SIZES[options.size]
    vocabulary = 1024 if options.size == "tiny" else 32768
    precision = "fp32" if rank.lacks_bf16(options.device) else "bf16"
    problem = Problem(
        partial(_model, size, vocabulary),
        partial(make_samples, file, vocabulary),
        BATCH,
        size.adamw,
        llama.CLIP,
        precision,
        options.device,
        options.steps or steps,
        warmup=1,
        passes=BATCH // MICRO // options.ranks,
        collate=pad,
    )
    named = peers.replicated(options.ranks)
    plain = peers.contenders(named, problem, options.ranks, tuned=False)
    tuned = peers.contenders(named, problem, options.ranks, tuned=True)
    work = partial(under_oarlock, problem, [f"batch.micro={MICRO}", *options.overrides])
    results = section.run([*plain, *tuned, Contender("Oarlock", work, options.ranks)])
    timed = problem.dataset()[problem.warmup * BATCH :]
    tokens = sum(len(each["input_ids"]) for each in timed) / problem.steps
    section.say(
        f"{size.depth} layers of width {size.width} and a vocabulary of {vocabulary:,}, in "
        f"{precision}. Ranks: {options.ranks}. A step has {BATCH} texts in passes of {MICRO}, and "
        f"{tokens:,.0f} tokens without padding. A run times {problem.steps} steps after 1."
    )
    columns = {
        "Tokens/s": ("{:,.0f}", lambda figures: tokens / figures["seconds"]),
        "MiB": ("{:,.0f}", lambda figures: figures["MiB"]),
    }
    section.figures(results, columns)
    section.check_losses(results, TOLERANCE[precision])
    plain = [each.name for each in plain]
    tuned = [each.name for each in tuned]
    section.speedup("Against the fastest peer as it comes", "Oarlock", plain, goals[0])
    section.speedup("Against the fastest tuned peer", "Oarlock", tuned, goals[1])
    section.memory("Oarlock", plain + tuned, 1.0)


def on_gsm8k(options, section):
    if file := data_file("GSM8K", "train.jsonl"):
        _race(options, section, _questions, file, 4, (2.0, 1.5))
    else:
        section.say("Not run: set GSM8K to the folder of its files.")


def on_c4(options, section):
    if file := data_file("C4"):
        _race(options, section, _documents, file, 2, (2.5, 2.0))
    else:
        section.say("Not run: set C4 to a file of its documents, in JSON Lines.")
