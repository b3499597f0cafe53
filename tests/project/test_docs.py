"""The manual is that of today's code: its blocks run, and what its text names exists."""

import functools
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest
from support.manual import BLOCK, PAGES, ROOT, Follower, blocks_of
from support.marks import long
from support.processes import command, events, records

import oarlock
from oarlock.cli import COMMANDS, build_parser
from oarlock.settings.reading.sources import recipe_names
from oarlock.settings.schema import Settings
from oarlock.settings.schema.base import Section
from oarlock.settings.schema.errors import nested_section

BLOCKS = {name: blocks_of(page.read_text()) for name, page in PAGES.items()}
RUNNABLE = [name for name in PAGES if any(block.starts_a_program for block in BLOCKS[name])]
# The other runnable pages are followed only among the long tests.
QUICK = ("quickstart", "concepts", "model-and-task", "data", "checkpoints", "reference/tasks")
# Each of these is followed by a test of its own below.
APART = ("README", "porting", "reference/logging")
# The examples on these pages run something other than training.
WITHOUT_TRAINING = (
    "check-and-plan",
    "reference/datasets",
    "reference/language-models",
    "reference/optimizers",
)
# The scripts whose flags a page may name, besides those of the oarlock command.
SCRIPTS = {"reference/benchmarks": "benchmarks/**/*.py", "reference/gpu": "acceptance/gpu/*.py"}
# Of the bare command, and of other programs.
OTHER_FLAGS = {"--version", "--local_rank", "--num_gpus"}


def follow(name, runs):
    folder = "." if name == "README" else "examples/regression"
    Follower(runs).follow(PAGES[name].read_text(), folder)


@pytest.mark.parametrize("name", [name for name in PAGES if BLOCKS[name]])
def test_every_block_is_understood(name):
    follow(name, runs=False)


@pytest.mark.parametrize("name", [n if n in QUICK else long(n) for n in RUNNABLE if n not in APART])
def test_a_page_can_be_followed(name):
    follow(name, runs=True)
    assert list(Path("runs").glob("*/metrics.jsonl")) or name in WITHOUT_TRAINING


def test_the_readme_can_be_followed(tmp_path):
    follow("README", runs=True)
    assert len((tmp_path / "train.py").read_text().splitlines()) <= 25
    starts = events(tmp_path / "runs/train", "start")
    assert [(start["step"], start["ranks"]) for start in starts] == [(0, 1), (2, 2)]
    assert Path("runs/run/report.html").exists()


@pytest.mark.long
def test_both_scripts_of_the_porting_guide_train():
    follow("porting", runs=True)
    assert Path("checkpoint.pt").exists()
    assert records("runs/after", "validation")


def test_the_tracker_of_the_logging_page_gets_the_loss():
    follow("reference/logging", runs=True)
    (record,) = records("runs/run", "train")
    assert Path("runs/run/trackers/lines.txt").read_text() == f"2 {record['loss']}\n"


@pytest.mark.parametrize(
    ("block", "error"),
    [
        ("```sh\nfrobnicate\n```", "Nothing runs"),
        ("```rust\nfn main() {}\n```", "Nothing runs"),
        ("```text\noarlock train run.yaml\n```", "belong in a block of sh"),
        ("```python\n# unused.py\n```", "No later block"),
        ("- ```sh\n  make test\n  ```", "indented"),
        ("```sh\nmake coffee\n```", "has no coffee"),
        ("```python\nimport oarlock.oars\n```", "oarlock.oars"),
        ("```yaml\nextends: run.yaml\nmodel: {oars: 2}\n```", "oars"),
        ("<!-- not run: why -->\n```sh\noarlock train run.yaml mesh.oars=2\n```", "mesh.oars"),
        ("<!-- not run: why -->\n```sh\noarlock train run.yaml --oars\n```", "--oars"),
    ],
)
def test_a_wrong_or_unknown_block_fails(block, error):
    with pytest.raises((AssertionError, oarlock.OarlockError), match=error):
        Follower(runs=True).follow(block)


def test_generated_parts_are_up_to_date():
    rewritten = runpy.run_path(str(ROOT / "docs/write_tables.py"))["rewritten"]
    stale = [page.name for page in PAGES.values() if rewritten(page) != page.read_text()]
    assert stale == [], "Run python docs/write_tables.py."


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", [*PAGES, "CHANGELOG"])
def test_links_lead_somewhere(name):
    page = PAGES.get(name, ROOT / "CHANGELOG.md")
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_every_page_is_listed():
    readme = prose(PAGES["README"])
    index = prose(PAGES["reference/index"])
    unlisted = []
    for name, page in PAGES.items():
        is_in_index = name.startswith("reference/") and f"({page.name})" in index
        if not is_in_index and f"(docs/{name}.md)" not in readme:
            unlisted.append(name)
    assert unlisted == ["README"]


def test_every_recipe_is_listed():
    recipes = prose(PAGES["recipes"])
    assert [name for name in recipe_names() if f"`{name}`" not in recipes] == []


def is_a_key(parts, section=Settings):
    """Returns whether the schema has this key. Any key counts inside a `type` block or `vars`."""
    if not parts or not (section and issubclass(section, Section)):
        return True
    field = section.model_fields.get(parts[0])
    if field is None:
        return section.model_config.get("extra") == "allow"
    return is_a_key(parts[1 + (field.default in ([], {})) :], nested_section(field.annotation))


def exists(code, flags):
    """Returns False for a setting, flag, Python name, make target or file that does not exist."""
    if found := re.match(r"oarlock(\.\w+)+(:\w+)?", code):
        try:
            return "NAME" in code or pkgutil.resolve_name(found[0]) is not None
        except (ImportError, AttributeError):
            return False
    if found := re.match(r"step\.(\w+)", code):
        return f"| `{found[1]}" in prose(PAGES["reference/python-api"]).partition("### `Step`")[2]
    if found := re.match(r"make ([\w-]+)", code):
        return f"\n{found[1]}:" in (ROOT / "Makefile").read_text()
    if re.fullmatch(r"\w+/[\w/]+\.py", code):
        return any((base / code).exists() for base in (ROOT, ROOT / "src/oarlock"))
    if re.match(r"oarlock |--", code):
        return set(re.findall(r"--[\w-]+", code)) <= flags
    found = re.fullmatch(r"(\w+(?:\.\w+)+)([=:].*)?", code)
    parts = found[1].split(".") if found else [""]
    return parts[0] not in Settings.model_fields or is_a_key(parts)


@functools.cache
def help_of_all_commands():
    return "".join(build_parser(name).format_help() for name in COMMANDS)


@pytest.mark.parametrize("name", PAGES)
def test_the_text_names_only_what_exists(name):
    helps = help_of_all_commands()
    if name in SCRIPTS:
        helps += "".join(file.read_text() for file in ROOT.glob(SCRIPTS[name]))
    flags = set(re.findall(r"--[\w-]+", helps)) | OTHER_FLAGS
    assert not any(exists(code, flags) for code in ("mesh.oars=2", "--oars", "oarlock.Oar"))
    named = set(re.findall(r"`([^`\n]+)`", prose(PAGES[name])))
    assert sorted(code for code in named if not exists(code, flags)) == []


@pytest.mark.long
def test_the_example_learns_from_its_settings():
    command("train", ROOT / "examples/regression/run.yaml", "steps=300")
    assert records("runs/run", "validation")[-1]["loss"] < 0.1


def test_the_example_script_stops_early(monkeypatch):
    script = ROOT / "examples/regression/script.py"
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script)])
    step = runpy.run_path(str(script))["step"]
    assert step.number < step.steps
    assert records("runs/script")[-1] == step.validation
