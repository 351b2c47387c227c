import { expect, test } from "./harness";
import { TRACED } from "./harness/textEditor";

const FILE = "train_classifier.py";
const STATISTICS = /f32\[64,32\]\sμ\s\S+\s∇\s\d/;

test("a healthy run leaves hints, which have a hover and a switch", async ({
  workbench,
  workspace,
}) => {
  const editor = await workbench.open(FILE);
  await editor.goTo(workspace.lineOf(FILE, "def cross_entropy"));
  const hidden = editor.line("jnp.tanh");
  await expect(hidden).not.toContainText("∇");

  await workspace.runOutside(FILE);
  await expect(hidden).toContainText(/f32\[64,32\]\s∇\s\d/);
  await workbench.configure({ "jaxscope.inlayHints.show": "statistics" });
  await expect(hidden).toContainText(STATISTICS);
  await expect(editor.line("jax.nn.log_softmax")).toContainText("∇");
  await expect(editor.line("def predict")).toContainText("f32[64,2]");
  await expect(editor.lens(TRACED)).toBeVisible();
  // More than VS Code's own allowance for one line.
  await expect(editor.line("def cross_entropy")).toContainText(/i32\[64\]/);
  expect(await editor.gutter()).toEqual([]);
  await workbench.screenshot("hints", [editor.line("def predict"), editor.line("len(labels)")]);

  await test.step("an array's hover", async () => {
    const hover = await editor.hover("jnp.tanh", "μ", "norm");
    for (const statistic of [/min/, /max/, /mean/, /nan/i, /inf/, /grad|∇/]) {
      await expect(hover).toContainText(statistic);
    }
    await workbench.screenshot("hint-hover-array");
  });

  await test.step("a pytree's hover, leaf by leaf", async () => {
    const hover = await editor.hover("def cross_entropy", "∇", "w1");
    for (const leaf of ["b1", "w2", "b2"]) await expect(hover).toContainText(leaf);
    await workbench.screenshot("hint-hover", [hover, editor.line("len(labels)")]);
    await editor.dismissHover();
  });

  await test.step("the switch", async () => {
    await workbench.command("jaxscope: Toggle Inlay Hints");
    await expect(hidden).not.toContainText("∇");
    await workbench.command("jaxscope: Toggle Inlay Hints");
    await expect(hidden).toContainText(STATISTICS);
  });
});
