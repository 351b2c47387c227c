// Times a graph's page in Chromium, for graph.py: its first paint, and then what a user does.

import { pathToFileURL } from "node:url";
import { chromium } from "@playwright/test";

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium",
  args: ["--disable-background-networking", "--no-proxy-server"],
});
const page = await browser.newPage({ viewport: { width: 1200, height: 900 } });

async function timed(action) {
  const start = performance.now();
  await action();
  await page.evaluate(
    () => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))),
  );
  return (performance.now() - start) / 1000;
}

const opening = await timed(async () => {
  await page.goto(pathToFileURL(process.argv[2]).href);
  await page.waitForSelector("#world[transform]");
});
const boxes = await page.locator("[data-box]").count();
const seconds = [];
// Open a group, search for what is everywhere, go to the last match, and show its path.
for (const key of [
  "ArrowDown",
  "ArrowDown",
  "ArrowRight",
  "/",
  "x",
  "Shift+Enter",
  "Escape",
  "p",
]) {
  seconds.push(await timed(() => page.keyboard.press(key)));
}
console.log(JSON.stringify({ opening, boxes, slowestAction: Math.max(...seconds) }));
await browser.close();
