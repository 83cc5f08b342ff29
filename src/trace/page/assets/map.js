// @ts-check
// The address map: each block is a rectangle, as wide as its life and as tall as its size.
import { SIZE_STEPS, blockColourName, blocks, data, labelText, stretches } from "./data.js";
import { byId, colour, element, swatch } from "./dom.js";
import { bytes, count, counted, percent } from "./format.js";
import { Plot } from "./plot.js";
import { addressAxis, makeZoomable, timeAxis } from "./zoom.js";

/**
 * @typedef {import("./data.js").Block} Block
 * @typedef {((block: Block) => boolean) | null} Filter
 */

/** How many pixels the pointer may miss a block by. */
const REACH = 3;
/** In pixels: enough that a tiny block leaves a trace, but does not pass for a large one. */
const LEAST_HEIGHT = 0.1;

/** Changing the pen's colour costs more than a rectangle does. @type {Map<string, Block[]>} */
const blocksByColour = new Map();
/** @type {Filter} */
let isHighlighted = null;

/** Returns a function that fades all blocks but some. */
export function showMap() {
  for (const block of blocks) {
    const name = blockColourName(block.label, block.size);
    if (!blocksByColour.has(name)) blocksByColour.set(name, []);
    blocksByColour.get(name)?.push(block);
  }
  const plot = new Plot("map", drawMap, blockAt, { left: 64, top: 6, right: 6, bottom: 22 });
  makeZoomable(plot, addressAxis);
  byId("map-legend").append(...mapLegend());
  byId("map-caption").append(...mapCaption());
  return (/** @type {Filter} */ filter) => {
    isHighlighted = filter;
    plot.redraw();
  };
}

function mapLegend() {
  if (data.labels.length > 0) return [element("li", "quiet", "Coloured by label as in the table below; the rest are grey")];
  return [0, ...SIZE_STEPS].map((size) => {
    const name = size ? `≥ ${bytes(size)}` : `< ${bytes(SIZE_STEPS[0])}`;
    return element("li", "", swatch(blockColourName(-1, size)), name);
  });
}

function mapCaption() {
  const { leftOut, drawnShare } = data.map;
  const omission =
    `${counted(leftOut, "block")} left out, so a blank is not always free. ` +
    `The ${count(blocks.length)} largest by size × lifetime are drawn: ${percent(drawnShare)} of the area.`;
  return [
    "Where this pool put each block, for as long as it lived. ",
    stretches.length > 1 ? `Its ${count(stretches.length)} address ranges are stacked without gaps. ` : "",
    leftOut > 0 ? element("strong", "", omission) : "",
  ];
}

/**
 * Cut to the frame, since a canvas is inexact far outside it. Null if the block is out of view.
 * @param {Plot} plot
 * @param {Block} block
 */
function blockBox(plot, { born, end, low, size }) {
  const { xs, ys } = plot;
  if (end <= xs[0] || born >= xs[1] || low + size <= ys[0] || low >= ys[1]) return null;
  return {
    left: plot.x(Math.max(born, xs[0])),
    right: plot.x(Math.min(end, xs[1])),
    top: plot.y(Math.min(low + size, ys[1])),
    bottom: plot.y(Math.max(low, ys[0])),
  };
}

/** @param {Plot} plot */
function drawMap(plot) {
  const { pen } = plot;
  plot.xs = timeAxis.shown;
  plot.ys = addressAxis.shown;
  plot.drawAxes();
  plot.clipped(() => {
    for (const [name, sameColour] of blocksByColour) {
      pen.fillStyle = colour(name);
      for (const block of sameColour) {
        const box = blockBox(plot, block);
        if (!box) continue;
        const standsOut = isHighlighted?.(block);
        if (isHighlighted) pen.globalAlpha = standsOut ? 1 : 0.12;
        const width = Math.max(inset(box.right - box.left), 1);
        const height = Math.max(inset(box.bottom - box.top), standsOut ? 1 : LEAST_HEIGHT);
        pen.fillRect(box.left, box.top, width, height);
      }
    }
    pen.globalAlpha = 1;
    drawSeams(plot);
  });
  if (data.peak.bytes > 0) plot.drawMoment(data.peak.event, "");
}

/**
 * Leaves a hairline between neighbours that are large enough to spare it.
 * @param {number} pixels
 */
function inset(pixels) {
  return pixels > 3 ? pixels - 0.6 : pixels;
}

/**
 * Marks where a gap was closed, unless such lines would hide the blocks.
 * @param {Plot} plot
 */
function drawSeams(plot) {
  const { pen, frame, ys } = plot;
  const seams = stretches.filter(({ low }) => low > ys[0] && low < ys[1]);
  if (seams.length > 24) return;
  pen.fillStyle = colour("quiet");
  for (const { low } of seams) {
    pen.fillRect(frame.left, Math.round(plot.y(low)), frame.right - frame.left, 1);
  }
}

/**
 * @param {Plot} plot
 * @param {number} x
 * @param {number} y
 * @returns {import("./plot.js").Hit}
 */
function blockAt(plot, x, y) {
  let nearest = null;
  for (const block of blocks) {
    const box = blockBox(plot, block);
    if (!box) continue;
    const distance = Math.max(box.left - x, x - box.right, box.top - y, y - box.bottom);
    if (distance < (nearest?.distance ?? REACH)) nearest = { block, box, distance };
  }
  if (!nearest) return null;
  const { born, end, low, size, label, stretch } = nearest.block;
  return {
    heading: data.labels.length > 0 ? labelText(label) : `Block of ${bytes(size)}`,
    rows: [
      ["Size", size < 1024 ? bytes(size) : `${bytes(size)} (${count(size)} B)`],
      ["Address", `0x${(stretch.base + BigInt(low - stretch.low)).toString(16)}`],
      ["Allocated", `event ${count(born)}`],
      ["Freed", end < data.events ? `event ${count(end)}` : "still live at the end"],
    ],
    box: nearest.box,
  };
}
