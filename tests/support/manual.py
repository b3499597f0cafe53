"""Follows a page of the manual as a reader would. docs/contributing.md has the rules for blocks."""

import contextlib
import functools
import importlib.util
import io
import itertools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.distributed.run import parse_args as parse_torchrun

import oarlock
from oarlock.cli import build_parser, main
from oarlock.cli.arguments import split_target_and_overrides
from oarlock.settings import load_settings
from support import graphs, hub_models, texts
from support.processes import Command, command, free_port, on_ranks, wait_until

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
# A page's name is its path in docs/ without the suffix, such as "data" or "reference/faults".
PAGES = {"README": ROOT / "README.md"} | {
    page.relative_to(DOCS).with_suffix("").as_posix(): page for page in sorted(DOCS.rglob("*.md"))
}
BLOCK = re.compile(r"(?ms)^(?:<!-- not run: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$")
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama-3",
    "Qwen/Qwen3-8B": "qwen3",
    "distilbert/distilgpt2": "gpt2",
    "openai-community/gpt2": "gpt2",
}
SMALL = "model.width=16 model.depth=2 batch.size=4 evaluate.samples=4"
TEXT = f"{SMALL} model.heads=2 vars.length=16 task.sample_tokens=4"
PRETRAINED = "vars.length=64 batch.size=4 evaluate.samples=4 task.sample_tokens=4"
# For each recipe, what goes before a command's own overrides, in place of a download, and what
# goes after them, to make it small.
TINY = {
    "mnist": ("data.path=digits", ""),
    "lm": ("data.path=my-text", TEXT),
    "shakespeare": ("data.path=stories.txt", TEXT),
    "tinystories": ("data.path=stories.txt", f"{TEXT} vars.tokenizer=bpe:300"),
    "finetune": (f"init_from={next(iter(HUB))}", PRETRAINED),
    "lm-pretrained": ("", PRETRAINED),
    "bst": ("", f"{TEXT} vars.tokenizer=bpe:300"),
    "stargraph": ("", SMALL),
    "triples": ("", "model.width=8"),
}


class Block(NamedTuple):
    reason: str
    """Why the block is not run, or an empty string if it is run."""
    language: str
    text: str

    @property
    def file(self):
        if self.language == "json":
            return "ds_config.json"
        named = re.match(r"# (\w+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def starts_a_program(self):
        """Whether following the block runs a script, or a command other than `--help`."""
        if self.reason or self.file or self.language == "text":
            return False
        if self.language == "sh":
            return bool(re.search(r"(?m)^(oarlock|python|torchrun) (?!.*--help)", self.text))
        return True


def blocks_of(text):
    blocks = [Block(*found) for found in BLOCK.findall(text)]
    assert len(re.findall(r"```|~~~", text)) == 2 * len(blocks), "A block is indented or unclosed."
    return blocks


def write_data():
    """Writes tiny stand-ins for the user's data, under the names that the manual uses."""
    draws = np.random.default_rng(0)
    words = "once upon a time they rowed home and were happy"
    stories = [" ".join(draws.choice(words.split(), 40)) + "." for _ in range(60)]
    for name in ("stories.txt", "my-text/notes.txt"):
        texts.save(name, "\n<|endoftext|>\n".join(stories))
    texts.save_documents("crawl/00.jsonl.zst", stories)
    texts.save_records("code.jsonl", [{"source": story} for story in stories])
    chats = [{"prompt": story[:9], "response": story[9:30]} for story in stories]
    texts.save_records("chats.jsonl", chats)
    for stem in ("train", "fineweb10B/fineweb_train_000001", "fineweb10B/fineweb_val_000000"):
        layout = "llm.c" if "/" in stem else "nanoGPT"
        texts.save_tokens(layout, [draws.integers(200, size=4000)], "uint16", stem)
    for split, size in (("train", 600), ("valid", 20), ("test", 20)):
        edges = draws.integers((930, 105, 930), (950, 108, 950), (size, 3))
        texts.save(f"my-graph/{split}.txt", "".join(f"Q{s}\tP{r}\tQ{t}\n" for s, r, t in edges))
    graphs.write_parquet(Path("edges/all.parquet"), draws.integers((99, 2, 99), size=(3000, 3)))
    for prefix in ("train", "t10k"):
        for name, shape in (("images-idx3", (120, 28, 28)), ("labels-idx1", (120,))):
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            values = draws.integers(10, size=shape, dtype=np.uint8).tobytes()
            texts.save(f"digits/{prefix}-{name}-ubyte", header + values)


def _run_script(arguments, overrides):
    oarlock.train = functools.partial(_with_overrides, oarlock.train, overrides)
    sys.argv = arguments
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_path(arguments[0], run_name="__main__")


def _with_overrides(train, overrides, *given, **settings):
    return train(*given, *overrides, **settings)


class Follower:
    """Carries out a page's code blocks in order. Without `runs`, it only parses their commands."""

    def __init__(self, runs):
        self._runs = runs
        self._port = str(free_port())
        # Each training is a step longer than the last, so that a resume has something to do.
        self._lengths = itertools.count(2)

    def follow(self, text, folder="examples/regression"):
        shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("runs"))
        os.chdir(folder)
        write_data()
        for name, family in HUB.items():
            if self._runs and name in text:
                hub_models.saved(family, name)  # A folder comes before the hub's model of its name.
        blocks = blocks_of(text)
        for number, block in enumerate(blocks):
            runs = self._runs and not block.reason
            name = block.file
            if block.language == "text":
                typed = re.search(r"(?m)^(\$ |oarlock |make |python |pip )", block.text)
                assert not typed, f"Commands belong in a block of sh:\n{block.text}"
            elif block.language == "sh":
                for line in block.text.replace("\\\n", " ").splitlines():
                    self._type(shlex.split(line.replace("8815", self._port), comments=True), runs)
            elif name:
                Path(name).write_text(block.text)
                uses = (name in later.text for later in blocks[number + 1 :])
                assert any(uses), f"No later block uses {name}."
            else:
                self._try_snippet(block, f"block_{number}", runs)

    def _try_snippet(self, block, stem, runs):
        suffixes = {"python": ".py", "yaml": ".yaml", "hocon": ".conf"}
        assert block.language in suffixes, f"Nothing runs a block of {block.language}."
        file = Path(stem + suffixes[block.language])
        file.write_text(block.text)
        program = ["python"] if block.language == "python" else ["oarlock", "train"]
        self._type([*program, file.name], runs)

    def _type(self, words, runs):
        match list(itertools.dropwhile(re.compile(r"[A-Z_]+=").match, words)):
            case []:
                pass
            case ["export", _] if not runs:
                pass
            case ["openssl", "req", *_, "-keyout", key, "-out", certificate] if not runs:
                Path(key).touch()
                Path(certificate).touch()
            case ["cd", folder]:
                os.chdir(folder)
            case ["make", target, *variables]:
                makefile = (ROOT / "Makefile").read_text()
                for start in (f"{target}:", *(f"{v.partition('=')[0]} ?=" for v in variables)):
                    assert f"\n{start}" in makefile, f"The Makefile has no {start}"
            case ["pip", "install", requirement]:
                project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                extras = re.fullmatch(r"\.\[(.*)\]", requirement)[1].split(",")
                assert set(extras) <= set(project["optional-dependencies"])
            case ["oarlock", *arguments]:
                self._oarlock(arguments, runs)
            case ["python", "-m", module, *_] if module.startswith("benchmarks."):
                assert importlib.util.find_spec(module)
            case ["python", script, *arguments]:
                compile(Path(script).read_text(), script, "exec")
                if runs:
                    on_ranks(1, _run_script, [script, *arguments], [self._length()])
            case ["torchrun", *arguments]:
                self._torchrun(arguments, runs)
            case _:
                raise AssertionError(f"Nothing runs `{shlex.join(words)}`.")

    def _length(self):
        return f"steps={next(self._lengths)}"

    def _torchrun(self, arguments, runs):
        parsed = parse_torchrun(arguments)
        if parsed.training_script == "oarlock":
            self._oarlock(parsed.training_script_args, runs=False)
        if runs:
            start = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
            words = [*start, *arguments, self._length()]
            subprocess.run(words, env=os.environ | OFFLINE, check=True, timeout=600)

    def _oarlock(self, arguments, runs):
        if "--help" in arguments:
            with (
                contextlib.redirect_stdout(io.StringIO()) as shown,
                contextlib.suppress(SystemExit),
            ):
                main(arguments)
            assert "usage: oarlock" in shown.getvalue()
            return
        name, *rest = (word for word in arguments if word != "&")
        parsed = build_parser(name).parse_intermixed_args(rest)
        if name in ("train", "check", "plan", "prepare", "reader"):
            target, overrides = split_target_and_overrides(parsed)
            load_settings(target, overrides)
            if name == "train":
                before, after = _tiny(target)
                rest = [*before, *rest, *after, self._length()]
        if runs and arguments[-1] == "&":
            started = Command(name, *rest, environment=OFFLINE)
            wait_until(lambda: self._port in started.stdout or started.status is not None, 300)
            assert started.status is None, started.stderr
        elif runs:
            print(f"$ oarlock {shlex.join([name, *rest])}")  # For the report of a failure.
            done = command(name, *rest, environment=OFFLINE)
            print(done.stdout, done.stderr)


def _tiny(target):
    if Path(target).is_file():
        extended = re.search(r"(?m)^extends\W+([\w-]+)$", Path(target).read_text())
        return [], _tiny(extended[1])[1] if extended else []
    before, after = TINY.get(target) or TINY.get(target.partition("-")[0], ("", ""))
    return before.split(), after.split()
