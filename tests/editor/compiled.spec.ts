import { expect, test } from "./harness";

const STOPPED = ".debug-top-stack-frame-line";

const PROGRAM = `import jax
import jax.numpy as jnp


def cell(h, t):
    drive = jnp.sin(jnp.arange(32.0) / 5)[:, None] * jnp.cos(jnp.arange(48.0) / 7)
    h = 1.1 * h + drive
    energy = jnp.nanmean(h**2)
    return h, energy


@jax.jit
def unroll(h):
    return jax.lax.scan(cell, h, jnp.arange(100))


unroll(jnp.ones((3, 32, 48)).at[2, 8, 12].set(jnp.nan))
`;

test("a conditional breakpoint in a scan, a step and the array view", async ({
  workbench,
  workspace,
  debug,
}) => {
  const { page, sideBar, editorArea } = workbench;
  workspace.write("recurrent.py", PROGRAM);
  const line = workspace.lineOf("recurrent.py", "h = 1.1 * h");
  const editor = await workbench.open("recurrent.py");
  await editor.goTo(line);
  await workbench.command("Debug: Add Conditional Breakpoint...");
  await expect(page.locator(".breakpoint-widget .monaco-editor.focused")).toBeVisible();
  await page.keyboard.insertText("jnp.nanmax(h) > 100");
  await page.keyboard.press("Enter");
  await expect
    .poll(() => editor.linesWith(".codicon-debug-breakpoint-conditional"))
    .toEqual([line]);
  await page.keyboard.press("F5");

  // The largest element follows h ← 1.1 h + 1 from 1, so it is 11 × 1.1ᵗ − 10.
  await expect.poll(() => editor.linesWith(STOPPED)).toEqual([line]);
  await expect(debug.variable("t")).toContainText("i32[] 25");
  await debug.scope("JAX").click();
  await expect(debug.variable("iteration")).toContainText("25");

  await page.keyboard.press("F10");
  await expect.poll(() => editor.linesWith(STOPPED)).toEqual([line + 1]);
  await expect(debug.variable("h")).toContainText("max 121.1");
  await workbench.screenshot("debug-scan", [sideBar, editorArea]);

  await debug.variable("h").click({ button: "right" });
  const item = page.getByRole("menuitem", { name: "View Array" });
  // A menu ignores clicks in its first moments, and nothing shows when those are over.
  await item.hover();
  await expect(item).toBeFocused();
  await page.keyboard.press("Enter");
  const view = workbench.webview;
  await expect(view.locator("h1")).toHaveText("h: f32[3,32,48]");
  await expect(view.locator("#heat-map rect")).toHaveCount(32 * 48);
  await expect(view.locator("#heat-map .nan")).toHaveCount(0);
  await view.getByRole("spinbutton").fill("2");
  await expect(view.locator("#heat-map .nan title")).toHaveText("[2, 8, 12] NaN");
  await expect(view.locator("#summary")).toContainText("1 NaN");
  await expect(view.locator("#histogram")).toBeInViewport();
  await workbench.screenshot("debug-array", [editorArea]);

  await workbench.command("Remove All Breakpoints");
  await workbench.command("Debug: Continue");
  await expect(debug.sessionBadge).toBeHidden();
  await expect(view.locator("#picture")).toContainText("while the program is stopped");
});

test('"Debug this" stops at a NaN in the backward pass', async ({
  workbench,
  workspace,
  debug,
}) => {
  const file = "train_embeddings.py";
  const line = workspace.lineOf(file, "jnp.sqrt(squared)");
  await workspace.haveRun(file);
  const editor = await workbench.open(file);
  await expect.poll(() => editor.linesWith(".squiggly-error")).toEqual([line]);
  await editor.quickFix(line, "Debug this");

  const widget = workbench.page.locator(".exception-widget");
  await expect(widget).toContainText("derivative of `sqrt`");
  await expect(widget).toContainText("call 134");
  await expect.poll(() => editor.linesWith(STOPPED)).toEqual([line]);
  await expect(debug.frames).toContainText(["distance", "contrastive_loss", "train_step", "main"]);
  await expect(debug.variable("squared")).toContainText("f32[32] min 0 ");
  await debug.scope("Gradients").click();
  await expect(debug.variable("a").last()).toContainText("f32[32,16] 16 NaN");
  await expect(workbench.page.locator(".debug-breakpoints")).toContainText("NaN");
  await workbench.screenshot("debug-nan", [workbench.sideBar, workbench.editorArea]);
  await debug.stop();
});

const ROOTS = `import jax
import jax.numpy as jnp


def cell(h, x):
    lower = h - x
    root = jnp.sqrt(lower)
    return lower, root


@jax.jit
def roots(h, count):
    start = 2 * h
    return jax.lax.scan(cell, start, count)[1]


healthy = roots(50.0, jnp.ones(9))
again = roots(20.0, jnp.ones(9))
print(roots(2.25, jnp.ones(9)))
`;

test("steps into a compiled call, to a caller's variables, and back from a NaN", async ({
  workbench,
  workspace,
  debug,
}) => {
  const { page } = workbench;
  workspace.write("roots.py", ROOTS);
  const launch = { type: "jaxscope", request: "launch", name: "Roots", program: "roots.py" };
  await workbench.configure({}, [{ ...launch, breakOnNaN: true }]);
  const editor = await workbench.open("roots.py");
  const expectStop = (text: string) =>
    expect.poll(() => editor.linesWith(STOPPED)).toEqual([workspace.lineOf("roots.py", text)]);
  await editor.goTo(workspace.lineOf("roots.py", "again = "));
  await page.keyboard.press("F9");
  await expect.poll(() => editor.linesWith(".codicon-debug-breakpoint")).toHaveLength(1);
  await page.keyboard.press("F5");
  await expectStop("again = ");

  await test.step("Step Into, though the call is compiled already", async () => {
    await workbench.command("Debug: Step Into");
    await expectStop("start = 2 * h");
    await expect(debug.variable("h")).toContainText("f32[] 20");
    await workbench.command("Debug: Step Over");
    await expectStop("return jax.lax.scan");
    await workbench.command("Debug: Step Into");
    await expectStop("lower = h - x");
  });

  await test.step("the caller has its variables", async () => {
    await debug.frames.filter({ hasText: /^roots/ }).click();
    await expect(debug.variable("start")).toContainText("f32[] 40");
  });

  await test.step("Step Back", async () => {
    await workbench.command("Debug: Continue");
    await expectStop("root = jnp.sqrt");
    await expect(debug.variable("lower")).toContainText("-0.5");
    const back = workbench.sideBar.getByRole("button", { name: "Step Back" });
    await back.click();
    await expectStop("lower = h - x");
    await back.click();
    await expectStop("return lower, root");
    await expect(debug.variable("root")).toContainText("0.7071");
    await workbench.screenshot("debug-back", [workbench.sideBar, workbench.editorArea]);
  });
  await debug.stop();
  await workbench.command("Remove All Breakpoints");
});
