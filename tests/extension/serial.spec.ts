import { setImmediate } from "node:timers/promises";
import { expect, test } from "@playwright/test";
import { serial } from "../../extension/serial";

test("calls made during a run share one more run, after it", async () => {
  const events: string[] = [];
  const later: Promise<void>[] = [];
  const run = serial(async () => {
    events.push("start");
    if (events.length === 1) later.push(run(), run(), run());
    await setImmediate();
    events.push("end");
  });
  await run();
  await Promise.all(later);
  expect(events).toEqual(["start", "end", "start", "end"]);
});

test("a run that fails does not block the next", async () => {
  let runs = 0;
  const run = serial(async () => {
    if (++runs === 1) throw new Error("the first run fails");
  });
  await expect(run()).rejects.toThrow("the first run fails");
  await run();
  expect(runs).toBe(2);
});
