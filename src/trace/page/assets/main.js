// @ts-check
// Each part of the page, in order.
import { showCurves } from "./curves.js";
import { showHeadline } from "./headline.js";
import { showHistogram } from "./histogram.js";
import { showMap } from "./map.js";
import { showPeak } from "./peak.js";
import { wireZoomControls } from "./zoom.js";

showHeadline();
showCurves();
showPeak(showMap());
showHistogram();
wireZoomControls();
