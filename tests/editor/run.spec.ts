import * as fs from "node:fs";
import { expect, test } from "./harness";

test("the Run button reports a backward NaN, and marks its line", async ({
  workbench,
  workspace,
}) => {
  const file = "train_embeddings.py";
  const line = workspace.lineOf(file, "jnp.sqrt(squared)");
  const editor = await workbench.open(file);
  await workbench.runButton.dblclick();
  await workbench.resizePanel(440);
  await editor.goTo(line);

  await expect(workbench.terminal).toContainText(`${file}:${line}`);
  await expect(workbench.terminal).toContainText("^^^^");
  await expect(workbench.terminal).toContainText("1 error");
  await expect(editor.line("jnp.sum")).toContainText("∇");
  await expect.poll(() => editor.gutter()).toEqual([{ line, icon: "backward-dark" }]);
  await expect(workbench.panel.locator(".codicon-loading")).toHaveCount(0);
  await expect(workbench.page.locator(".quick-input-widget")).toBeHidden();
  expect(fs.readdirSync(workspace.path(".jaxscope/runs"))).toHaveLength(1);
  await workbench.screenshot("run", [workbench.editorArea, workbench.panel]);
});

test("it saves first, and no shell reads the file's name", async ({ workbench, workspace }) => {
  const file = `it's "a" $HOME & more.py`;
  workspace.write(file, "import os\nprint('ran in', os.path.basename(os.getcwd()))\n");
  const editor = await workbench.open(file);
  await editor.append(2, "; print(6 * 7, 'was saved')");
  await workbench.runButton.click();
  await expect(workbench.terminal).toContainText("ran in my project");
  await expect(workbench.terminal).toContainText("42 was saved");
});
