import { expect, test } from "./harness";

const FILE = "autoencoder.py";
const SOURCE = `import jax
import jax.numpy as jnp


def loss(params, x):
    latent = 3 * jnp.tanh(x @ params["encoder"])
    code = jnp.round(latent)
    return jnp.mean((code @ params["decoder"] - x) ** 2)


@jax.jit
def step(params, x):
    grads = jax.grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads)


params = {"encoder": jnp.eye(6, 3), "decoder": jnp.eye(3, 6)}
for _ in range(100):
    params = step(params, jnp.ones((128, 6)))
`;

test("a silent fault has a marker, ∇ 0, a page and a quick fix", async ({
  workbench,
  workspace,
}) => {
  workspace.write(FILE, SOURCE);
  const run = workspace.runOutside(FILE);
  const editor = await workbench.open(FILE);
  await run;
  await expect.poll(() => editor.gutter()).toEqual([{ line: 7, icon: "silent-dark" }]);
  await expect(editor.line("latent")).toContainText(/∇\s0/);
  await expect(editor.lens(/Replay/)).toBeVisible();
  const hover = await editor.hover("jnp.round(latent)", "round", "its derivative is zero");
  await workbench.screenshot("silent", [hover, editor.line("def loss"), editor.line("tree.map")]);

  await hover.getByText("no-gradient").first().click();
  await expect(workbench.page.getByRole("tab", { name: /Preview no-gradient/ })).toBeVisible();

  await editor.line("def loss").click();
  await editor.quickFix(7, /Pass the gradient straight through/);
  await expect(editor.line("jnp.round")).toContainText("stop_gradient(latent)");
  await expect.poll(() => editor.gutter()).toEqual([{ line: 7, icon: "silent-stale-dark" }]);
});
