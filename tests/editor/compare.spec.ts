import * as fs from "node:fs";
import * as path from "node:path";
import { expect, test } from "./harness";
import { ROOT } from "./harness/paths";
import { TRACED } from "./harness/textEditor";

const FILE = "standardise.py";

test("the manual's comparison marks its line, and hints at how it grows", async ({
  workbench,
  workspace,
}) => {
  const page = fs.readFileSync(path.join(ROOT, "docs/compare.md"), "utf8");
  workspace.write(FILE, /```python\n(.*?)```/s.exec(page)?.[1] ?? "");
  const run = workspace.runOutside(FILE);
  const editor = await workbench.open(FILE);
  await run;
  await editor.goTo(workspace.lineOf(FILE, "mean = x.mean"));
  await workbench.command("jaxscope: Compare With…");
  await workbench.pick(/float64/);

  await expect(workbench.terminal).toContainText("differs as written and in float64, at 1 line");
  await expect(editor.line("jnp.sqrt")).toContainText("Δ");
  await expect(editor.line("= x.mean(0)")).not.toContainText("Δ");
  await expect(editor.lens(TRACED)).toBeVisible();
  await workbench.screenshot("compare", [workbench.editorArea, workbench.panel]);
  await editor.hover("(x * x).mean", "var", /var.* is .* as written, and .* in float64/);
});
