"""The report in a real browser: the Chromium on PATH."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.reports import write_run

from oarlock import plot_runs, plot_schedule

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# Markup for the page, for its template, and for Plotly's labels.
HOSTILE = (
    '"\'></script></pre><!--<img src=x onerror=alert(1)><a href="x">link</a><b>bold</b><br>'
    "&amp; {{ 7*7 }} %{x} $x^2$"
)
NAME = HOSTILE.replace("/", "")


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        missing = f"There is no browser on PATH. Install one of: {', '.join(BROWSERS)}."
        (pytest.fail if os.environ.get("OARLOCK_TESTS_NEED_BROWSER") else pytest.skip)(missing)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a file. Afterwards: it has asked for nothing else, and nothing has gone wrong."""
    context = browser.new_context(offline=True, viewport={"width": 1100, "height": 900})
    tab = context.new_page()
    opened = []
    asked = []
    troubles = []
    context.on("request", lambda request: asked.append(request.url))
    # What the page's own policy blocks is no request, but is an error here.
    tab.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    for kind in ("pageerror", "dialog", "websocket"):
        tab.on(kind, troubles.append)

    def open_file(file):
        opened.append(file.absolute().as_uri())
        tab.goto(opened[-1])
        return tab

    yield open_file
    context.close()
    assert [url for url in asked if not url.startswith(("data:", "blob:"))] == opened
    assert troubles == []


def settled(tab):
    tab.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    tab.wait_for_selector("body[aria-busy=false]", timeout=60_000)
    return tab


def traces(plot):
    settled(plot.page)
    return plot.evaluate("plot => plot.data.map(({ x, y, meta }) => ({ x, y, ...meta }))")


def layout(plot, axis):
    settled(plot.page)
    return plot.evaluate("(plot, axis) => plot.layout[axis]", axis)


def point_at(mark):
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    settled(mark.page).mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return mark.page.locator("#tip")


def test_curves_draw_and_respond(show):
    records = [{"step": n, "loss": 2 + n % 2 / 10, "seconds/compute": 0.01} for n in range(1, 9001)]
    records[4320]["loss"] = 7.5
    records[6999]["loss"] = None
    events = [{"event": "start", "step": 0}, {"event": "checkpoint", "step": 2000}]
    events += [{"event": "start", "step": 2000}, {"event": "skipped", "step": 7000}]
    outputs = {"story-00000010.txt": "Early", "story-00000020.txt": "Late"}
    outputs["picture-00000020.png"] = Image.new("RGB", (8, 8), "red")
    write_run("runs/long", records, events, {"seed": 1}, outputs)
    write_run("runs/short", [{"step": 100, "loss": 3}, {"step": 3000, "loss": 2.5}])
    tab = settled(show(plot_runs("runs").save("report.html")))
    loss, seconds = tab.locator(".plot").all()
    widths = loss.locator("path.js-line").evaluate_all("all => all.map(l => l.getBBox().width)")
    assert sorted(width > 900 for width in widths) == [False, True, True]
    marks = {trace["mark"]: trace["x"] for trace in traces(loss) if "mark" in trace}
    assert marks == {"checkpoint": [2000], "restart": [2000], "skipped": [7000], "bad": [7000]}

    expect(point_at(loss.locator(".xy2 .point").last)).to_contain_text("Not finite at step 7,000")
    line = loss.locator("path.js-line").first.bounding_box()
    spike = line["x"] + line["width"] * 4321 / 9000
    tab.mouse.move(spike + 3, line["y"] + 2)
    expect(tab.locator("#tip")).to_have_text("long7.5step 4,321")

    tab.mouse.move(spike - 100, line["y"] + 100)
    tab.mouse.down()
    tab.mouse.move(spike + 100, line["y"] + 100, steps=3)
    tab.mouse.up()
    expect(tab.locator("#reset")).to_be_visible()
    left, right = layout(seconds, "xaxis")["range"]
    assert 3000 < left < 4321 < right < 5500
    tab.mouse.dblclick(spike, line["y"] + 100, delay=20)
    expect(tab.locator("#reset")).to_be_hidden()
    assert layout(seconds, "xaxis")["range"][1] > 9000

    assert max(max(trace["y"]) for trace in traces(loss) if trace.get("layer") == 1) == 3
    tab.locator(".switch", has_text="short").click()
    tab.locator("#smoothing").fill("0")
    tab.locator("[data-mark=checkpoint]").click()
    tab.locator("#axis").select_option("time")
    tab.locator(".log").first.click()
    (curve,) = [trace for trace in traces(loss) if "curve" in trace]
    assert (curve["x"][-1], max(curve["y"])) == (pytest.approx(90), 7.5)
    assert "checkpoint" not in [trace.get("mark") for trace in traces(loss)]
    assert layout(loss, "yaxis")["type"] == "log"

    assert tab.locator(".sample img").evaluate("image => image.naturalWidth") == 8
    expect(tab.locator("samp:visible")).to_have_text("Late")
    tab.locator(".sample input").fill("0")
    expect(tab.locator("samp:visible")).to_have_text("Early")


def test_hostile_text_stays_text(show):
    records = [{"step": 1, HOSTILE: 2}, {"step": 1, "split": HOSTILE, HOSTILE: 1}]
    records += [
        {"step": 1, "split": "validation", HOSTILE: 1},
        {"step": 2, f"seconds/{HOSTILE}": 1},
    ]
    events = [{"event": HOSTILE, "step": 1}, {"event": "failure", "step": 1, "message": HOSTILE}]
    write_run(NAME, records, events, {HOSTILE: HOSTILE}, {"story-00000001.txt": HOSTILE})
    Path(NAME, "origin/0001").mkdir(parents=True)
    Path(NAME, "origin/0001/origin.json").write_text(json.dumps({"command": HOSTILE}))
    tab = settled(show(plot_runs(NAME, write_run("plain", records)).save("report.html")))
    expect(tab.locator("section:not(#settings)")).to_have_count(8)
    for section in tab.locator("section:not(#settings)").all():
        expect(section).to_contain_text(HOSTILE)
    expect(tab.locator(".switch").first).to_have_text(NAME)
    tip = point_at(tab.locator(".xy2 .point").first)
    expect(tip).to_contain_text(f"{NAME}, {HOSTILE}")
    expect(tip).to_contain_text(f"Failure at step 1: {HOSTILE}")
    assert tab.locator("img, a:not(nav a), br, b:text-is('bold')").count() == 0

    # Only a saved image has Plotly draw such text. Its labels are read off the same figure.
    tab.evaluate("""() => {
        const download = Plotly.downloadImage;
        Plotly.downloadImage = (figure, options) => download((window.saved = figure), options);
    }""")
    with tab.expect_download() as download:
        tab.locator(".save").first.click()
    assert Image.open(download.value.path()).size == (1920, 1040)
    tab.evaluate("""async () => {
        const plot = Object.assign(document.createElement("div"), { id: "saved" });
        await Plotly.newPlot(document.body.appendChild(plot), saved, { staticPlot: true });
    }""")
    expect(tab.locator("#saved .gtitle")).to_have_text(HOSTILE)
    expect(tab.locator("#saved .legendtext").first).to_have_text(f"{NAME}, train")

    tab.evaluate("document.querySelector('#saved').remove()")
    tab.set_viewport_size({"width": 360, "height": 700})
    assert settled(tab).evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.long
def test_schedules_and_runs_draw_in_a_notebooks_frame(show):
    page = plot_schedule("warmup_cosine", "constant", steps=100, lr=0.5, names=[HOSTILE, "flat"])
    report = plot_runs(write_run("run", [{"step": 1, "loss": 2}]))
    Path("notebook.html").write_text(page._repr_html_() + report._repr_html_(), "utf-8")
    frame, below = (
        one.content_frame for one in show(Path("notebook.html")).locator("iframe").all()
    )
    expect(frame.locator("path.js-line")).to_have_count(2, timeout=60_000)
    expect(frame.locator(".switch")).to_have_text([HOSTILE, "flat"])
    assert frame.locator(".plot").evaluate("plot => plot.data[0].y[5]") == 0.5
    assert frame.locator("html").evaluate("page => page.scrollHeight <= innerHeight")
    below.locator(".plot").scroll_into_view_if_needed()
    expect(below.locator(".point")).to_have_count(1, timeout=60_000)
    below.get_by_role("link", name="Settings").click()
    expect(below.locator("#settings")).to_be_in_viewport()
