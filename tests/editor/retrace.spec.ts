import { expect, test } from "./harness";

const PROGRAM = `import jax
import numpy as np


@jax.jit
def total(batch):
    return batch["x"].sum()


for length in (17, 18, 21, 22, 18):
    total({"x": np.ones((32, length))})
`;

test("a run's recompilations show as a warning and a lens", async ({ workbench, workspace }) => {
  workspace.write("ragged.py", PROGRAM);
  const editor = await workbench.open("ragged.py");
  await workbench.runButton.click();
  await expect(workbench.terminal).toContainText("1 warning");
  await expect(workbench.editorArea).toContainText(/5\scalls\s·\s4\scompilations/);
  await expect.poll(() => editor.linesWith(".squiggly-warning")).toHaveLength(1);
  const hover = await editor.hover('total({"x"', "total", "compiled 4 times");
  await expect(hover).toContainText("f32[32,17] → f32[32,18]");
  await workbench.screenshot("retrace");
});
