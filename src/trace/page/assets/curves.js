// @ts-check
// The chart of live and reserved bytes.
import { data, series } from "./data.js";
import { byId, colour, element, swatch } from "./dom.js";
import { bytes, count } from "./format.js";
import { Plot } from "./plot.js";
import { makeZoomable, timeAxis } from "./zoom.js";

/** @typedef {(typeof series)[number]} Series */

const shownSeries = new Set(series);

export function showCurves() {
  const plot = new Plot("curves", drawCurves, curvesAt);
  makeZoomable(plot);
  byId("series").append(
    element("li", "", swatch("live"), "Live", element("b", "", bytes(data.peak.bytes))),
    ...series.map((one) => element("li", "", seriesSwitch(one, plot))),
  );
  byId("curves-caption").textContent = [
    "Lines are reserved bytes, and the figures above are peaks. Time is the event number.",
    series.length > 1 ? "Dashed lines are models of other allocators, not measurements." : "",
    data.eventsPerPoint > 1 ? `Each point is the highest of ${count(data.eventsPerPoint)} events.` : "",
  ].join(" ");
}

/**
 * @param {Series} one
 * @param {Plot} plot
 */
function seriesSwitch(one, plot) {
  const figure =
    one.failedAt === null
      ? element("b", "", bytes(one.peak))
      : element("b", "failed", `out of memory at event ${count(one.failedAt)}`);
  const button = element("button", "", seriesName(one), figure);
  button.setAttribute("aria-pressed", "true");
  button.onclick = () => {
    if (!shownSeries.delete(one)) shownSeries.add(one);
    button.setAttribute("aria-pressed", String(shownSeries.has(one)));
    plot.redraw();
  };
  return button;
}

/** @param {Series} one */
function seriesName(one) {
  return element("span", "", swatch(one.colourName, one.isModel ? "dashed" : "solid"), one.name);
}

/** The points in view, in runs of about a pixel. */
function pointsInView(/** @type {Plot} */ plot) {
  const [from, to] = timeAxis.shown.map((event) => event / data.eventsPerPoint);
  const stride = Math.ceil((to - from) / Math.max(1, plot.frame.right - plot.frame.left));
  return { first: Math.floor(from / stride) * stride, end: Math.ceil(to), stride };
}

/**
 * @param {number[]} points
 * @param {number} first
 * @param {number} end
 */
function highest(points, first, end) {
  return points.slice(first, end).reduce((a, b) => Math.max(a, b), 0);
}

/**
 * Adds a staircase to the path, and returns the pixel where it ends.
 * @param {Plot} plot
 * @param {number[]} points
 * @param {number} endEvent
 */
function traceSteps(plot, points, endEvent) {
  const { first, end, stride } = pointsInView(plot);
  /** @param {number} point */
  const left = (point) => plot.x(Math.min(point * data.eventsPerPoint, endEvent));
  let [x, y] = [plot.x(endEvent), plot.y(0)];
  for (let at = first; at < Math.min(end, points.length); at += stride) {
    [x, y] = [left(at + stride), plot.y(highest(points, at, at + stride))];
    plot.pen.lineTo(left(at), y);
    plot.pen.lineTo(x, y);
  }
  return [x, y];
}

/** @param {Plot} plot */
function drawCurves(plot) {
  const { pen, frame } = plot;
  const { first, end, stride } = pointsInView(plot);
  // Ours is drawn first, so that it shows between the dashes of a model that runs along it.
  const lines = series.filter((one) => shownSeries.has(one));
  const curves = [data.live, ...lines.map((one) => one.points)];
  plot.xs = timeAxis.shown;
  plot.ys = [0, 1.05 * Math.max(1, ...curves.map((all) => highest(all, first, end + stride)))];
  plot.drawAxes();
  plot.clipped(() => {
    pen.beginPath();
    pen.moveTo(frame.left, frame.bottom);
    pen.lineTo(traceSteps(plot, data.live, data.events)[0], frame.bottom);
    pen.fillStyle = colour("live");
    pen.fill();
    // Without an outline, a spike of one pixel would hardly show.
    pen.lineJoin = "round";
    pen.strokeStyle = colour("live-edge");
    pen.stroke();
    for (const { points, failedAt, colourName, isModel } of lines) {
      pen.beginPath();
      const [x, y] = traceSteps(plot, points, failedAt ?? data.events);
      pen.strokeStyle = colour(colourName);
      pen.lineWidth = isModel ? 1.5 : 2.5;
      pen.setLineDash(isModel ? [5, 4] : []);
      pen.stroke();
      if (failedAt !== null && failedAt <= plot.xs[1]) drawCross(pen, x, y);
    }
  });
  if (data.peak.bytes > 0) plot.drawMoment(data.peak.event, "peak");
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {number} x
 * @param {number} y
 */
function drawCross(pen, x, y) {
  pen.setLineDash([]);
  pen.lineWidth = 2.5;
  pen.beginPath();
  for (const slope of [-5, 5]) {
    pen.moveTo(x - 5, y - slope);
    pen.lineTo(x + 5, y + slope);
  }
  pen.stroke();
}

/**
 * @param {Plot} plot
 * @param {number} x
 * @param {number} y
 * @returns {import("./plot.js").Hit}
 */
function curvesAt(plot, x, y) {
  const { stride } = pointsInView(plot);
  const at = Math.floor(plot.valuesAt(x, y)[0] / data.eventsPerPoint / stride) * stride;
  if (at >= data.live.length) return null;
  const from = at * data.eventsPerPoint;
  const last = Math.min((at + stride) * data.eventsPerPoint, data.events) - 1;
  /** @type {(one: Series) => [Node, string]} */
  const row = (one) => {
    const hasFailed = one.failedAt !== null && one.failedAt <= last;
    return [seriesName(one), hasFailed ? "out of memory" : bytes(highest(one.points, at, at + stride))];
  };
  return {
    heading: from === last ? `Event ${count(from)}` : `Highest in events ${count(from)} to ${count(last)}`,
    rows: [
      [element("span", "", swatch("live"), "Live"), bytes(highest(data.live, at, at + stride))],
      ...series.map(row),
    ],
    box: { ...plot.frame, left: x, right: x },
  };
}
