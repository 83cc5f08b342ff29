// @ts-check
// The top of the page: how the run was made, what went wrong, and the main figures.
import { data, eventName, series } from "./data.js";
import { byId, element } from "./dom.js";
import { bytes, count, counted, percent } from "./format.js";

/** @typedef {[name: string, figure: string, remark: string]} Figure */

export function showHeadline() {
  document.title = `${data.title} · memory report`;
  byId("title").textContent = data.title;
  for (const [name, value] of data.facts) {
    byId("facts").append(element("div", "", element("dt", "quiet", name), element("dd", "", value)));
  }
  const summary = failureSummary();
  if (summary !== null || data.note !== null) {
    byId("note").append(element("strong", "", summary === null ? "" : `${summary}\n`), data.note ?? "");
    byId("note").hidden = false;
  }
  byId("warnings").append(...data.warnings.map((warning) => element("li", "", warning)));

  for (const [name, figure, remark] of [...needFigures(), ...poolFigures(), ...recordedFigures(), ...countFigures()]) {
    const parts = [element("dd", "figure", figure), element("dd", "quiet", remark)];
    byId("figures").append(element("div", "", element("dt", "quiet", name), ...parts));
  }
}

function failureSummary() {
  if (!data.isWhole) return "The replay stopped early, and every figure here goes only that far.";
  if (!data.refusal) return null;
  const { event, line } = data.refusal;
  const inFile = line > 0 ? `, which is line ${line} of the file` : "";
  return `The job does not fit. Our pool ran out of memory at ${eventName(event)}${inFile}.`;
}

/** @returns {Figure[]} */
function needFigures() {
  const live = bytes(data.peak.bytes);
  if (!data.hasHistory) return [["Live", live, "at one moment; the job may need more"]];
  if (data.lowerBound === null) return [["Peak live", live, "until the replay stopped"]];
  const remark = data.finalFailure
    ? "with the request that the job failed on; it may need more"
    : "the least any allocator needs for the whole job";
  if (data.lowerBound === data.peak.bytes) return [["Peak live", live, remark]];
  return [
    ["Peak live", live, "without what graph pools keep"],
    ["Lower bound", bytes(data.lowerBound), remark],
  ];
}

/** @returns {Figure[]} */
function poolFigures() {
  const reserved = series.at(0)?.peak ?? 0;
  if (data.refusal) {
    return [["Our pool", "Does not fit", data.limit === null ? "in its backend" : `in the limit of ${bytes(data.limit)}`]];
  }
  if (!data.hasHistory || reserved === 0) return [];
  /** @type {Figure} */
  const efficiency = ["Efficiency", percent(data.peak.bytes / reserved), "peak live ÷ peak reserved"];
  return [["Peak reserved", bytes(reserved), "by our pool, in this replay"], ...(data.isWhole ? [efficiency] : [])];
}

/** @returns {Figure[]} */
function recordedFigures() {
  const recorded = series.filter((one) => one.role === "recorded");
  return recorded.map(({ name, peak }) => [name, bytes(peak), "reserved when the job ran"]);
}

/** @returns {Figure[]} */
function countFigures() {
  if (!data.hasHistory) return [["Live blocks", count(data.allocations), "with no history"]];
  return [["Allocations", count(data.allocations), `in ${counted(data.events - Number(data.hasStart), "event")}`]];
}
