import { expect, test } from "./harness";
import { TRACED } from "./harness/textEditor";

const DEEP = "deep_network.py";
const SCAN = "one_scan.py";

test("the hints and the model view show which of twelve layers does not learn", async ({
  workbench,
  workspace,
}) => {
  const { page } = workbench;
  await workspace.runOutside(DEEP);
  const editor = await workbench.open(DEEP);
  const inner = editor.line("inner");
  const reminder = page.locator('[id="jaxscope.jaxscope.layer"]');
  await expect(inner).toContainText(/∇\s\S+\s▄{7}▁▄{4}/);
  await expect(editor.lens(TRACED)).toBeVisible();
  await workbench.screenshot("layers", [editor.line("def block"), editor.line("return jnp.mean")]);

  await test.step("the hover has the table, and picks a layer", async () => {
    const hover = await editor.hover('weights["up"]', "inner", "pooled over 12");
    const row = hover.locator("tr").filter({ hasText: "blocks[7]" });
    await expect(row.locator("td").last()).toHaveText(/e-[5-9]$/);
    await workbench.screenshot("layers-hover", [hover, inner]);
    await hover.getByText("blocks[7]", { exact: true }).click();
    await expect(reminder).toContainText("blocks[7]");
    await expect(inner).toContainText(/∇\s\S+e-[5-9]\sin\sblocks\[7\]/);
    await expect(editor.line("jnp.tanh")).toContainText(/∇\s\S+\sin\sblocks\[7\]/);
    await editor.dismissHover();
    await reminder.click();
    await workbench.pick("All layers");
    await expect(reminder).toBeHidden();
    await expect(inner).toContainText("▁");
  });

  await test.step("the model view", async () => {
    await workbench.command("jaxscope: Focus on Model View");
    const model = workbench.webview;
    await expect(model.getByText("call 300")).toBeVisible();
    await model.getByLabel("Contents of params.blocks[7]").click();
    const up = model.locator("tr").filter({ has: model.getByText("up", { exact: true }) });
    await expect(up.locator("td").nth(1)).toHaveText(/e-[5-9]$/);
    await model.getByLabel("Heat map").selectOption("up: gradient norm");
    await model.getByLabel("Depth against step").hover({ position: { x: 100, y: 7 * 14 + 7 } });
    await expect(model.locator("output")).toHaveText(/^blocks\[7\]\.up, call \d+: \S+e-[5-9]$/);
    await workbench.screenshot("model", [workbench.sideBar, workbench.editorArea]);
    await up.getByText("up", { exact: true }).click();
    const line = workspace.lineOf(DEEP, "inner = ");
    await expect(editor.root.locator(".active-line-number")).toHaveText(String(line));
    await expect(reminder).toContainText("blocks[7]");

    const heat = model.getByLabel("Depth against step");
    await heat.click({ position: { x: 0, y: 2 * 14 + 7 } });
    await expect(reminder).toContainText("blocks[2]");
    await expect(page.locator('[id="jaxscope.jaxscope.shown"]')).toContainText(/step [1-3]$/);
    await model.getByText("Show all").click();
    await expect(reminder).toBeHidden();
  });

  await test.step("an edit dims what depends on it", async () => {
    await editor.append(workspace.lineOf(DEEP, "hidden = "), " * 2");
    const dimmed = () =>
      inner.evaluate((line) =>
        [...line.querySelectorAll("span")].map((s) => getComputedStyle(s, "::after").content),
      );
    await expect.poll(dimmed).toContainEqual(expect.stringMatching(/f32\[64,16\] \(∇ /));
    await expect(inner).not.toContainText("∇");
    await workbench.screenshot("outdated");
  });
});

test("`std` slides to zero in a training that is one scan", async ({ workbench, workspace }) => {
  const { page } = workbench;
  await workspace.runOutside(SCAN);
  const editor = await workbench.open(SCAN);
  await workbench.command("jaxscope: Show Timeline");
  const timeline = workbench.webview;
  await expect(timeline.getByLabel("Function")).toHaveText("update, a loop in train");
  await expect(timeline.getByLabel("What happened")).toContainText(/Iteration [\d,]+ one_scan.py/);

  await timeline.getByLabel("value of std").check();
  await workbench.screenshot("one-scan", [workbench.editorArea]);
  await timeline.getByLabel("Statistic").selectOption("mean");
  await timeline.getByLabel("Lane").selectOption("lane 1");
  const std = timeline.locator("tr").filter({ has: timeline.getByLabel("value of std") });
  const slider = timeline.getByLabel("Step", { exact: true });
  const seen: number[] = [];
  for (const index of [0, 20, 40]) {
    await slider.fill(String(index));
    await expect(timeline.locator("output")).toContainText("in the hints");
    const iteration = /\d(,?\d)*/.exec(await timeline.locator("output").innerText())?.[0];
    const shown = page.locator('[id="jaxscope.jaxscope.shown"]');
    await expect(shown).toContainText(`iteration ${iteration}, lane 1`);
    seen.push(Number(await std.locator("td").nth(1).innerText()));
  }
  expect(seen[0]).toBe(1);
  expect(seen).toEqual(seen.toSorted((a, b) => b - a));
  expect(seen[2]).toBeLessThan(0.4);
  await slider.press("End");
  await expect(std.locator("td").nth(1)).toHaveText(/^-0\.\d+$/);
  await expect(editor.line("jnp.log")).toContainText("NaN");

  await test.step("the open timeline goes on to the next script", async () => {
    await workspace.runOutside(DEEP);
    const shownRun = timeline.getByLabel("Run", { exact: true }).locator("option:checked");
    await expect(shownRun).toContainText(DEEP);
  });
});
