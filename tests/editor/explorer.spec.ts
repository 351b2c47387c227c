import { expect, test } from "./harness";

const FILE = "rnn.py";
const SOURCE = `import jax
import jax.numpy as jnp


def unroll(w, xs):
    def cell(state, x):
        with jax.named_scope("cell"):
            mixed = w @ state + x
            new = jnp.tanh(mixed)
        return new, None

    start = jnp.zeros(len(w))
    with jax.named_scope("unroll"):
        last, _ = jax.lax.scan(cell, start, xs)
    loss = jnp.sum(last**2)
    return loss


unroll(jnp.eye(64), jnp.ones((100, 64)))
`;

test.beforeEach(({ workspace }) => workspace.write(FILE, SOURCE));

test("the views are linked to the source, and follow it", async ({ workbench }) => {
  const { page } = workbench;
  const source = await workbench.open(FILE);
  const jaxpr = workbench.view("unroll.jaxpr");

  await test.step("a hover's link opens the jaxpr", async () => {
    await expect(source.lens("xs: f32[100,64]")).toBeVisible();
    const hover = await source.hover("def unroll", "unroll", "StableHLO");
    await workbench.screenshot("function-hover");
    await hover.getByRole("link", { name: "jaxpr", exact: true }).click();
    await expect(jaxpr.line("tanh")).toContainText(/new:f32\[64\]\s=\stanh\smixed/);
  });

  await test.step("each side highlights the other", async () => {
    await source.goTo(8);
    await expect.poll(() => jaxpr.highlighted()).toMatch(/dot_general[\s\S]*add/);
    expect(await jaxpr.highlighted()).not.toContain("tanh");
    await workbench.screenshot("linked-views", [workbench.editorArea]);
    await jaxpr.line("reduce_sum").click({ position: { x: 60, y: 5 } });
    await expect.poll(() => source.highlighted()).toContain("jnp.sum");
  });

  await test.step("it folds, and leads to the source", async () => {
    await jaxpr.line("scan[").click({ position: { x: 60, y: 5 } });
    await workbench.command("Fold");
    await expect(jaxpr.line("tanh")).toBeHidden();
    await workbench.command("Unfold");
    await expect(jaxpr.line("tanh")).toBeVisible();
    await jaxpr.line("tanh").click({ position: { x: 100, y: 5 } });
    await jaxpr.expectFocus();
    await page.keyboard.press("F12");
    await expect(page.locator(".editor-group-container.active .active-line-number")).toHaveText(
      "9",
    );
    await expect(page.locator(".editor-group-container.active .tab.active")).toContainText(FILE);
  });

  await test.step("it refreshes, and shows what changed since the last save", async () => {
    await expect(source.root).toHaveCount(1);
    await source.append(15, " +");
    await expect(jaxpr.line("Out of date")).toContainText(/syntax\serror/);
    await page.keyboard.insertText(" jnp.exp(2.0)");
    await expect(jaxpr.line("exp")).toBeVisible();
    await jaxpr.line("tanh").click({ position: { x: 100, y: 5 } });
    await workbench.editorArea.getByLabel("Compare with Saved Source").click();
    await expect(page.locator(".monaco-diff-editor .line-insert").first()).toBeVisible();
    await workbench.screenshot("diff");
    await page.locator(".tab").filter({ hasText: "saved" }).click({ button: "middle" });
  });

  await test.step("StableHLO of the gradient, and HLO", async () => {
    await jaxpr.line("scan[").click({ position: { x: 60, y: 5 } });
    await workbench.command("jaxscope: Switch Between Function and Gradient");
    await expect(workbench.view("∇unroll.jaxpr").line("gradient")).toBeVisible();
    await workbench.command("jaxscope: Show StableHLO");
    const stablehlo = workbench.view("∇unroll.stablehlo");
    await expect(stablehlo.line("Lowered")).toContainText("cpu");
    await source.line("jnp.tanh").click({ position: { x: 20, y: 5 } });
    await expect.poll(() => stablehlo.highlighted()).toContain("stablehlo.tanh");
    await workbench.screenshot("stablehlo");
    await workbench.command("jaxscope: Show Optimised HLO");
    await expect(workbench.view("unroll.cell.hlo").root).toBeVisible();
    await expect.poll(() => workbench.view("unroll.cell.hlo").highlighted()).toContain("tanh");
    await workbench.screenshot("hlo");
  });
});

test("a line's hover, the tree, the lens and an error", async ({ workbench }) => {
  const source = await workbench.open(FILE);
  // The lens first: until the trace ends, hints may be those that VS Code kept from the last test.
  await expect(source.lens("xs: f32[100,64]")).toBeVisible();
  await expect(source.line("w @ state")).toContainText("f32[64]");
  // The first hover starts XLA's compilation, and does not wait long for it.
  await source.hover("w @ state", "@", "transpose(jvp(unroll))/while/body/cell");
  await workbench.expectState("ready");
  const hover = await source.hover("w @ state", "@", "HLO (cpu)");
  await expect(hover).toContainText("transpose(jvp(unroll))/while/body/cell");
  await workbench.screenshot("line-hover", [hover, source.line("w @ state")]);
  await source.dismissHover();

  await test.step("the tree", async () => {
    await source.goTo(15);
    await workbench.command("jaxscope: Focus on Name Stacks View");
    // An earlier test's run may have brought the model view, which takes most of the room.
    const model = workbench.sideBar.getByRole("button", { name: "Model Section", expanded: true });
    if (await model.isVisible()) await model.click();
    await expect(workbench.scope("cell")).toContainText("832 kFLOP");
    await workbench.scope("cell").click();
    await expect(source.root.locator(".active-line-number")).toHaveText("8");
    await expect(workbench.scope("transpose(jvp(unroll))")).toBeVisible();
    await workbench.screenshot("name-stacks", [workbench.sideBar]);
  });

  await test.step("typed arguments that do not fit", async () => {
    // VS Code drops a pending refresh of lenses when an editor loses the focus, until it is back.
    await source.goTo(5);
    await source.lens("xs: f32[100,64]").click();
    await workbench.page.locator(".quick-input-box input").fill("f32[3, f33[2]");
    const message = workbench.page.locator(".quick-input-message:visible");
    await expect(message).toContainText("is not a list of arguments");
    await workbench.page.locator(".quick-input-box input").fill("");
    await workbench.answer("f32[8,8], f32[5,3]");
    await expect(source.lens("does not trace")).toBeVisible();
    await expect.poll(() => source.linesWith(".squiggly-error")).toEqual([8]);
    await expect(source.line("jnp.zeros")).not.toContainText("f32[");
    await source.hover("w @ state", "@", "do not broadcast together");
  });
});

const MISFIT = `import jax
import jax.numpy as jnp


def predict(w, x):
    return jnp.tanh(x @ w)


def main():
    w = jnp.ones((3, 2))
    train, test = jnp.ones((64, 3)), jnp.ones((16, 4))
    jax.vmap(predict, (None, 0))(w, train)
    jax.vmap(predict, (None, 0))(w, test)
`;

test("the one call that does not fit is underlined, until it is mended", async ({
  workbench,
  workspace,
}) => {
  workspace.write("misfit.py", MISFIT);
  const editor = await workbench.open("misfit.py");
  await expect.poll(() => editor.linesWith(".squiggly-error")).toEqual([6, 13]);
  const hover = await editor.hover("(w, test)", "vmap", "predict(w: f32[3,2], x: f32[4])");
  await workbench.screenshot("trace-error", [
    hover,
    editor.line("def predict"),
    editor.line("(w, test)"),
  ]);
  await editor.dismissHover();
  await editor.append(11, "[:, :3]");
  await expect.poll(() => editor.linesWith(".squiggly-error")).toEqual([]);
});
