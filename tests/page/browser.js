// @ts-check
// Making pages with the real command, and opening them in headless Chromium.
import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { fileURLToPath, pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

export const root = fileURLToPath(new URL("../..", import.meta.url));
const scratch = mkdtempSync(join(tmpdir(), "device-buddy-page-"));

const command = process.env.DEVICE_BUDDY ?? join(root, "target/release/device-buddy");
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("which", ["chromium"]).toString().trim(),
  args: ["--disable-gpu", "--disable-quic"],
});

after(async () => {
  await browser.close();
  rmSync(scratch, { recursive: true });
});

/**
 * Returns the path of the page.
 * @param {string} trace
 * @param {{options?: string[], status?: number}} [run]
 */
export function replay(trace, { options = [], status = 0 } = {}) {
  const file = join(mkdtempSync(join(scratch, "run-")), "page.html");
  const result = spawnSync(command, ["replay", trace, "--html", file, ...options]);
  assert.ifError(result.error);
  assert.equal(result.status, status, result.stderr.toString());
  return file;
}

/**
 * Fails if the page logs anything, throws, opens a dialog or asks for any other resource.
 * @param {string} file
 * @param {(page: import("playwright-core").Page) => Promise<void>} use
 * @param {import("playwright-core").BrowserContextOptions} [settings]
 */
export async function visit(file, use, settings) {
  const viewport = { width: 1200, height: 1400 };
  const page = await browser.newPage({ offline: true, viewport, ...settings });
  const url = pathToFileURL(file).href;
  /** @type {string[]} */
  const faults = [];
  page.setDefaultTimeout(15_000);
  page.on("console", (message) => faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("request", (request) => request.url() === url || faults.push(request.url()));
  page.on("dialog", (dialog) => {
    faults.push(dialog.message());
    return dialog.dismiss();
  });
  try {
    await page.goto(url);
    await drawn(page);
    assert.deepEqual(faults, []);
    await use(page);
    await drawn(page);
    assert.deepEqual(faults, []);
  } finally {
    await page.close();
  }
}

/** @param {import("playwright-core").Page} page */
export async function drawn(page) {
  for (let frame = 0; frame < 3; frame++) {
    await page.evaluate(() => new Promise((resolve) => requestAnimationFrame(resolve)));
  }
}

/**
 * The pixel that is a part of the way across and down a chart.
 * @param {import("playwright-core").Page} page
 * @param {string} chart
 * @param {number} across
 * @param {number} down
 * @returns {Promise<[number, number]>}
 */
export async function pixel(page, chart, across, down) {
  await drawn(page);
  const box = await page.locator(chart).boundingBox();
  assert.ok(box);
  return [box.x + across * box.width, box.y + down * box.height];
}

/**
 * @param {string} name
 * @param {string[]} rows
 * @param {string} columns Those after the size.
 */
export function log(name, rows, columns = "Label") {
  const file = join(scratch, name);
  writeFileSync(file, `Action,Pointer,Size,${columns}\n${rows.map((row) => `${row}\n`).join("")}`);
  return file;
}

/**
 * @param {import("playwright-core").Page} page
 * @param {string} chart
 * @param {number} across
 * @param {number} down
 */
export async function tooltipAt(page, chart, across, down) {
  await page.mouse.move(...(await pixel(page, chart, across, down)));
  assert.ok(await page.isVisible("#tooltip"));
  return (await page.textContent("#tooltip")) ?? "";
}

/** @param {import("playwright-core").Page} page */
export async function mapPicture(page) {
  await drawn(page);
  return page.$eval("#map canvas", (/** @type {HTMLCanvasElement} */ map) => map.toDataURL());
}
