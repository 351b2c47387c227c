import { expect, test } from "./harness";

const FILE = "train_embeddings.py";

test("a function that never ran shows its jaxpr, in colour", async ({ workbench, workspace }) => {
  const editor = await workbench.open(FILE);
  await editor.goTo(workspace.lineOf(FILE, "def distance"));
  const hover = await editor.hover("def distance", "distance", "reduce_sum");

  const colourOf = (text: string) =>
    hover
      .locator(".monaco-tokenized-source span")
      .filter({ hasText: new RegExp(`^\\s*${text}\\s*$`) })
      .last()
      .evaluate((token) => getComputedStyle(token).color);
  const colours = await Promise.all(["lambda", "f32", "reduce_sum", "axes"].map(colourOf));
  expect(new Set(colours).size).toBe(colours.length);
  await workbench.screenshot("hover", [hover, editor.line("return jnp.sqrt")]);
});

test("a hover shows text that is not saved yet", async ({ workbench, workspace }) => {
  const editor = await workbench.open(FILE);
  await editor.append(workspace.lineOf(FILE, "jnp.sqrt(squared)"), " * jnp.tanh(squared)");
  await editor.hover("def distance", "distance", "tanh");
});
