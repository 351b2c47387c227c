import { expect, test } from "./harness";
import { TRACED } from "./harness/textEditor";

const FILE = "slow_divergence.py";
const LIVE = `import jax
import slow_divergence

jax.jit(lambda x: x + 1)(1.0)
input()
slow_divergence.main()
input()
`;

test("the timeline shows a divergence, and its steps and runs reach the hints", async ({
  workbench,
  workspace,
}) => {
  const { page } = workbench;
  const source = workspace.read(FILE);
  workspace.write(FILE, source.replace("range(1, 1001)", "range(1, 41)"));
  await workspace.runOutside(FILE);
  workspace.write(FILE, source);
  await workspace.runOutside(FILE);
  const editor = await workbench.open(FILE);
  const prediction = editor.line("hidden @ params");
  await expect(prediction).toContainText("⚠");
  await expect(editor.lens(TRACED)).toBeVisible();

  const hover = await editor.hover("prediction - targets", "error", "log scale");
  await expect(hover).toContainText(/[▁-█]{20,}×/);
  await workbench.screenshot("sparkline", [hover, editor.line("return jnp.mean")]);
  await hover.getByText("Timeline").click();

  const timeline = workbench.webview;
  const reminder = page.locator('[id="jaxscope.jaxscope.shown"]');
  const story = timeline.getByLabel("What happened");
  await expect(story).toContainText(/Step \d+ slow_divergence.py:1\d/);
  await expect(story).toContainText("started to grow");
  for (const leaf of ["encode", "decode", "bias"]) {
    await expect(timeline.getByLabel(`gradient of params['${leaf}']`)).toBeChecked();
  }

  await test.step("ticking a variable plots it", async () => {
    const chart = timeline.locator("canvas").first();
    const picture = () => chart.evaluate((canvas: HTMLCanvasElement) => canvas.toDataURL());
    const before = await picture();
    await timeline.getByLabel("Filter variables").fill("rate");
    await timeline.getByLabel("value of rate").check();
    await expect.poll(picture).not.toBe(before);
    await timeline.getByLabel("value of rate").uncheck();
    await timeline.getByLabel("Filter variables").fill("");
  });

  await test.step("a click picks a step", async () => {
    await timeline.locator(".u-over").last().click();
    await expect(timeline.locator("output")).toContainText("in the hints");
    const step = /\d+/.exec(await timeline.locator("output").innerText())?.[0];
    await expect(reminder).toContainText(`step ${step}`);
    await expect(prediction).toContainText(/f32\[128\]\s∇\s\d/);
    await workbench.screenshot("timeline", [workbench.editorArea]);
  });

  await test.step("so does the keyboard", async () => {
    await timeline.getByLabel("Step", { exact: true }).press("Home");
    await expect(reminder).toHaveText(/step 1$/);
    await expect(prediction).toContainText(/∇\s0\.15/);
    await timeline.getByText("Back to the latest").click();
    await expect(reminder).toBeHidden();
    await expect(prediction).toContainText("⚠");
  });

  await test.step("the earlier run", async () => {
    await timeline.getByLabel("Run", { exact: true }).selectOption({ index: 1 });
    await expect(timeline.locator("output")).toHaveText("step 40");
    await expect(reminder).toContainText("run of");
    await expect.poll(() => editor.gutter()).toEqual([]);
    await reminder.click();
    await workbench.pick("The latest");
    await expect(prediction).toContainText("⚠");
    await expect(story).toContainText("started to grow");
  });

  await test.step("a run that is under way", async () => {
    const shownRun = timeline.getByLabel("Run", { exact: true }).locator("option:checked");
    workspace.write("live.py", LIVE);
    // It goes on only when it is given a line, so each state lasts until it has been seen.
    const run = workspace.runOutside("live.py");
    await expect(shownRun).toHaveText(/live\.py · no findings, unfinished$/);
    await expect(timeline.getByText("has no timeline")).toBeVisible();
    run.child.stdin?.write("\n");
    await expect(shownRun).toHaveText(/live\.py · 1 error.*, unfinished$/);
    await expect(story).toBeVisible();
    await expect(story).toContainText(/Step \d+ slow_divergence.py:1\d/);
    run.child.stdin?.end("\n");
    await run;
    await expect(shownRun).toHaveText(/live\.py · 1 error(?!.*unfinished)/);
  });
});
