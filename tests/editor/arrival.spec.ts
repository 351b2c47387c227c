import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import * as path from "node:path";
import { expect, test } from "./harness";
import { ENVIRONMENTS, pythonOf } from "./harness/paths";
import { TextEditor } from "./harness/textEditor";

test("the walkthrough leads to a marker", async ({ workbench, workspace }) => {
  const { page } = workbench;
  await workbench.command("Welcome: Open Walkthrough...");
  await workbench.pick("Get started with jaxscope");
  await page.locator(".getting-started-step", { hasText: "Run a program" }).click();
  const picture = page.locator(".getting-started-media img");
  await expect(picture).not.toHaveJSProperty("naturalWidth", 0);
  await workbench.screenshot("walkthrough");

  await page.getByRole("button", { name: "Open the Example", exact: true }).click();
  await workbench.runButton.click();
  const example = new TextEditor(page, "train_embeddings.py");
  await expect(workbench.terminal).toContainText("jaxscope: 1 error", { timeout: 120_000 });
  await example.goTo(workspace.lineOf("train_embeddings.py", "jnp.sqrt"));
  await expect.poll(() => example.gutter()).toHaveLength(1);
  expect(workspace.has(".jaxscope")).toBe(false);
  await workbench.screenshot("walkthrough-marker");

  await test.step("opening it again keeps the user's edits", async () => {
    await example.append(workspace.lineOf("train_embeddings.py", "jnp.sqrt"), "  # mine");
    await workbench.command("File: Save");
    await expect(page.locator(".tab.dirty")).toHaveCount(0);
    await workbench.command("View: Close Editor");
    await expect(example.root).toHaveCount(0);
    await page.getByRole("button", { name: "Open the Example", exact: true }).click();
    await expect(example.root).toBeVisible();
    await example.goTo(workspace.lineOf("train_embeddings.py", "jnp.sqrt"));
    await expect(example.line("jnp.sqrt")).toContainText("# mine");
  });
});

const MODEL = `import os, time, jax, jax.numpy as jnp
def slow(x):
    while not os.path.exists("go"):
        time.sleep(0.05)
    return jnp.tanh(x)
def loss(x):
    return jnp.log(x)
print(jax.jit(loss)(-1.0))
`;

test("each folder of a workspace has its own interpreter", async ({ workbench, scratch }) => {
  const { page } = workbench;
  const at = (file: string) => path.join(scratch, "two [roots]", file);
  for (const folder of ["site", "lab"]) {
    fs.mkdirSync(at(`${folder}/.vscode`), { recursive: true });
    fs.writeFileSync(at(`${folder}/${folder}_model.py`), MODEL);
  }
  execFileSync(pythonOf(ENVIRONMENTS.jaxOnly), ["-m", "venv", "--without-pip", at("site/.venv")]);
  fs.symlinkSync(ENVIRONMENTS.jaxOnly, at("lab/.venv"));
  const folders = [{ path: "site" }, { path: "lab" }];
  fs.writeFileSync(at("both.code-workspace"), JSON.stringify({ folders }));
  const home = page.url();
  await page.goto(
    new URL(`?workspace=${encodeURIComponent(at("both.code-workspace"))}`, home).href,
  );
  const lab = await workbench.open("lab_model.py");

  await test.step("a slow view opens at once, even from a cold start", async () => {
    await lab.goTo(3);
    await workbench.command("jaxscope: Show jaxpr");
    const view = workbench.view("slow.jaxpr");
    await expect(view.line("Tracing")).toBeVisible();
    await workbench.screenshot("slow-view");
    fs.writeFileSync(at("lab/go"), "");
    await expect(view.line("tanh")).toBeVisible();
  });

  await test.step("the second folder runs with its own JAX", async () => {
    await workbench.runButton.click();
    await expect.poll(() => lab.gutter()).toEqual([{ line: 7, icon: "forward-dark" }]);
    await expect(workbench.notifications).toHaveCount(0);
  });

  await test.step("the first has none, until its setting changes", async () => {
    await workbench.reset();
    const site = await workbench.open("site_model.py");
    await site.hover("def loss", "loss", "JAX is not installed");
    const settings = { "jaxscope.interpreter": "../lab/.venv" };
    fs.writeFileSync(at("site/.vscode/settings.json"), JSON.stringify(settings));
    await site.hover("def loss", "loss", "log x");
    expect(await site.gutter()).toEqual([]);
  });
  await page.goto(home);
  await expect(page.locator(".part.statusbar")).toBeVisible();
});
