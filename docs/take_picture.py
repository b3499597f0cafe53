"""Trains two runs, and photographs their report as report.png. It needs Chromium on PATH.

Arguments are overrides for both runs, such as data.path=input.txt for a copy of the text.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import oarlock

RECIPE = "shakespeare-quick"
OVERRIDES = ["log.every=2", "evaluate.every=40", "checkpoint.every=80", *sys.argv[1:]]
WIDTH = 1100


def train(runs):
    adamw = ["optimizer.type=adamw", "optimizer.lr=8e-3"]
    oarlock.train(RECIPE, *OVERRIDES, *adamw, out=runs / "adamw").finish()
    for step in oarlock.train(RECIPE, *OVERRIDES, out=runs / "muon"):
        if step.number == 140:
            break
    resume = ["train", RECIPE, *OVERRIDES, "--nproc=2", f"--out={runs / 'muon'}"]
    subprocess.run([sys.executable, "-m", "oarlock", *resume], check=True)


def photograph(report):
    """From the top of the page to the end of the first chart."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": WIDTH, "height": 2000}, offline=True)
        tab.goto(report.as_uri())
        tab.wait_for_selector("body[aria-busy=false] .js-plotly-plot")
        chart = tab.locator(".js-plotly-plot").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": chart["y"] + chart["height"] + 20}
        tab.screenshot(path=Path(__file__).with_name("report.png"), clip=clip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runs = Path(folder)
        train(runs)
        oarlock.plot_runs(runs / "adamw", runs / "muon").save(runs / "report.html")
        photograph(runs / "report.html")
