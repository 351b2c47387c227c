import type { FrameLocator } from "@playwright/test";
import { expect, test } from "./harness";

const EMBEDDINGS = "train_embeddings.py";
const RNN = `import jax
import jax.numpy as jnp


# jaxscope: args 1.5, f32[30]
def unroll(weight, inputs):
    def cell(state, x):
        grown = weight * state
        state = grown + x
        return state, None

    with jax.named_scope("<img src=x>"):
        last, _ = jax.lax.scan(cell, 0.0, inputs)
    return jnp.abs(last) / 2
`;

function graphIn(frame: FrameLocator) {
  const box = (title: string) =>
    frame.locator("[data-box]:not(.port) > .title").filter({ hasText: title });
  return { frame, box, selected: frame.locator(".selected > .title") };
}

test("a finding opens its call's graph, linked to the source", async ({ workbench, workspace }) => {
  await workspace.haveRun(EMBEDDINGS);
  const editor = await workbench.open(EMBEDDINGS);
  await editor.goTo(workspace.lineOf(EMBEDDINGS, "jnp.sqrt"));
  const hover = await editor.hover("return jnp.sqrt", "sqrt", "Show the gradient graph");
  await hover.getByText("Show the gradient graph").click();

  const { frame, box, selected } = graphIn(workbench.webview);
  await expect(frame.locator("#notes")).toContainText("The real data of call", { timeout: 90_000 });
  await expect(frame.locator(".birth")).toContainText("sqrt");
  await expect(frame.locator(".label").filter({ hasText: "∂ inf" })).toBeVisible();
  await expect(frame.locator("#amplifiers li").first()).toContainText("return jnp.sqrt(squared)");

  await expect(hover).toBeHidden();
  await workbench.screenshot("graph", [workbench.editorArea]);
  await box("squared").first().click();
  const line = workspace.lineOf(EMBEDDINGS, "squared = ");
  await expect(editor.root.locator(".active-line-number")).toHaveText(String(line));
  await editor.line("similar * gap").click({ position: { x: 45, y: 5 } });
  await expect(selected).toContainText("pull");
  await editor.line("return jnp.sqrt").click({ position: { x: 45, y: 5 } });
  await expect(frame.locator("#details")).toContainText("∂ inf");

  await test.step("it follows lines that have moved", async () => {
    await editor.append(1, "\n\n");
    await box("pull").first().click();
    const moved = workspace.lineOf(EMBEDDINGS, "pull = ") + 2;
    await expect(editor.root.locator(".active-line-number")).toHaveText(String(moved));
    await editor.line("jnp.sum((a - b)").click({ position: { x: 45, y: 5 } });
    await expect(selected).toContainText("squared");
    await workbench.command("File: Revert File");
  });

  await test.step("it is there again after a reload", async () => {
    await Promise.all([
      workbench.page.waitForEvent("load"),
      workbench.command("Developer: Reload Window"),
    ]);
    await expect(frame.locator(".birth")).toContainText("sqrt", { timeout: 90_000 });
    await editor.line("similar * gap").click({ position: { x: 45, y: 5 } });
    await expect(selected).toContainText("pull");
  });

  await test.step("its quick fix opens it too", async () => {
    await workbench.command("View: Close Editors in Other Groups");
    await expect(workbench.page.locator("iframe.webview:visible")).toHaveCount(0);
    await editor.quickFix(workspace.lineOf(EMBEDDINGS, "jnp.sqrt"), "Show the gradient graph");
    await expect(frame.locator(".birth")).toContainText("sqrt");
  });
});

test("a lens opens a function that never ran", async ({ workbench, workspace }) => {
  workspace.write("rnn.py", RNN);
  const editor = await workbench.open("rnn.py");
  await editor.lens("∇ graph").click();

  const { frame, box, selected } = graphIn(workbench.webview);
  await expect(frame.locator("#notes")).toContainText("Invented values", { timeout: 90_000 });
  await expect(frame.locator("#amplifiers li").first()).toContainText("(×1.5, 30 times)");
  await frame.locator(".slider").fill("29");
  await expect(frame.locator(".caption")).toHaveText("iteration 28: ∇ 1.1");
  await expect(box("grown").locator("..").locator(".numbers")).toContainText(/∇ -?0\.75$/);
  await workbench.screenshot("graph-loop", [workbench.editorArea]);

  await frame.locator("#search").fill("<img");
  await expect(frame.locator(".found").first()).toBeVisible();
  await expect(frame.locator("img")).toHaveCount(0);
  await frame.locator("#search").fill("abs");
  await frame.locator("#search").press("Enter");
  await expect(selected).toContainText("abs");
  await frame.locator("#search").press("Escape");
  await workbench.page.keyboard.press("ArrowLeft");
  await workbench.page.keyboard.press("ArrowLeft");
  await expect(selected).toContainText("▸ return");
  await expect(box("abs")).toHaveCount(0);
  const before = await frame.locator("#world").getAttribute("transform");
  await workbench.page.keyboard.press("+");
  await expect(frame.locator("#world")).not.toHaveAttribute("transform", before ?? "");

  await test.step("Arguments… draws it again, and so it does after a mistake", async () => {
    const redraw = async (args: string, cotangent: string) => {
      const title = workbench.page.locator(".quick-input-title");
      await frame.getByRole("button", { name: "Arguments…" }).click();
      await expect(title).toHaveText("Arguments for unroll");
      await workbench.answer(args);
      await expect(title).toHaveText("Cotangent for the result of unroll");
      await workbench.answer(cotangent);
    };
    await redraw("2.0, [1.0, 1.0, 1.0]", "[1.0, 2.0]");
    await expect(frame.getByRole("status")).toContainText("the cotangent has the shape [2]");
    await redraw("2.0, [1.0, 1.0, 1.0]", "4");
    await expect(frame.locator("#notes")).toContainText("its result is as you gave it");
    // The result is (w² + w + 1) / 2.
    await expect(box("weight").locator("..").locator(".numbers")).toHaveText(/^= 2\s+∇ 10$/);
  });
});
