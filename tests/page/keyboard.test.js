// @ts-check
// Reading the page with no pointer.
import assert from "node:assert/strict";
import { test } from "node:test";
import { drawn, log, replay, visit } from "./browser.js";

const names = ["first", "second", "third", "fourth", "fifth", "sixth"];
const file = replay(
  log("keys.csv", [
    ...names.map((name, at) => `allocate,${at + 1},${(at + 1) * 2 ** 22},${name}`),
    ...names.map((_, at) => `free,${at + 1},0,`).reverse(),
  ]),
);

/**
 * Returns what a screen reader is told, having checked that the tooltip shows too.
 * @param {import("playwright-core").Page} page
 * @param {string} key
 */
async function read(page, key) {
  await page.keyboard.press(key);
  await drawn(page);
  assert.ok(await page.isVisible("#tooltip"), key);
  return (await page.textContent("#readout")) ?? "";
}

test("the listed keys work before any chart has the focus", () =>
  visit(file, async (page) => {
    for (const [key, span] of [
      ["+", "Events 2 to 9"],
      ["ArrowRight", "Events 4 to 11"],
      ["ArrowLeft", "Events 2 to 9"],
      ["-", "All events"],
    ]) {
      await page.keyboard.press(key);
      assert.equal(await page.innerText("#span"), span, key);
    }
  }));

test("Tab and the arrow keys read each value of the curves, and each block", () =>
  visit(file, async (page) => {
    await page.locator("#series button").last().focus();
    assert.match(await read(page, "Tab"), /^Event 5. Live: 84 MiB. device-buddy: 84 MiB/);
    assert.match(await read(page, "ArrowRight"), /^Event 6. Live: 60 MiB/);
    assert.match(await read(page, "Home"), /^Event 0. Live: 4 MiB/);
    assert.match(await read(page, "End"), /^Event 11. Live: 0 B/);

    assert.match(await read(page, "Tab"), /^sixth. Size: 24 MiB.*Lifetime: 1 event/);
    assert.match(await read(page, "ArrowDown"), /^fifth/);
    assert.match(await read(page, "Home"), /^first/);
    for (const name of names.slice(1)) assert.ok((await read(page, "ArrowRight")).startsWith(name));

    await page.keyboard.press("Escape");
    await drawn(page);
    assert.ok(await page.isHidden("#tooltip"));
    await page.locator("#peak button").last().focus();
    assert.match(await read(page, "Tab"), /^1 allocation.*Size: 4 MiB/);
  }));

test("the view follows the cursor", () =>
  visit(file, async (page) => {
    await page.focus("#curves");
    await read(page, "+");
    await read(page, "End");
    assert.equal(await page.innerText("#span"), "Events 4 to 11");
  }));
