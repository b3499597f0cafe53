"use strict";
// Draws the report's charts with Plotly, and connects the page's controls.
//
// Names and messages from a run are only ever inserted as text nodes, never as HTML. Plotly
// interprets markup in its labels, so it is not given any such text. The one exception is a chart
// that is saved as an image, whose labels are escaped by `literal`.

const MARKS = {
  checkpoint: { glyph: "▼", symbol: "triangle-down", size: 7 },
  skipped: { glyph: "○", symbol: "circle-open", size: 7 },
  slow: { glyph: "◇", symbol: "diamond-open", size: 7 },
  other: { glyph: "□", symbol: "square-open", size: 6 },
  stop: { glyph: "■", symbol: "square", size: 7 },
  rollback: { glyph: "◀", symbol: "triangle-left", size: 10, dash: "dot" },
  restart: { glyph: "▶", symbol: "triangle-right", size: 10, dash: "dash" },
  failure: { glyph: "★", symbol: "star", size: 10 },
  bad: { glyph: "✕", symbol: "x-thin", size: 7, dash: "solid" },
};
const RED = "#e5372b";
const SPLIT_COLOURS = ["#e8710a", "#12a074", "#a24bd6", "#d8418c", "#0aa2c4", "#9a8a10"];
const SPLIT_DASHES = ["4px,3px", "1.5px,3px", "10px,3px", "8px,3px,1.5px,3px"];
const MARGIN = { l: 58, r: 14, t: 4, b: 28 };
const REACH = 6; // Pixels, within which the pointer is on a mark or a spike.

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const on = (selector, type, act) =>
  all(selector).forEach((node) => node.addEventListener(type, () => act(node)));
const literal = (text) => text.replace(/[&<>$%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

let runs, charts;
const view = { range: null, smoothing: 0.5, byTime: false, hidden: new Set(), unmarked: new Set() };

// Numbers

/** Returns the first index in the sorted `xs` whose value is not below `x`. */
function placeOf(xs, x) {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

const least = (items, cost) =>
  items.reduce((best, item) => (cost(item) < cost(best) ? item : best), items[0]);

function timeUnit() {
  const longest = Math.max(...runs.map((run) => run.clock?.y.at(-1) ?? 0));
  return longest > 7200 ? [3600, " h"] : longest > 180 ? [60, " min"] : [1, " s"];
}

/** Returns the x coordinates of a run's steps: the steps themselves, or their times. */
function along(run, steps) {
  if (!view.byTime) return steps;
  const [{ x, y }, [unit]] = [run.clock, timeUnit()];
  return steps.map((step) => {
    const at = Math.min(Math.max(placeOf(x, step), 1), x.length - 1);
    return (y[at - 1] + ((y[at] - y[at - 1]) * (step - x[at - 1])) / (x[at] - x[at - 1])) / unit;
  });
}

const isShown = (run) => !view.hidden.has(run.number) && (!view.byTime || run.clock);

function axisRange() {
  if (view.range) return view.range;
  const ends = runs.filter(isShown).map((run) => along(run, [run.lastStep])[0]);
  const end = Math.max(0, ...ends) || 1;
  return [-0.012 * end, 1.012 * end];
}

/** Returns the index range of `xs` in view, plus one on each side so that lines reach the edges. */
function inView(xs, [left, right]) {
  return [Math.max(placeOf(xs, left) - 1, 0), Math.min(placeOf(xs, right) + 1, xs.length)];
}

/**
 * Returns the curve smoothed by a weighted moving average, or null if there is nothing to smooth.
 * The window is centred, so the result has no lag. Its width is a fraction of the points in view,
 * so zooming in shows more detail.
 */
function smoothed(run, curve, range, isLog) {
  const source = curve.means ?? curve;
  const levels = isLog ? source.y.map((y) => (y > 0 ? Math.log(y) : null)) : source.y;
  const xs = along(run, source.x);
  const [first, stop] = inView(xs, range);
  const widest = Math.floor((stop - first) * 0.06 * view.smoothing ** 2);
  if (!widest && !(curve.means && view.smoothing)) return null;
  const y = levels.slice(first, stop).map((value, offset) => {
    const at = first + offset;
    const reach = Math.min(widest, at);
    let [total, weights] = [0, 0];
    for (let other = at - reach; other <= at + reach; other++) {
      const weight = levels[other] == null ? 0 : reach + 1 - Math.abs(other - at);
      total += weight && weight * levels[other];
      weights += weight;
    }
    return value === null ? null : isLog ? Math.exp(total / weights) : total / weights;
  });
  const x = xs.slice(first, stop);
  // `curve.means` omits buckets that have no finite value. Insert nulls to break the line there.
  const gaps = curve.means
    ? along(
        run,
        curve.x.filter((_, at) => curve.y[at] === null),
      )
    : [];
  for (const gap of gaps.filter((gap) => gap > x[0] && gap < x.at(-1))) {
    const at = placeOf(x, gap);
    x.splice(at, 0, gap);
    y.splice(at, 0, null);
  }
  return { x, y };
}

function scaleOf(chart) {
  if (chart.unit === "share") return [0.01, "%"];
  if (chart.unit !== "bytes") return [1, ""];
  const most = Math.max(...chart.curves.map((curve) => Math.max(...curve.y)));
  return most >= 2 ** 30 ? [2 ** 30, " GiB"] : [2 ** 20, " MiB"];
}

function spelt(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e12)) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString(
    "en",
    size < 1e4 ? { maximumSignificantDigits: 5 } : { maximumFractionDigits: 0 },
  );
}

// Charts

// Each validation set has its own colour in a chart of one run, and its own dashes in any chart.
const styleOf = (styles, chart, curve) =>
  styles[chart.splits.filter((split) => split !== "train").indexOf(curve.split) % styles.length];

function colourOf(chart, curve) {
  const isSecond = runs.length === 1 && curve.split !== "train" && chart.splits.length > 1;
  return isSecond ? styleOf(SPLIT_COLOURS, chart, curve) : runs[curve.run].colour;
}

function labelOf(chart, curve) {
  const split = chart.splits.length > 1 || curve.split !== "train" ? curve.split : "";
  return [runs.length > 1 || !split ? runs[curve.run].name : "", split].filter(Boolean).join(", ");
}

const shownCurves = (chart) => chart.curves.filter((curve) => isShown(runs[curve.run]));
const isDashed = (chart, curve) => curve.split !== "train" && chart.splits.length > 1;

function curveTraces(chart, curve, range) {
  const [run, [scale], color] = [runs[curve.run], scaleOf(chart), colourOf(chart, curve)];
  const scaled = (ys) => ys.map((y) => (y === null ? null : y / scale));
  const xs = along(run, curve.x);
  const [first, stop] = inView(xs, range);
  const y = scaled(curve.y.slice(first, stop));
  const isTraining = curve.split === "train";
  const smooth = chart.smooth && isTraining && smoothed(run, curve, range, chart.log);
  const dot = isTraining ? (y.length <= 30 ? 4 : 0) : y.length <= 60 ? 7 : 0;
  // A point between two gaps has no line to show it.
  const size = y.map((_, at) => dot || (y[at - 1] == null && y[at + 1] == null ? 4 : 0));
  const dash = isDashed(chart, curve) ? styleOf(SPLIT_DASHES, chart, curve) : "solid";
  const raw = {
    x: xs.slice(first, stop),
    y,
    mode: size.some(Boolean) ? "lines+markers" : "lines",
    line: { color, dash, width: smooth ? 1 : 1.7, simplify: false },
    marker: { color, size, opacity: 1, line: { width: 0 } },
    opacity: smooth ? 0.3 : 1,
    meta: { layer: smooth ? 0 : isTraining ? 1 : 2, curve: chart.curves.indexOf(curve) },
  };
  const line = { color, width: 1.9, simplify: false };
  const meta = { ...raw.meta, layer: 1 };
  return smooth ? [raw, { x: smooth.x, y: scaled(smooth.y), mode: "lines", line, meta }] : [raw];
}

/** Returns a chart's marks for events and non-finite values, each with its x coordinate `at`. */
function marksOn(chart) {
  const curves = shownCurves(chart);
  const isWanted = ({ kind }) =>
    !view.unmarked.has(kind) && (kind !== "checkpoint" || chart.checkpoints);
  const events = [...new Set(curves.map((curve) => runs[curve.run]))].flatMap((run) =>
    run.marks.filter(isWanted).map((mark) => ({ ...mark, run })),
  );
  const bad = curves.flatMap((curve) =>
    curve.bad.x.map((x, at) => {
      const more =
        curve.bad.count[at] > 1 ? `, and in ${spelt(curve.bad.count[at] - 1)} more records` : "";
      const text = `Not finite at step ${spelt(x)}${more} (${curve.split})`;
      return { kind: "bad", x, text, run: runs[curve.run] };
    }),
  );
  return [...events, ...bad].map((mark) => ({ ...mark, at: along(mark.run, [mark.x])[0] }));
}

const markColour = ({ kind, run }, faint) =>
  runs.length > 1 ? run.colour : ["bad", "failure"].includes(kind) ? RED : faint;

/** Marks stand in a strip above the curves. Up to five runs have a row each for checkpoints. */
const rowOf = ({ kind, run }) => (kind === "checkpoint" ? 1.3 + (run.number % 5) * 0.7 : 0);

function markTraces(marks, faint) {
  return Object.entries(MARKS).flatMap(([kind, { symbol, size }]) => {
    const these = marks.filter((mark) => mark.kind === kind);
    if (!these.length) return [];
    const color = these.map((mark) => markColour(mark, faint));
    const trace = {
      x: these.map((mark) => mark.at),
      y: these.map(rowOf),
      yaxis: "y2",
      mode: "markers",
      marker: { symbol, size, color, line: { color, width: kind === "bad" ? 1.8 : 0.6 } },
      opacity: kind === "checkpoint" ? 0.6 : 1,
      meta: { mark: kind },
    };
    return [trace];
  });
}

/** Returns the marks' vertical lines. Close marks share one, as many would hide the curves. */
function markLines(marks, faint, top, [left, right]) {
  const kept = Object.keys(MARKS).flatMap((kind) =>
    marks
      .filter((mark) => mark.kind === kind && MARKS[kind].dash)
      .sort((a, b) => a.at - b.at)
      .filter((mark, n, alike) => !n || mark.at - alike[n - 1].at > 0.03 * (right - left)),
  );
  return kept.map((mark) => ({
    type: "line",
    layer: "below",
    ...{ x0: mark.at, x1: mark.at, yref: "paper", y0: 0, y1: top },
    line: {
      color: mark.kind === "bad" ? RED : markColour(mark, faint),
      width: 1,
      dash: MARKS[mark.kind].dash,
    },
    opacity: 0.5,
  }));
}

/** Over one to three decades Plotly would label every digit. This asks for 1, 2 and 5. */
function logTicks(chart, traces) {
  const levels = chart.range ?? traces.flatMap(({ y }) => y.filter((y) => y > 0).map(Math.log10));
  const decades = least(levels, (level) => -level) - least(levels, (level) => level);
  return decades > 0.8 && decades < 3 ? "D2" : undefined;
}

function figureOf(chart, height, { faint, line }) {
  const [range, marks] = [axisRange(), marksOn(chart)];
  const curves = shownCurves(chart).flatMap((curve) => curveTraces(chart, curve, range));
  curves.sort((a, b) => a.meta.layer - b.meta.layer);
  const rows = [Math.min(...marks.map(rowOf), 9) - 0.8, Math.max(...marks.map(rowOf), 0) + 0.6];
  const top = marks.length ? 1 - (10 * (rows[1] - rows[0])) / (height - MARGIN.t - MARGIN.b) : 1;
  const axis = { gridcolor: line, linecolor: line, zeroline: false, ticklabelstandoff: 5 };
  const isTiny = curves.every((trace) => trace.y.every((y) => Math.abs(y) < 0.01));
  const layout = {
    margin: MARGIN,
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: faint },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: false,
    // On a touch screen, dragging has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...axis,
      range: [...range],
      showgrid: false,
      showline: true,
      ticksuffix: view.byTime ? timeUnit()[1] : "",
    },
    yaxis: {
      ...axis,
      ...(chart.range ? { range: [...chart.range] } : { autorange: true }),
      type: chart.log ? "log" : "linear",
      rangemode: chart.fromZero && !view.range ? "tozero" : "normal",
      domain: [0, top],
      nticks: 7,
      dtick: chart.log ? logTicks(chart, curves) : undefined,
      ticksuffix: scaleOf(chart)[1],
      exponentformat: isTiny || chart.log ? "e" : "SI",
      minorloglabels: "complete",
    },
    yaxis2: { domain: [Math.min(top, 0.999), 1], range: rows, visible: false, fixedrange: true },
    shapes: markLines(marks, faint, top, range),
  };
  return { data: [...curves, ...markTraces(marks, faint)], layout, marks };
}

async function draw(chart) {
  const style = getComputedStyle(document.body);
  const [faint, line] = ["--faint", "--line"].map((name) => style.getPropertyValue(name).trim());
  const { data, layout, marks } = figureOf(chart, chart.plot.clientHeight, { faint, line });
  const isNew = !chart.marks;
  Object.assign(chart, { marks, isStale: false });
  const size = { width: chart.plot.clientWidth, height: chart.plot.clientHeight };
  const config = {
    displayModeBar: false,
    doubleClick: false,
    showTips: false,
    showAxisRangeEntryBoxes: false,
  };
  await Plotly.react(chart.plot, data, { ...layout, ...size }, config);
  if (!isNew) return;
  // The browser's own count of clicks serves, because Plotly's misses one on a busy page.
  const resetAtRelease = ({ detail }) => {
    if (detail === 2) addEventListener("mouseup", () => zoom(null), { once: true });
  };
  chart.plot.addEventListener("mousedown", resetAtRelease, true);
  chart.plot.on("plotly_relayout", (change) => {
    const ends = (axis) => `${axis}.range[0]` in change || `${axis}.range[1]` in change;
    if (!ends("xaxis") && !ends("yaxis")) return;
    if (ends("yaxis")) chart.range = [...chart.plot.layout.yaxis.range];
    zoom([...chart.plot.layout.xaxis.range]);
  });
}

let frame;

/** Redraws one stale chart a frame. Charts after the 24th wait until they are near the screen. */
function drawStale() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(async () => {
    const stale = charts.filter(
      (chart) => chart.isStale && !chart.node.closest("[hidden], details:not([open])"),
    );
    const next = stale.find((chart) => chart.isNear) ?? (charts.indexOf(stale[0]) < 24 && stale[0]);
    document.body.ariaBusy = Boolean(next);
    if (!next) return;
    await draw(next);
    drawStale();
  });
  document.body.ariaBusy = true;
}

function redraw(some = charts) {
  some.forEach((chart) => (chart.isStale = true));
  drawStale();
}

function zoom(range) {
  view.range = range;
  if (!range) charts.forEach((chart) => (chart.range = undefined));
  one("#reset").hidden = !range;
  redraw();
}

function save(chart) {
  const { data, layout } = figureOf(chart, 480, { faint: "#475467", line: "#e3e6ec" });
  for (const trace of data) {
    trace.showlegend = trace.meta.layer > 0;
    if (trace.showlegend) trace.name = literal(labelOf(chart, chart.curves[trace.meta.curve]));
  }
  Object.assign(layout, {
    title: { text: literal(chart.title), x: 0.02 },
    margin: { l: 70, r: 20, t: 50, b: 55 },
    paper_bgcolor: "#fff",
    showlegend: true,
  });
  layout.font.size = 13;
  layout.xaxis.title = { text: view.byTime ? "Time" : "Step" };
  const filename = chart.name.replace(/[^\w.-]+/g, "-");
  Plotly.downloadImage(
    { data, layout },
    { format: "png", width: 960, height: 520, scale: 2, filename },
  );
}

// The pointer

const tip = one("#tip");
const cursor = document.body.appendChild(
  Object.assign(element("div", ""), { id: "cursor", hidden: true }),
);
const hideTip = () => (tip.hidden = cursor.hidden = true);

function swatch(colour) {
  const node = element("i", "swatch");
  node.style.background = colour;
  return node;
}

/**
 * Returns each curve's point at the pointer's `x`. If some point lies within `reach` of `x`, the
 * pointer first snaps to the closest such point, which makes a narrow spike easy to hit.
 */
function pointed(chart, x, reach, distanceInY) {
  const around = shownCurves(chart).map((curve) => {
    const xs = along(runs[curve.run], curve.x);
    const isBeside =
      x > xs.at(-1) + 5 * reach || (x < xs[0] - 5 * reach && curve.split === "train");
    const [first, stop] = isBeside ? [0, 0] : inView(xs, [x - reach, x + reach]);
    return xs
      .slice(first, stop)
      .map((at, n) => ({ curve, at, step: curve.x[first + n], y: curve.y[first + n] }));
  });
  const within = around.flat().filter(({ at, y }) => y !== null && Math.abs(at - x) <= reach);
  const snapped =
    least(within, ({ at, y }) => Math.hypot((REACH * (at - x)) / reach, distanceInY(y)))?.at ?? x;
  return around.flatMap((points) => least(points, ({ at }) => Math.abs(at - snapped)) ?? []);
}

function showTip(chart, event) {
  const box = chart.plot.getBoundingClientRect();
  const width = box.width - MARGIN.l - MARGIN.r;
  const share = (event.clientX - box.left - MARGIN.l) / width;
  if (
    !chart.plot.layout ||
    event.buttons > (event.pointerType === "touch") ||
    share < 0 ||
    share > 1
  )
    return hideTip();
  const { xaxis, yaxis } = chart.plot.layout;
  const [[left, right], [low, high], [scale, unit]] = [xaxis.range, yaxis.range, scaleOf(chart)];
  const [x, reach] = [left + share * (right - left), (REACH * (right - left)) / width];
  const height = (box.height - MARGIN.t - MARGIN.b) * yaxis.domain[1];
  const distanceInY = (y) => {
    const level = ((chart.log ? Math.log10(y / scale) : y / scale) - low) / (high - low);
    return Math.min(Math.abs(box.bottom - MARGIN.b - level * height - event.clientY) || 0, 1e5);
  };
  const points = pointed(chart, x, reach, distanceInY)
    .sort((a, b) => distanceInY(a.y) - distanceInY(b.y))
    .slice(0, 12)
    .sort((a, b) => b.y - a.y);
  const rows = points.map(({ curve, step, y }) => {
    const value = element("b", "", y === null ? "not finite" : spelt(y / scale) + unit);
    const label = element("bdi", "", labelOf(chart, curve));
    return element(
      "p",
      "",
      swatch(colourOf(chart, curve)),
      label,
      value,
      element("small", "", `step ${spelt(step)}`),
    );
  });
  const near = chart.marks.filter((mark) => Math.abs(mark.at - x) <= reach);
  near.sort(
    (a, b) =>
      (a.kind === "checkpoint") - (b.kind === "checkpoint") ||
      Math.abs(a.at - x) - Math.abs(b.at - x),
  );
  const notes = near.slice(0, 5).map((mark) => {
    const glyph = element("i", "glyph", MARKS[mark.kind].glyph);
    glyph.style.color = markColour(mark, "inherit");
    return element("p", "faint", glyph, element("bdi", "", mark.text));
  });
  tip.replaceChildren(...rows, ...notes);
  tip.hidden = cursor.hidden = !tip.childElementCount;
  tip.style.left = 0;
  const [after, before] = [event.clientX + 16, event.clientX - 16 - tip.offsetWidth];
  tip.style.left = `${after + tip.offsetWidth < document.body.clientWidth ? after : Math.max(before, 4)}px`;
  tip.style.top = `${Math.max(Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4), 4)}px`;
  Object.assign(cursor.style, {
    left: `${event.clientX}px`,
    top: `${box.top + MARGIN.t}px`,
    height: `${box.height - MARGIN.t - MARGIN.b}px`,
  });
}

// Controls

function toggle(set, item) {
  if (!set.delete(item)) set.add(item);
  return !set.has(item);
}

function showRuns() {
  for (const node of all("[data-run]")) {
    const isOff = view.hidden.has(Number(node.dataset.run));
    if (node.matches(".of-run")) node.hidden = isOff;
    else node.classList.toggle("is-off", isOff);
    if (node.matches(".switch")) node.ariaPressed = !isOff;
  }
  redraw();
}

function filterCharts(text) {
  const words = text.toLowerCase().split(/\s+/);
  for (const { node, name, title } of charts) {
    node.hidden = !words.every((word) => `${name} ${title}`.toLowerCase().includes(word));
  }
  for (const group of all(".group")) {
    group.hidden = !one(".chart:not([hidden])", group);
    group.open ||= Boolean(text) && !group.hidden;
  }
  drawStale();
}

function connectControls() {
  on(".switch", "click", (node) => {
    toggle(view.hidden, Number(node.dataset.run));
    showRuns();
  });
  on(".switch", "dblclick", (node) => {
    const others = runs
      .map((run) => run.number)
      .filter((number) => number !== Number(node.dataset.run));
    view.hidden = new Set(others.every((number) => view.hidden.has(number)) ? [] : others);
    showRuns();
  });
  on("[data-mark]", "click", (node) => {
    node.ariaPressed = toggle(view.unmarked, node.dataset.mark);
    redraw();
  });
  on("#smoothing", "input", (node) => {
    view.smoothing = node.valueAsNumber;
    redraw(charts.filter((chart) => chart.smooth));
  });
  on("#axis", "change", (node) => {
    view.byTime = node.value === "time";
    zoom(null);
  });
  on("#filter", "input", (node) => filterCharts(node.value));
  on("#reset", "click", () => zoom(null));
  on(".group", "toggle", drawStale);
  // In a notebook's frame, a link to "#curves" would load the notebook's own address.
  one("nav")?.addEventListener("click", (event) => {
    if (!event.target.hash || location.protocol !== "about:") return;
    event.preventDefault();
    one(event.target.hash).scrollIntoView();
  });
  addEventListener("scroll", hideTip);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw());
}

function connectChart(chart, node) {
  const splits = [...new Set(chart.curves.map((curve) => curve.split))];
  Object.assign(chart, { node, splits, plot: one(".plot", node), isStale: true });
  for (const split of splits.length > 1 || splits[0] !== "train" ? splits : []) {
    const curve = chart.curves.find((curve) => curve.split === split);
    const stroke = element("i", "");
    const broken = styleOf(["dashed", "dotted"], chart, curve);
    stroke.style.borderTopStyle = isDashed(chart, curve) ? broken : "solid";
    if (runs.length === 1) stroke.style.color = colourOf(chart, curve);
    one(".splits", node).append(element("span", "", stroke, split), " ");
  }
  one(".log", node).addEventListener("click", ({ target }) => {
    target.ariaPressed = chart.log = !chart.log;
    chart.range = undefined;
    redraw([chart]);
  });
  one(".save", node).addEventListener("click", () => save(chart));
  for (const type of ["pointermove", "pointerdown"]) {
    chart.plot.addEventListener(type, (event) => showTip(chart, event));
  }
  chart.plot.addEventListener(
    "pointerleave",
    (event) => event.pointerType === "touch" || hideTip(),
  );
  new ResizeObserver(() => redraw([chart])).observe(chart.plot);
  const noticeNearness = (entries) => {
    chart.isNear = entries.at(-1).isIntersecting;
    drawStale();
  };
  new IntersectionObserver(noticeNearness, { rootMargin: "300px" }).observe(node);
}

/** Each run shows its latest output up to the chosen step, or else its first. */
function showSamples(card, place) {
  const step = Number(card.dataset.steps.split(" ")[place]);
  for (const column of all(".of-run", card)) {
    const steps = [...column.children].map((item) => Number(item.dataset.step));
    const shown = steps.findLast((own) => own <= step) ?? steps[0];
    [...column.children].forEach((item, at) => (item.hidden = steps[at] !== shown));
  }
}

function unpacked(id) {
  const bytes = Uint8Array.from(atob(one(`#${id}`).textContent), (letter) => letter.charCodeAt(0));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).text();
}

async function start() {
  document.body.ariaBusy = true;
  all("[data-glyph]").forEach(
    (node) => (node.textContent = MARKS[node.dataset.glyph]?.glyph ?? ""),
  );
  on(".sample input", "input", (node) => showSamples(node.closest(".sample"), node.valueAsNumber));
  addEventListener("load", () =>
    all("img").forEach((image) => image.classList.toggle("small", image.naturalWidth < 224)),
  );
  one("#trouble")?.setAttribute("hidden", "");
  ({ runs, charts } = JSON.parse(await unpacked("drawn")));
  document.head.append(element("script", "", await unpacked("library")));
  for (const run of runs) {
    const curves = charts.flatMap((chart) =>
      chart.curves.filter((curve) => curve.run === run.number),
    );
    const ends = curves.flatMap((curve) => [curve.x.at(-1), curve.bad.x.at(-1) ?? 0]);
    run.lastStep = Math.max(0, ...ends, ...run.marks.map((mark) => mark.x));
  }
  all(".chart").forEach((node) => connectChart(charts[node.dataset.chart], node));
  connectControls();
  drawStale();
}

start().catch((error) => {
  Object.assign(one("#trouble"), {
    hidden: false,
    textContent: `This browser cannot draw the curves: ${error}`,
  });
  throw error;
});
