// @ts-check
// Reading a chart by keyboard: a cursor that steps through its values, and says each.
import { byId } from "./dom.js";
import { clamp } from "./plot.js";
import { isBrowserShortcut } from "./zoom.js";

/**
 * @typedef {object} Cursor
 * @property {(across: number, up: number) => void} step An infinite step goes to the first or the last value.
 * @property {() => import("./plot.js").Hit} read Null if the cursor is out of view.
 * @property {(x: number, y: number) => void} moveTo Goes to what is at a pixel.
 * @property {() => void} [zoomIn] Zooms in on the cursor.
 */

/** @type {Record<string, [number, number] | undefined>} */
const CURSOR_STEPS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, 1],
  ArrowDown: [0, -1],
  Home: [-Infinity, 0],
  End: [Infinity, 0],
};

/**
 * @param {import("./plot.js").Plot} plot
 * @param {Cursor} cursor
 */
export function makeReadable(plot, cursor) {
  const { host } = plot;
  let isShown = false;
  /** @param {boolean} shows */
  const show = (shows) => {
    isShown = shows;
    plot.redraw();
  };

  plot.showCursor = () => {
    const found = isShown ? cursor.read() : null;
    if (!found) return;
    const { left, top } = host.getBoundingClientRect();
    const { box } = found;
    const clientY = clamp(top + (box.top + box.bottom) / 2, 0, innerHeight);
    plot.point(found, { clientX: left + box.left, clientY });
    const rows = found.rows.map(([name, value]) => `${typeof name === "string" ? name : name.textContent}: ${value}`);
    const text = [found.heading, ...rows].join(". ");
    if (byId("readout").textContent !== text) byId("readout").textContent = text;
  };

  host.addEventListener("focus", () => host.matches(":focus-visible") && show(true));
  host.addEventListener("blur", () => isShown && show(false));
  host.addEventListener("pointerdown", (event) => {
    const [x, y] = plot.pixelOf(event);
    isShown = false;
    cursor.moveTo(x, y);
  });
  host.addEventListener("keydown", (event) => {
    if (isBrowserShortcut(event)) return;
    if (event.key === "Escape") return show(false);
    const step = event.shiftKey ? undefined : CURSOR_STEPS[event.key];
    if (step) cursor.step(...step);
    else if (cursor.zoomIn && ["+", "="].includes(event.key)) cursor.zoomIn();
    else return;
    event.preventDefault();
    show(true);
  });
}
