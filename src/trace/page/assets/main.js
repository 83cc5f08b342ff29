// @ts-check
// The headline, and then each part of the page.
import { allocations, showCensus } from "./census.js";
import { showCurves } from "./curves.js";
import { data, series } from "./data.js";
import { byId, element } from "./dom.js";
import { bytes, count, counted, percent } from "./format.js";
import { showMap } from "./map.js";
import { showPeak } from "./peak.js";
import { wireZoomControls } from "./zoom.js";

function showHeadline() {
  document.title = `${data.title} · memory report`;
  byId("title").textContent = data.title;
  if (data.note !== null) {
    const warning = "The replay stopped early, and every figure here goes only that far.\n";
    byId("note").append(element("strong", "", warning), data.note);
    byId("note").hidden = false;
  }

  const reserved = series.at(0)?.peak ?? 0;
  const figures = [
    ["Peak live", bytes(data.peak.bytes), "the least any allocator needs"],
    ["Peak reserved", bytes(reserved), "by this pool"],
    ["Efficiency", percent(reserved ? data.peak.bytes / reserved : 1), "peak live ÷ peak reserved"],
    ["Allocations", count(allocations), `in ${counted(data.events, "event")}`],
  ];
  for (const [name, figure, remark] of figures) {
    const parts = [element("dd", "figure", figure), element("dd", "quiet", remark)];
    byId("figures").append(element("div", "", element("dt", "quiet", name), ...parts));
  }
}

showHeadline();
showCurves();
showPeak(showMap());
showCensus();
wireZoomControls();
