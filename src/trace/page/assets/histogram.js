// @ts-check
// The grid of allocations by size and lifetime, with a histogram along each side.
import { makeReadable } from "./cursor.js";
import { data } from "./data.js";
import { byId, colour } from "./dom.js";
import { bytes, count, counted, percent } from "./format.js";
import { Plot, clamp } from "./plot.js";

/** The length of the longest bar, in pixels. */
const BAR = 40;

const allocations = data.histogram.reduce((sum, [, , blocks]) => sum + blocks, 0);
const bySize = histogramTotals(0);
const byLifetime = histogramTotals(1);

export function showHistogram() {
  const leftOut = data.allocations - allocations;
  if (leftOut > 0) {
    const subject = `${counted(leftOut, "allocation")} ${leftOut === 1 ? "is" : "are"}`;
    byId("histogram-caption").append(` ${subject} left out, since the recording lacks one end of the lifetime.`);
  }
  byId("histogram").hidden = allocations === 0;
  if (allocations === 0) return;
  const plot = new Plot("histogram", drawHistogram, cellAt, { left: 64, top: BAR + 8, right: BAR + 6, bottom: 36 });
  let index = 0;
  makeReadable(plot, {
    step: (across, up) => (index = clamp(index + across + up, 0, data.histogram.length - 1)),
    read: () => describeCell(plot, data.histogram[index]),
    moveTo: (x, y) => (index = Math.max(0, cellIndexAt(plot, x, y))),
  });
}

/** @param {0 | 1} field */
function histogramTotals(field) {
  /** @type {Map<number, number>} */
  const totals = new Map();
  for (const cell of data.histogram) totals.set(cell[field], (totals.get(cell[field]) ?? 0) + cell[2]);
  return totals;
}

/**
 * The least value in a class.
 * @param {number} index
 */
function classStart(index) {
  return index === 0 ? 0 : 2 ** (index - 1);
}

/**
 * @param {Plot} plot
 * @param {number} size
 * @param {number} lifetime
 */
function cellBox(plot, size, lifetime) {
  const [left, right] = [size, size + 1].map((value) => Math.round(plot.x(value)));
  const [bottom, top] = [lifetime, lifetime + 1].map((value) => Math.round(plot.y(value)));
  return { left, top, right: right - 1, bottom: bottom - 1 };
}

/** @param {Plot} plot */
function drawHistogram(plot) {
  const { pen, frame } = plot;
  plot.xs = [Math.min(...bySize.keys()), Math.max(...bySize.keys()) + 1];
  plot.ys = [Math.min(...byLifetime.keys()), Math.max(...byLifetime.keys()) + 1];
  /** @param {import("./plot.js").Box} box */
  const fill = ({ left, top, right, bottom }) => pen.fillRect(left, top, right - left, bottom - top);

  pen.fillStyle = colour("page");
  fill(frame);
  pen.fillStyle = colour("accent");
  const fullest = Math.max(...data.histogram.map(([, , blocks]) => blocks));
  for (const [size, lifetime, blocks] of data.histogram) {
    pen.globalAlpha = 0.12 + 0.88 * (Math.log1p(blocks) / Math.log1p(fullest)) ** 1.5;
    fill(cellBox(plot, size, lifetime));
  }
  pen.globalAlpha = 1;

  pen.fillStyle = colour("other");
  /** @type {(blocks: number, totals: Map<number, number>) => number} */
  const length = (blocks, totals) => Math.max(1, (BAR * blocks) / Math.max(...totals.values()));
  for (const [size, blocks] of bySize) {
    const bottom = frame.top - 4;
    fill({ ...cellBox(plot, size, 0), top: bottom - length(blocks, bySize), bottom });
  }
  for (const [lifetime, blocks] of byLifetime) {
    const left = frame.right + 4;
    fill({ ...cellBox(plot, 0, lifetime), left, right: left + length(blocks, byLifetime) });
  }
  drawHistogramAxes(plot);
}

/** @param {Plot} plot */
function drawHistogramAxes(plot) {
  const { frame, xs, ys } = plot;
  const sizeStride = Math.max(1, Math.ceil(56 / (plot.x(1) - plot.x(0))));
  for (let size = xs[0]; size <= xs[1]; size += sizeStride) {
    plot.text(bytes(classStart(size)), plot.x(size), frame.bottom + 11, "center");
  }
  const lifetimeStride = Math.ceil(24 / (plot.y(0) - plot.y(1)));
  for (let lifetime = ys[0]; lifetime <= ys[1]; lifetime += lifetimeStride) {
    plot.text(count(classStart(lifetime)), frame.left - 7, plot.y(lifetime), "right");
  }
  plot.text("size", (frame.left + frame.right) / 2, frame.bottom + 28, "center");
  plot.text("lifetime", frame.left - 7, frame.top - 18, "right");
}

/**
 * @param {Plot} plot
 * @param {number} x
 * @param {number} y
 */
function cellIndexAt(plot, x, y) {
  const [size, lifetime] = plot.valuesAt(x, y).map(Math.floor);
  return data.histogram.findIndex((cell) => cell[0] === size && cell[1] === lifetime);
}

/**
 * @param {Plot} plot
 * @param {number} x
 * @param {number} y
 */
function cellAt(plot, x, y) {
  const cell = data.histogram[cellIndexAt(plot, x, y)];
  return cell ? describeCell(plot, cell) : null;
}

/**
 * @param {Plot} plot
 * @param {[number, number, number]} cell
 * @returns {import("./plot.js").Hit}
 */
function describeCell(plot, [size, lifetime, blocks]) {
  const [shortest, longest] = [classStart(lifetime), classStart(lifetime + 1) - 1];
  return {
    heading: `${counted(blocks, "allocation")} (${percent(blocks / allocations)})`,
    rows: [
      ["Size", size ? `${bytes(classStart(size))} to under ${bytes(classStart(size + 1))}` : "0 B"],
      ["Lifetime", longest > 1 ? `${count(shortest)} to ${count(longest)} events` : "1 event"],
      ["All of this size", count(bySize.get(size) ?? 0)],
      ["All of this lifetime", count(byLifetime.get(lifetime) ?? 0)],
    ],
    box: cellBox(plot, size, lifetime),
  };
}
