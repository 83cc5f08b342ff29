// @ts-check
// The page of `device-buddy replay --html`, as a reader uses it.
import assert from "node:assert/strict";
import { statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { log, mapPicture, pixel, replay, root, tooltipAt, visit } from "./browser.js";

const training = join(root, "traces/gpt2_train.csv.gz");
const trainingPage = replay(training);

test("hovering tells what is under the pointer, and models are called models", () =>
  visit(trainingPage, async (page) => {
    assert.match(await tooltipAt(page, "#curves", 0.5, 0.5), /Live[\d.]+ .iB.*model/);
    assert.match(await tooltipAt(page, "#map", 0.5, 0.92), /Address0x[\da-f]+Allocatedevent/);
    const [, ours, ...models] = await page.locator("#series li").allTextContents();
    assert.doesNotMatch(ours, /model/);
    assert.ok(models.length > 0 && models.every((name) => name.includes("model")));
  }));

test("dragging, the wheel, keys and buttons zoom, and Escape resets", () =>
  visit(trainingPage, async (page) => {
    const whole = await mapPicture(page);
    const ways = {
      drag: async () => {
        await page.mouse.move(...(await pixel(page, "#curves", 0.3, 0.5)));
        await page.mouse.down();
        await page.mouse.move(...(await pixel(page, "#curves", 0.4, 0.5)));
        await page.mouse.up();
      },
      wheel: async () => {
        await page.hover("#map");
        await page.keyboard.down("Control");
        await page.mouse.wheel(0, -100);
        await page.keyboard.up("Control");
      },
      key: () => page.press("#map", "+"),
      button: () => page.click("#zoom-in"),
    };
    for (const [way, zoom] of Object.entries(ways)) {
      await zoom();
      assert.ok((await mapPicture(page)) !== whole, `${way} changes the map`);
      assert.match(await page.innerText("#span"), /^Events \d/, way);
      await page.keyboard.press("Escape");
      assert.ok((await mapPicture(page)) === whole, `Escape undoes ${way}`);
    }
  }));

test("hostile labels and titles stay text", () => {
  const label = `</script><!--<script>alert(1)</script><img src=x onerror="alert(2)">&amp;\\ $& {0}`;
  const title = "<img src=x onerror=alert(3)><!--.csv";
  const rows = [`allocate,0x1,4096,"${label.replaceAll('"', '""')}"`, "free,0x1,4096,"];
  return visit(replay(log(title, rows)), async (page) => {
    assert.ok((await page.innerText("h1")).includes(title));
    assert.ok((await page.title()).includes(title));
    assert.equal(await page.textContent("#peak .label"), label);
    assert.ok((await tooltipAt(page, "#map", 0.3, 0.5)).startsWith(label));
    assert.match(await tooltipAt(page, "#histogram", 0.5, 0.5), /^1 allocation/);
    assert.deepEqual([await page.locator("img").count(), await page.locator("script").count()], [0, 2]);
  });
});

test("a trace with nothing to draw still opens", async () => {
  for (const rows of [[], ["allocate,0x0,0,"]]) {
    await visit(replay(log("empty.csv", rows)), async (page) => {
      await page.click("#zoom-in");
      await page.hover("#curves");
      assert.doesNotMatch(await page.innerText("body"), /NaN|undefined|Infinity|100.0%/);
    });
  }
});

test("the page says how the run was made, and repeats the command's warnings", () => {
  const file = log("facts.csv", ["allocate,0x1,4096,leak"]);
  return visit(replay(file, { options: ["--min-limit", "--growth", "chunks"] }), async (page) => {
    assert.match(await page.innerText("#facts"), /Growth\schunks.*Limit\s4.00 KiB.*Least limit.*Planned\sno/s);
    assert.match(await page.innerText("#warnings"), /never frees/);
    assert.match(await page.innerText("#peak-caption"), /^1 block was live/);
  });
});

test("blocks from before the recording and leaks have no invented events", () => {
  const rows = ["allocate,0x1,4194304,weights,a.rs:1,before", "allocate,0x2,4194304,leak,a.rs:2,", "free,0x1,0,,,"];
  return visit(replay(log("ends.csv", rows, "Label,Site,Details")), async (page) => {
    assert.match(await tooltipAt(page, "#map", 0.2, 0.8), /^weightsCall sitea.rs:1.*before the recording.*at least 1 event/);
    assert.match(await tooltipAt(page, "#map", 0.9, 0.2), /^leak.*Freednever/);
    assert.match(await tooltipAt(page, "#curves", 0.1, 0.5), /^At the startLive4 MiB/);
    assert.match(await tooltipAt(page, "#curves", 0.98, 0.5), /^Event 2Live4 MiB/);
    assert.match(await page.innerText("#peak"), /weights\s+from a.rs:1/);
  });
});

test("the minus button undoes a zoom of addresses", () =>
  visit(trainingPage, async (page) => {
    const whole = await mapPicture(page);
    await page.press("#map", "+");
    await page.click("#zoom-out");
    await page.click("#zoom-out");
    assert.ok((await mapPicture(page)) === whole);
  }));

test("a chosen row stays in view, and Reset and Escape release it", () =>
  visit(
    trainingPage,
    async (page) => {
      const [whole, row] = [await mapPicture(page), page.locator("#peak button").nth(5)];
      for (const reset of [() => page.keyboard.press("Escape"), () => page.click("#reset")]) {
        await row.click();
        assert.ok((await mapPicture(page)) !== whole);
        const box = await row.boundingBox();
        assert.ok(box && box.y >= 0 && box.y + box.height <= 500);
        await reset();
        assert.ok((await mapPicture(page)) === whole);
        assert.equal(await row.getAttribute("aria-pressed"), "false");
      }
    },
    { viewport: { width: 1000, height: 500 } },
  ));

test("a dark phone shows it all without scrolling sideways, and a tap hovers", () =>
  visit(
    trainingPage,
    async (page) => {
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
      await page.touchscreen.tap(...(await pixel(page, "#curves", 0.5, 0.5)));
      assert.ok(await page.isVisible("#tooltip"));
    },
    { viewport: { width: 360, height: 800 }, hasTouch: true, colorScheme: "dark" },
  ));

test("a million events fit in 5 MB, and the page says what it left out", () => {
  const [blocks, live] = [500_000, 2000];
  const rows = [];
  for (let block = 1; block <= blocks + live; block++) {
    const size = 256 + ((block * 7919) % 1_000_003);
    if (block > live) rows.push(`free,0x${(block - live).toString(16)},0,`);
    if (block <= blocks) rows.push(`allocate,0x${block.toString(16)},${size},tensor ${block}`);
  }
  const file = replay(log("million.csv", rows));
  assert.ok(statSync(file).size < 5e6);
  return visit(file, async (page) => {
    assert.match(await page.innerText("#figures"), /1,000,000 events/);
    assert.match(await page.innerText("#map-caption"), /460,000 blocks left out/);
  });
});
