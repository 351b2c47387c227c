import { execFile } from "node:child_process";
import * as path from "node:path";
import { promisify } from "node:util";
import { expect, test } from "./harness";
import { ENVIRONMENTS, pythonOf, ROOT, USERS_VARIABLES } from "./harness/paths";
import { TextEditor } from "./harness/textEditor";

const FILE = "work.ipynb";
const CELLS = [
  "%load_ext jaxscope\nimport jax, jax.numpy as jnp",
  "def distance(x):\n    square = (x * x).sum()\n    return jnp.sqrt(square)",
  "gradient = jax.jit(jax.grad(distance))(jnp.zeros(7))",
];
// VS Code cannot start a kernel without the Jupyter extension.
const RUN_CELLS = `
import pathlib, sys, kernels
with kernels.kernel(pathlib.Path.cwd(), sys.argv[1]) as kernel:
    for cell in sys.argv[2:]:
        assert kernel.run(cell).error is None
`;

test("a notebook's cells have hovers, markers and hints", async ({ workbench, workspace }) => {
  const { page } = workbench;
  const code = (source: string) => ({ cell_type: "code", metadata: {}, outputs: [], source });
  const cells = [{ cell_type: "markdown", metadata: {}, source: "Distances" }, ...CELLS.map(code)];
  const metadata = { language_info: { name: "python" } };
  workspace.write(FILE, JSON.stringify({ cells, metadata, nbformat: 4, nbformat_minor: 4 }));
  await workbench.openTab(FILE);
  const root = page.locator(".code-cell-row .monaco-editor").filter({ hasText: "square" });
  const cell = new TextEditor(page, FILE, false, root);

  await expect(cell.lens("f32[7]")).toBeVisible();
  await cell.hover("def distance", "distance", "reduce_sum");
  await workbench.screenshot("notebook-hover");
  await cell.dismissHover();

  await promisify(execFile)(pythonOf(ENVIRONMENTS.newest), ["-c", RUN_CELLS, FILE, ...CELLS], {
    cwd: workspace.root,
    env: { ...USERS_VARIABLES, PYTHONPATH: path.join(ROOT, "tests") },
  });
  await expect(root.locator(".squiggly-error")).toHaveCount(1);
  await expect(cell.line("x * x")).toContainText("∇");
  await cell.hover("jnp.sqrt(square)", "sqrt", "backward pass");
  await workbench.screenshot("notebook", [workbench.editorArea]);
});
