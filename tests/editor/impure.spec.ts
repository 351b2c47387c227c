import { expect, test } from "./harness";

const FILE = "jitter.py";
const SOURCE = `import time

import jax


@jax.jit
def jitter(points):
    seed = 0
    key = jax.random.PRNGKey(seed)
    return points + jax.random.normal(key, points.shape)
`;

test("a clock-seeded key is flagged in a file that never ran", async ({ workbench, workspace }) => {
  workspace.write(FILE, SOURCE);
  const editor = await workbench.open(FILE);
  const warned = () => editor.linesWith(".squiggly-warning");
  await editor.append(8, " + int(time.time())");
  await expect.poll(warned, { timeout: 90_000 }).toEqual([8]);
  const hover = await editor.hover("seed = 0", "time.time", "is read only while tracing");
  await expect(hover).toContainText("traced again");
  await workbench.screenshot("impure", [hover, editor.line("@jax.jit"), editor.line("return")]);
  expect(workspace.has(".jaxscope/runs")).toBe(false);

  await editor.dismissHover();
  await editor.append(8, "  # jaxscope: ignore[impure]");
  await expect.poll(warned).toEqual([]);
});
