// @ts-check
// The table of what was live at the peak.
import { blockColourName, data, eventName, labelText } from "./data.js";
import { breakable, byId, element, swatch } from "./dom.js";
import { bytes, count, counted, percent } from "./format.js";
import { onReset } from "./zoom.js";

/** @typedef {(filter: import("./map.js").Filter) => void} Highlight */

/** @param {Highlight} highlight */
export function showPeak(highlight) {
  const { event, groups, rest } = data.peak;
  const live = groups.reduce((sum, group) => sum + group.blocks, rest.blocks);
  byId("peak-caption").textContent = live
    ? `${counted(live, "block")} ${live === 1 ? "was" : "were"} live at ${eventName(event)}. ` +
      "Choose a row to find its kind in the map."
    : "Nothing was allocated.";
  if (data.labels.length === 0) byId("peak-kind").textContent = "Size (no labels)";
  byId("peak").append(...groups.map((group) => groupRow(group, highlight)));
  if (rest.groups > 0) byId("peak").append(peakRow(rest, counted(rest.groups, "smaller group")));
  onReset(() => {
    releaseRow();
    highlight(null);
  });
}

/** Returns the button of the row that was chosen, if any. */
function releaseRow() {
  const pressed = byId("peak").querySelector("[aria-pressed=true]");
  pressed?.setAttribute("aria-pressed", "false");
  return pressed;
}

/**
 * Brings as much of the map into view as leaves the row in view too.
 * @param {HTMLElement} row
 */
function scrollTowardsMap(row) {
  const hidden = -byId("map").getBoundingClientRect().top;
  const room = innerHeight - row.getBoundingClientRect().bottom - 12;
  scrollBy(0, -Math.max(0, Math.min(hidden, room)));
}

/** @param {import("./data.js").Group} group */
function siteLines({ sites, moreSites }) {
  const isOnly = sites.length === 1;
  const lines = sites.map(([site, size]) => `${isOnly ? "" : `${bytes(size)} `}from ${labelText(site)}`);
  if (moreSites > 0) lines.push(`and from ${counted(moreSites, "more call site")}`);
  return lines.map((line) => element("span", "site quiet", ...breakable(line)));
}

/**
 * @param {import("./data.js").Group} group
 * @param {Highlight} highlight
 */
function groupRow(group, highlight) {
  const { label, size } = group;
  const colourName = blockColourName(label, size ?? 0);
  const bar = element("div", "bar");
  bar.style.background = `var(--${colourName})`;
  bar.style.width = `${(100 * group.bytes) / Math.max(1, data.peak.groups[0].bytes)}%`;

  const name = element("span", "label", ...breakable(groupName(group)));
  const button = element("button", "", swatch(colourName), name, ...siteLines(group), bar);
  button.setAttribute("aria-pressed", "false");
  button.onclick = () => {
    if (releaseRow() === button) return highlight(null);
    button.setAttribute("aria-pressed", "true");
    highlight((block) => block.label === label && (size === null || block.size === size));
    scrollTowardsMap(button);
  };
  return peakRow(group, button);
}

/** @param {import("./data.js").Group} group */
function groupName({ label, size }) {
  if (size === null) return labelText(label);
  return data.labels.length > 0 ? `No label, ${bytes(size)} each` : `${bytes(size)} each`;
}

/**
 * @param {{blocks: number, bytes: number}} totals
 * @param {Node | string} name
 */
function peakRow(totals, name) {
  const share = percent(totals.bytes / Math.max(1, data.peak.bytes));
  const cells = [name, count(totals.blocks), bytes(totals.bytes), share];
  return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
}
