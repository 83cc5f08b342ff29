// @ts-check
// Reading the figures that data.rs embeds.
import { byId } from "./dom.js";

/**
 * Blocks that were live at the peak, of one label or, without a label, of one size.
 * @typedef {{label: number, size: number | null, blocks: number, bytes: number}} Group
 *
 * @typedef {object} Data
 * @property {string} title
 * @property {string | null} note Why the replay stopped early.
 * @property {number} events
 * @property {number} eventsPerPoint
 * @property {number[]} live The most bytes during each point.
 * @property {{name: string, steps: number[], failedAt: number | null}[]} series
 *   Each step is the change from the point before.
 * @property {string[]} labels The most important first.
 * @property {{event: number, bytes: number, groups: Group[],
 *   rest: {groups: number, blocks: number, bytes: number}}} peak
 * @property {{leftOut: number, drawnShare: number, ranges: [string, number[]][]}} map
 *   A range is its hexadecimal base, and each block's birth, lifetime, offset, size and label.
 * @property {[number, number, number][]} census Size class, lifetime class and blocks.
 */

/**
 * `low` and `high` are places on the map, where the gaps between ranges are closed.
 * @typedef {{base: bigint, low: number, high: number}} Stretch
 * @typedef {{born: number, end: number, low: number, size: number, label: number,
 *   stretch: Stretch}} Block
 */

export const NO_LABEL = -1;
const BLOCK_FIELDS = 5;
/** The style sheet has this many of each. */
const LABEL_COLOURS = 8;
const MODEL_COLOURS = 4;

/** @type {Data} */
export const data = JSON.parse(byId("data").textContent ?? "");

export const series = data.series.map(({ name, steps, failedAt }, index) => {
  let level = 0;
  const points = steps.map((step) => (level += step));
  const isModel = index > 0;
  return {
    name: isModel && !/\bmodel\b/i.test(name) ? `${name} (model)` : name,
    colourName: isModel ? `model-${(index - 1) % MODEL_COLOURS}` : "accent",
    peak: points.reduce((a, b) => Math.max(a, b), 0),
    isModel,
    points,
    failedAt,
  };
});

/** @type {Stretch[]} */
export const stretches = [];
/** @type {Block[]} */
export const blocks = [];
for (const [base, fields] of data.map.ranges) {
  const low = stretches.at(-1)?.high ?? 0;
  const stretch = { base: BigInt(`0x${base}`), low, high: low };
  stretches.push(stretch);
  for (let at = 0; at < fields.length; at += BLOCK_FIELDS) {
    const [born, lifetime, offset, size, label] = fields.slice(at, at + BLOCK_FIELDS);
    blocks.push({ born, end: born + lifetime, low: low + offset, size, label, stretch });
    stretch.high = Math.max(stretch.high, low + offset + size);
  }
}

/** @param {number} label */
export function labelText(label) {
  return data.labels[label] ?? (label === NO_LABEL ? "No label" : "Label left out to save space");
}

/** The sizes at which the colours of an unlabelled trace change. */
export const SIZE_STEPS = [64 << 10, 1 << 20, 8 << 20, 32 << 20, 128 << 20];

/**
 * By label if the trace has any, and by size if not.
 * @param {number} label
 * @param {number} size
 */
export function blockColourName(label, size) {
  if (data.labels.length === 0) return `size-${SIZE_STEPS.filter((step) => size >= step).length}`;
  return label >= 0 && label < LABEL_COLOURS ? `label-${label}` : "other";
}
