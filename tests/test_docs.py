"""The docs and examples are those of today's code."""

import re
import runpy
import sys
from pathlib import Path

from support.processes import command, records

ROOT = Path(__file__).parent.parent


def test_generated_tables_are_up_to_date():
    tables = runpy.run_path(str(ROOT / "docs/write_tables.py"))
    for page in tables["TABLES"]:
        assert tables["rewritten"](page) == (ROOT / "docs" / page).read_text()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [(p, link) for p in pages for link in re.findall(r"\]\(([^)#:]+)[)#]", p.read_text())]
    assert links
    assert [(page, link) for page, link in links if not (page.parent / link).exists()] == []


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
