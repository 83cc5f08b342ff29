// @ts-check
// The page of a run that does not fit.
import assert from "node:assert/strict";
import { test } from "node:test";
import { log, replay, tooltipAt, visit } from "./browser.js";

const MIB = 2 ** 20;
const job = log(
  "job.csv",
  [
    `allocate,0x1,${40 * MIB},weights,load.rs:3`,
    `allocate,0x2,${40 * MIB},scores,attention.rs:9`,
    `allocate,0x3,${100 * MIB},logits,head.rs:5`,
    ...["0x1", "0x2", "0x3"].map((pointer) => `free,${pointer},0,,`),
  ],
  "Label,Site",
);

/** @param {string[]} options */
const failedPage = (...options) => replay(job, { options, status: 1 });

/**
 * The texts that the curves' canvas gets when it is drawn again.
 * @param {import("playwright-core").Page} page
 * @returns {Promise<string[]>}
 */
function chartTexts(page) {
  return page.$eval("#curves canvas", async (/** @type {HTMLCanvasElement} */ canvas) => {
    /** @type {string[]} */
    const texts = [];
    const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    pen.fillText = (text) => void texts.push(text);
    document.getElementById("reset")?.click();
    await new Promise((resolve) => requestAnimationFrame(resolve));
    return texts;
  });
}

test("the failure, its call site and the limit are on the chart, beside the whole job's need", () =>
  visit(failedPage("--limit", "64MiB"), async (page) => {
    assert.match(await page.innerText("#note"), /at event 1, which is line 3.*least limit that would do is 180/s);
    assert.match(await page.innerText("#figures"), /180 MiB.*whole job.*Does not fit/s);
    assert.doesNotMatch(await page.innerText("#figures"), /%/);
    const texts = await chartTexts(page);
    assert.ok(texts.includes("limit 64 MiB"), texts.join());
    assert.ok(texts.includes('out of memory: 40 MiB "scores" from attention.rs:9'), texts.join());
    assert.match(await tooltipAt(page, "#curves", 0.45, 0.5), /Live180 MiBdevice-buddyout of memory/);
  }));

test("our pool is marked as failed, and so is a model that fails only later", () =>
  visit(failedPage("--limit", "64MiB", "--planned"), async (page) => {
    const [, ...allocators] = await page.locator("#series li").allTextContents();
    assert.equal(allocators.length, 4);
    for (const allocator of allocators) assert.match(allocator, /out of memory at event \d/);
  }));

test("a failure at the first allocation still shows the job", async () => {
  for (const options of [[], ["--planned"]]) {
    await visit(failedPage("--limit", "1MiB", ...options), async (page) => {
      assert.match(await page.innerText("#figures"), /180 MiB/);
      assert.doesNotMatch(await page.innerText("#figures"), /\b0 B|100.0%/);
      assert.match(await page.innerText("#peak"), /logits/);
    });
  }
});

test("the request that the recorded job ended on is marked", () =>
  visit(replay(log("died.csv", ["allocate,0x1,4096,a", "allocate failure,0,8192,b"])), async (page) => {
    assert.match(await page.innerText("#figures"), /12 KiB.*may need more/s);
    assert.ok((await chartTexts(page)).includes("the job ran out of memory: 8 KiB from b"));
  }));
